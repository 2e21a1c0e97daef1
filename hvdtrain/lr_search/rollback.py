"""Undoes what a trial does to the model and to the user's loss.

A trial trains the model itself and not a copy, since a user's loss, step or hook may refer to the original.
"""

import contextlib
import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hvdtrain.models import buffers
from hvdtrain.system import seeding


@contextlib.contextmanager
def rolled_back(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Restores the modules' parameters, buffers, modes and attributes after the block, and the random generators."""
    whole = nn.ModuleList(modules)
    snapshot = buffers.Snapshot(whole)
    attributes = [value for module in whole.modules() for value in vars(module).values()]
    containers = [(live, copy.copy(live)) for live in attributes if isinstance(live, list | dict | set | deque)]
    generators = [(live, live.get_state()) for live in attributes if isinstance(live, torch.Generator)]
    plain_tensors = [live for live in attributes if isinstance(live, Tensor) and live.grad_fn is None]
    tensors = [(live, live.detach().to("cpu", copy=True)) for live in (*whole.parameters(), *plain_tensors)]
    try:
        with seeding.preserved():
            yield
    finally:
        snapshot.restore()
        for container, items in containers:
            _refill(container, items)
        for generator, state in generators:
            generator.set_state(state)
        for tensor, values in tensors:
            # A tensor that has not changed may be one that cannot be written to, such as an expanded one.
            if isinstance(tensor, nn.Parameter) or not torch.equal(tensor.cpu(), values):
                tensor.detach().copy_(values)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(items)
    else:
        container.update(items)
