"""Runs a backward pass for one optimizer's parameters alone, as each of a GAN's two optimizers needs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from hvdtrain.step.update import Update


def _leaves_and_reentrance(loss: Tensor) -> tuple[set[Tensor], bool]:
    """Finds the tensors that get a gradient from a loss, and whether a reentrant checkpoint may hide further ones."""
    waiting: list[Any] = [loss.grad_fn]
    seen, leaves, is_reentrant = {None, loss.grad_fn}, set(), False
    while waiting and (node := waiting.pop()):
        if isinstance(node, BackwardCFunction):
            is_reentrant = is_reentrant or "checkpoint" in type(node).__name__.lower()
        elif hasattr(node, "variable"):
            leaves.add(node.variable)
        following = {after for after, _ in node.next_functions} - seen
        seen |= following
        waiting += following
    return leaves, is_reentrant


class Backward:
    def __init__(self, mine: Update, of_all_optimizers: Sequence[Update]) -> None:
        self._mine, self._all = mine.parameters, of_all_optimizers
        self._is_alone = False

    def __call__(self, loss: Tensor) -> None:
        if self._is_alone:  # the usual loop, in which there is nothing to leave out and no need to search each graph
            loss.backward()
            return
        mine = dict.fromkeys(parameter for parameter in self._mine.named().values() if parameter.requires_grad)
        leaves, is_reentrant = _leaves_and_reentrance(loss)
        self._is_alone = len(self._all) == 1 and leaves <= mine.keys() and not is_reentrant
        if not is_reentrant:
            if mine:
                loss.backward(inputs=list(mine))
            return
        # torch refuses `inputs` here. But it adds nothing to a parameter that has been frozen since the forward pass.
        others = {p for one in self._all for p in one.parameters.named().values() if p.requires_grad} - mine.keys()
        try:
            for parameter in others:
                parameter.requires_grad = False
            loss.backward()
        finally:
            for parameter in others:
                parameter.requires_grad = True
