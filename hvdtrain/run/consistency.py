"""Checks that all workers have the same data and the same finite weights, and that a checkpoint fits the run."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hvdtrain.cluster.team import Team
from hvdtrain.config.schema import TrainConfig
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.models.checksum import checksum

Fingerprints = dict[str, str | None]

DIVERGED = (
    "Nothing was saved over the last checkpoint. Lower the learning rate or lengthen --warmup-epochs in a new "
    "run (--weights can start it from that checkpoint), use --precision bf16 or fp32, or check the data."
)


def require_same_weights(models: Sequence[nn.Module], step: int, team: Team) -> None:
    """Raises on all workers unless they all have the same parameters."""
    mine = 0
    with team.guard():
        mine = checksum(parameter.detach() for model in models for parameter in model.parameters())
    checksums = team.gather(mine)
    differing = [rank for rank, theirs in enumerate(checksums) if theirs != checksums[0]]
    if differing:
        require_finite(team.each(lambda: not_finite(models)), step, team)  # which would be the cause
        team.fail_together(
            f"At step {step}, worker {differing[0]}'s parameters differ from worker 0's, so nothing "
            "was saved. Code that changes parameters on some workers only, or faulty hardware, causes this. "
            "Run the same command again to resume from the last checkpoint.",
            HvdtrainError,
        )


def require_finite(not_finite: str | None, step: int, team: Team) -> None:
    """Raises on all workers if any of them names a tensor that is not finite."""
    if name := next(filter(None, team.gather(not_finite)), None):
        team.fail_together(f"{name} is no longer finite at step {step}. {DIVERGED}", HvdtrainError)


def not_finite(models: Sequence[nn.Module]) -> str | None:
    """Returns the name of a trained parameter or a BatchNorm statistic that is not finite, if there is one.

    Other buffers are not checked, since some, such as attention masks, are infinite on purpose.
    """
    for model in models:
        trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        state = model.state_dict()
        checked = [name for name in state if name in trained or name.endswith(("running_mean", "running_var"))]
        for name in _suspects({name: state[name].sum() for name in checked}):
            if not state[name].isfinite().all():  # or else only their sum has overflowed
                return name
    return None


def _suspects(totals: dict[str, Tensor]) -> list[str]:
    """Returns the names of the numbers that are not finite. If all are, it reads from their device only once."""
    if len({total.device for total in totals.values()}) == 1 and torch.stack([*totals.values()]).isfinite().all():
        return []
    return [name for name, total in totals.items() if not total.isfinite()]


def agreed_data(fingerprints: Callable[[], Fingerprints], team: Team) -> Fingerprints:
    """Returns the fingerprint of each split, after checking that all workers have the same data."""
    everyones = team.gather(team.each(fingerprints))
    for rank, theirs in enumerate(everyones):
        for name, first in everyones[0].items():
            if theirs[name] != first:
                problem = f"Worker {rank} has other {name} data ({theirs[name]}) than worker 0 ({first})."
                team.fail_together(f"{problem} Give every worker the same, whole data set: hvdtrain does the sharding.")
    return everyones[0]


def require_same_run(saved: Mapping[str, str | None], present: Mapping[str, str | None], folder: object) -> None:
    """Refuses a resume with other data, another optimizer or the like. Only the test data may change."""
    for name in {**present, **saved}:
        then, now = saved.get(name), present.get(name)
        if then != now and name != "test data":
            raise InputError(
                f"{folder} holds a run with other {name} ({then or 'none'}, and now {now or 'none'}). "
                "Give it its own again to resume, or use another --output."
            )


def require_same_pixel_range(saved: Mapping[str, Any], config: TrainConfig, folder: object) -> None:
    """Refuses another --pixel-range for a finished run, whose weights and scores belong to the range that it has."""
    if TrainConfig(**saved).pixel_range != config.pixel_range:
        raise InputError(
            f"{folder} holds a run that has finished with another --pixel-range. To score it with this one, "
            "use `hvdtrain eval`. To train with it, use another --output."
        )


@contextlib.contextmanager
def explaining_misfit(run: object) -> Iterator[None]:
    """Turns the error from loading a checkpoint into another model or optimizer into a message with a remedy."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"The state of {run} does not fit this model or optimizer: {' '.join(str(error).split()[:40])} "
            "Build the same model on every worker and in every launch, or use another --output."
        ) from None
