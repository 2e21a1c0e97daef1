"""The options for reducing gradients over the workers, and their scaling and compression for the transfer."""

from typing import NamedTuple

import torch
from torch import Tensor


class Reduction(NamedTuple):
    """The settings that make the reduction of gradients differ from a plain sum."""

    fp16_allreduce: bool = False
    gradient_predivide_factor: float = 1.0
    use_adasum: bool = False
    deterministic: bool = False

    @property
    def can_carry_tally(self) -> bool:
        """Whether the workers' vote counts can ride in a gradient bucket, which takes a plain, unscaled sum."""
        return not self.fp16_allreduce and self.gradient_predivide_factor == 1 and not self.by_tensor

    @property
    def by_tensor(self) -> bool:
        """Whether each gradient needs a bucket of its own.

        Adasum weighs each tensor by its own norm, and --deterministic cannot let a place in a bucket order the
        additions.
        """
        return self.use_adasum or self.deterministic


class Compression:
    """Scales and casts a bucket for the transfer, and back. It has the interface of Horovod's compressors."""

    def __init__(self, reduction: Reduction, workers: int, *, averaged_over: int = 1) -> None:
        self._fp16 = reduction.fp16_allreduce
        # A worker holds its share of the global mean. It is scaled up to a mean of its own, so that fp16 does not
        # underflow.
        divisor = reduction.gradient_predivide_factor
        self._before = workers / divisor if self._fp16 or divisor != 1 else 1.0
        self._after = averaged_over / self._before

    def compress(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tensor to send, and the bucket. The first is a copy only if the dtype must change."""
        sent = _real(flat if self._before == 1 else flat.mul_(self._before))
        if self._fp16:
            return sent.half(), flat
        return sent.float() if sent.dtype == torch.bfloat16 else sent, flat  # Horovod has no bf16

    def decompress(self, reduced: Tensor, flat: Tensor) -> Tensor:
        real = _real(flat)
        if reduced.dtype != real.dtype:
            real.copy_(reduced)
        return flat if self._after == 1 else flat.mul_(self._after)


def _real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat) if flat.is_complex() else flat
