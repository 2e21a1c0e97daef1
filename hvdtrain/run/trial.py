"""Tries a user's model on a few samples before the run, always on a throwaway copy."""

import contextlib
import copy

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from hvdtrain.cluster.team import Team
from hvdtrain.data.loading.prefetch import Prefetcher
from hvdtrain.data.split import Batch, Split
from hvdtrain.models import data_flow
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.step.task import Task
from hvdtrain.system import seeding


def example(split: Split | None, prefetcher: Prefetcher) -> Batch:
    """Returns a batch of the split's first two samples, which is empty if there are none."""
    if not split:
        return Batch(None, None, 0)
    first_two = np.arange(min(2, len(split) or 2))  # a stream may have no length
    return next(prefetcher.batches(split, [BatchRequest(first_two)]))


def is_safe(model: nn.Module, task: Task) -> bool:
    """Tells whether a copy can run unnoticed. A step function, a hook or a patched `forward` would reach from it into
    the user's own objects.
    """
    is_patched = any(x._forward_hooks or x._forward_pre_hooks or "forward" in vars(x) for x in model.modules())
    return not (task.has_own_step or is_patched)


def _copy(model: nn.Module, training: bool) -> nn.Module:
    """Copies a model in the given mode, but with BatchNorm in eval mode, where it needs no batch or other workers."""
    throwaway = copy.deepcopy(model)
    throwaway.train(training)
    for module in throwaway.modules():
        if isinstance(module, _BatchNorm):
            module.eval()
    return throwaway


def follow_data_flow(model: nn.Module, task: Task, split: Split | None, prefetcher: Prefetcher, team: Team) -> bool:
    """Traces the model so that its head can be found, and returns whether that has worked. All workers call it."""

    def traced() -> dict[str, tuple[int, int]]:
        if is_safe(model, task) and (batch := example(split, prefetcher)).size:
            for training in (True, False):  # some models apply their classifier only in training
                # A fault of the model shows in the first real pass.
                with contextlib.suppress(Exception), torch.no_grad(), seeding.preserved():
                    uses = data_flow.trace(_copy(model, training), lambda m: task.outputs(m, batch), task.classes)
                    return {name: (use.position, int(use.role)) for name, use in uses.items()}
        return {}

    # A worker with an empty stream has nothing to try the model on.
    found: dict[str, tuple[int, int]] = next(filter(None, team.gather(team.each(traced))), {})
    data_flow.remember(model, {name: data_flow.Use(at, data_flow.Role(role)) for name, (at, role) in found.items()})
    return bool(found)
