"""Copies of the training state on the CPU: what is broadcast, rolled back to, and saved."""

import copy
import io
import pickle
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hvdtrain.callbacks import Callback
from hvdtrain.cluster.team import Team
from hvdtrain.errors import HvdtrainError, InputError


def copied(value: Any) -> Any:
    """A deep copy with plain numbers and contiguous CPU tensors, which training can no longer change."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        result = copy.copy(value)  # keeps the layers' versions, which are an attribute of a state dict
        for key, item in value.items():
            result[key] = copied(item)
        return result
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return value


def _named(callbacks: Sequence[Callback]) -> Iterator[tuple[str, Callback]]:
    seen: Counter[str] = Counter()
    for callback in callbacks:
        kind = type(callback).__name__
        seen[kind] += 1
        yield f"{kind}.{seen[kind]}", callback


def plain_state(owner: Any) -> Any:
    """A copy of its state. One that could not be read back would make the whole checkpoint unreadable."""
    state, buffer = copied(owner.state_dict()), io.BytesIO()
    try:
        torch.save(state, buffer)
        return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        raise InputError(
            f"{type(owner).__name__}.state_dict() holds an object that a checkpoint cannot. "
            "Return only tensors, numbers, strings, lists and dicts."
        ) from None


def callback_states(callbacks: Sequence[Callback]) -> dict[str, Any]:
    return {name: plain_state(callback) for name, callback in _named(callbacks)}


def restore_callbacks(callbacks: Sequence[Callback], states: dict[str, Any]) -> None:
    for name, callback in _named(callbacks):
        if states.get(name):
            callback.load_state_dict(copied(states[name]))


def parameter_checksum(model: nn.Module, state_dict: dict[str, Any]) -> int:
    checksum = 0
    for name, _ in model.named_parameters():
        if name in state_dict and state_dict[name].numel():
            checksum = zlib.crc32(state_dict[name].view(-1).view(torch.uint8).numpy(), checksum)
    return checksum


def first_not_finite(model: nn.Module, state_dict: dict[str, Any]) -> str | None:
    """Among what training changes. Other buffers, such as attention masks, may be infinite on purpose."""
    learnt = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, tensor in state_dict.items():
        if (name in learnt or name.endswith(("running_mean", "running_var"))) and not tensor.isfinite().all():
            return name
    return None


def require_same_replicas(checksum: object, step: int, team: Team) -> None:
    checksums = team.gather(checksum)
    if strays := [rank for rank, theirs in enumerate(checksums) if theirs != checksums[0]]:
        team.fail_together(
            HvdtrainError(
                f"At step {step}, worker {strays[0]}'s parameters differ from worker 0's, so nothing "
                "was saved. Code that changes parameters on some workers only, or faulty hardware, causes this. "
                "Run the same command again to resume from the last checkpoint."
            )
        )


def require_same_data(fingerprints: list[dict[str, str | None]]) -> None:
    for rank, theirs in enumerate(fingerprints):
        for name, first in fingerprints[0].items():
            if theirs[name] != first:
                raise InputError(
                    f"Worker {rank} has other {name} data ({theirs[name]}) than worker 0 ({first}). "
                    "Give every worker the same, whole data set: hvdtrain does the sharding."
                )


def require_same_run(saved: Mapping[str, str | None], present: Mapping[str, str | None], folder: Path) -> None:
    for name in {**present, **saved}:
        if (then := saved.get(name)) != (now := present.get(name)) and name != "test data":
            raise InputError(
                f"{folder} holds a run with other {name} ({then or 'none'}, and now {now or 'none'}). "
                "Give it its own again to resume, or use another --output."
            )


def misfit(run: object, error: Exception) -> InputError:
    return InputError(
        f"The state of {run} does not fit this model or optimizer: {' '.join(str(error).split()[:40])} "
        "Build the same model on every worker and in every launch, or use another --output."
    )
