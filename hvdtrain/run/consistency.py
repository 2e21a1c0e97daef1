"""What must hold before a run starts, resumes or saves: the same data and model everywhere, and finite weights."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import nn

from hvdtrain.cluster.team import Team
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.system import heartbeat

Fingerprints = dict[str, str | None]

DIVERGED = (
    "Nothing was saved over the last checkpoint. Lower the learning rate or lengthen --warmup-epochs in a new "
    "run (--weights can start it from that checkpoint), use --precision bf16 or fp32, or check the data."
)


def require_sound(models: Sequence[nn.Module], step: int, team: Team) -> None:
    """Buffers that training does not change, such as attention masks, may be infinite on purpose."""
    checksum = 0
    with team.guard():
        for model in models:
            learns = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
            for name, live in model.state_dict().items():
                is_statistic = name.endswith(("running_mean", "running_var"))
                x = live.cpu().contiguous() if name in learns or is_statistic else None
                if x is not None and (learns.get(name) or is_statistic) and not x.isfinite().all():
                    raise HvdtrainError(f"{name} is no longer finite at step {step}. {DIVERGED}")
                if x is not None and name in learns and x.numel():
                    checksum = zlib.crc32(x.view(-1).view(torch.uint8).numpy().data, checksum)
                heartbeat.beat()
    checksums = team.gather(checksum)
    if strays := [rank for rank, theirs in enumerate(checksums) if theirs != checksums[0]]:
        team.fail_together(
            f"At step {step}, worker {strays[0]}'s parameters differ from worker 0's, so nothing "
            "was saved. Code that changes parameters on some workers only, or faulty hardware, causes this. "
            "Run the same command again to resume from the last checkpoint.",
            HvdtrainError,
        )


def agreed_data(fingerprints: Callable[[], Fingerprints], team: Team) -> Fingerprints:
    everyones = team.gather(team.each(fingerprints))
    for rank, theirs in enumerate(everyones):
        for name, first in everyones[0].items():
            if theirs[name] != first:
                problem = f"Worker {rank} has other {name} data ({theirs[name]}) than worker 0 ({first})."
                team.fail_together(f"{problem} Give every worker the same, whole data set: hvdtrain does the sharding.")
    return everyones[0]


def require_same_run(saved: Mapping[str, str | None], present: Mapping[str, str | None], folder: object) -> None:
    for name in {**present, **saved}:
        if (then := saved.get(name)) != (now := present.get(name)) and name != "test data":
            raise InputError(
                f"{folder} holds a run with other {name} ({then or 'none'}, and now {now or 'none'}). "
                "Give it its own again to resume, or use another --output."
            )


@contextlib.contextmanager
def explaining_misfit(run: object) -> Iterator[None]:
    """Around the loading of a saved state."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"The state of {run} does not fit this model or optimizer: {' '.join(str(error).split()[:40])} "
            "Build the same model on every worker and in every launch, or use another --output."
        ) from None
