"""Measures the squared norms of each micro-batch's gradient and of their sum, without waiting for the device."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hvdtrain.adaptive.noise import Measurement
from hvdtrain.cluster.gradients import BeforeSending, NamedParameters


class Share(NamedTuple):
    """One worker's contribution to a step's measurement of gradient norms. The gradients are sums over samples."""

    parts: int
    samples: int
    of_parts: float  # the sum of each micro-batch's squared norm divided by its samples
    of_whole: float  # the summed gradient's squared norm, over this worker's slice of the parameters


def combined(shares: Sequence[Share]) -> Measurement:
    parts, samples, of_parts, of_whole = map(sum, zip(*shares, strict=True))
    return Measurement(parts, samples, of_parts / max(1, samples), of_whole / max(1, samples) ** 2)


def _squared(gradients: list[Tensor]) -> list[Tensor]:
    """Returns tensors whose sum is the squared norm of all the gradients together."""
    dense = [x.coalesce().values() if x.is_sparse else x for x in gradients]
    if dense and dense[0].is_cuda:  # a few kernels for all of them
        return [torch.stack([x.float() for x in torch._foreach_norm(dense)]).square().sum()]
    # On a CPU, a dot product is several times as fast as a norm. The permutation flattens channels_last with no copy.
    rows = ((x if x.ndim != 4 or x.is_contiguous() else x.permute(0, 2, 3, 1)).reshape(-1) for x in dense)
    return [torch.vdot(x, x).real for x in (row.to(torch.promote_types(row.dtype, torch.float32)) for row in rows)]


class Norms:
    """Measures one worker's gradient norms during steps, and keeps them on the device until `take` is called."""

    def __init__(self, parameters: NamedParameters, rank: int, workers: int, device: torch.device) -> None:
        self._parameters, self._mine, self._device = parameters, slice(rank, None, workers), device
        self._parts: list[tuple[int, Tensor]] = []
        self._steps: list[tuple[int, int, Tensor]] = []

    def _sum(self, squares: list[Tensor]) -> Tensor:
        return (torch.stack(squares).sum() if squares else torch.zeros((), device=self._device)).double()

    @contextlib.contextmanager
    def of_part(self, samples: int) -> Iterator[BeforeSending]:
        """Wraps a backward pass and measures its gradient's norm. Earlier passes' gradients are set aside meanwhile."""
        parameters, squares = list(self._parameters().values()), list[Tensor]()
        earlier = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
        for parameter in earlier:
            parameter.grad = None

        def measure(some: list[nn.Parameter]) -> None:
            squares.extend(_squared([parameter.grad for parameter in some if parameter.grad is not None]))
            sums, terms = [], []
            for parameter in filter(earlier.__contains__, some):
                total, term = earlier.pop(parameter), parameter.grad
                if term is not None:
                    total = total.to_dense()
                    sums.append(total)
                    terms.append(term)
                parameter.grad = total
            if sums:
                torch._foreach_add_(sums, terms)

        yield measure
        measure(parameters)
        self._parts.append((samples, self._sum(squares) / samples))

    def of_whole(self, weight: Tensor | float) -> None:
        """Measures the norm of the gradient that is summed over the workers.

        Each sample's loss had the factor `weight`.
        """
        # The sum is the same everywhere, so each worker measures a slice of it.
        gradients = sorted((p.grad for p in self._parameters().values() if p.grad is not None), key=Tensor.numel)
        whole = self._sum(_squared(gradients[self._mine]))
        both = torch.stack([self._sum([square for _, square in self._parts]), whole]) / weight**2
        self._steps.append((len(self._parts), sum(samples for samples, _ in self._parts), both))
        self.forget_parts()

    def forget_parts(self) -> None:
        self._parts = []

    def take(self) -> list[Share]:
        """Returns the measurements of the steps since the last call, and forgets them. It waits for the device."""
        steps, self._steps = self._steps, []
        return [Share(parts, samples, *both.tolist()) for parts, samples, both in steps]
