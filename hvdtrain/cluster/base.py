"""What training needs of a cluster, implemented for a cluster of one."""

import os
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hvdtrain.cluster.reduction import Reduction

T = TypeVar("T")


class Regroup(Exception):
    """Raised on all workers at once when the members of an elastic job are about to change."""


class PendingSum:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def is_ready(self) -> bool:
        return True

    def result(self) -> Tensor:
        return self._tensor


class Channel:
    """Sums one bucket of gradients over the workers, in place, step after step."""

    def start(self) -> None: ...

    def finish(self) -> None: ...


class Cluster:
    engine = "no launcher"
    rank = 0
    size = 1
    local_rank = 0
    local_size = 1
    elastic = False
    comm: Any = None  # the MPI communicator, if this cluster is a part of the launcher's job
    group = ""  # tells such a part from the others
    reduces_on_gpus = True
    sums_in_fixed_order = True
    members_changed = False  # an elastic launcher has found or lost hosts

    def start_sum(self, tensor: Tensor, name: str) -> PendingSum:
        return PendingSum(tensor)

    def sum(self, tensor: Tensor, name: str) -> Tensor:
        return self.start_sum(tensor, name).result()

    def sum_in_model(self, tensor: Tensor, name: str) -> Tensor:
        """For a sum inside a forward or backward pass, on the model's device."""
        return self.sum(tensor, name)

    def gather(self, value: T) -> list[T]:
        """Every worker's value, in rank order. For small values."""
        return [value]

    def prepare(self, name: str, reduction: Reduction, device: torch.device) -> None:
        """For the gradients of that name. Refuses a way of combining them that this cluster does not have."""

    def channel(self, flat: Tensor, name: str, bucket: str, reduction: Reduction) -> Channel:
        return Channel()

    def run(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt`; in an elastic job, again after each change of members."""
        return attempt()

    def is_peer_loss(self, error: BaseException) -> bool:
        """Whether the error is a failed collective's, which as a rule means that another worker has gone."""
        return False

    def network_fault(self, error: BaseException) -> str | None:
        """What a failed collective says, if that is more than that another worker has gone."""
        return None

    def abort(self, exit_code: int) -> NoReturn:
        """Ends the whole job without the others' consent."""
        os._exit(exit_code)

    def broadcast(self, tree: Any, root: int = 0) -> Any:
        """The root's nested dicts and lists, on every worker. Tensors travel singly, so any size will do."""
        if self.size == 1:
            return tree
        leaves, structure = pytree.tree_flatten(tree if self.rank == root else None)
        outline = pytree.tree_unflatten(
            [x.detach().to("meta") if isinstance(x, Tensor) else x for x in leaves], structure
        )
        outline = self._broadcast_value(outline, root)
        if self.rank != root:
            leaves, structure = pytree.tree_flatten(outline)
            leaves = [torch.empty(x.shape, dtype=x.dtype) if isinstance(x, Tensor) else x for x in leaves]
        tensors = [x.detach().cpu().contiguous() for x in leaves if isinstance(x, Tensor) and x.numel()]
        # As bytes, because Horovod refuses bfloat16 and bool.
        self._broadcast_tensors([x.view(-1).view(torch.uint8) for x in tensors], root)
        return pytree.tree_unflatten(leaves, structure)

    def _broadcast_value(self, value: T, root: int) -> T:
        return value

    def _broadcast_tensors(self, tensors: list[Tensor], root: int) -> None:
        """Overwrites the tensors with the root's."""
