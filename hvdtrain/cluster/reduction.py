"""The form in which gradients travel."""

from typing import NamedTuple

import torch
from torch import Tensor


class Reduction(NamedTuple):
    """How gradients are combined, where it is not a plain sum."""

    fp16_allreduce: bool = False
    gradient_predivide_factor: float = 1.0
    use_adasum: bool = False
    deterministic: bool = False

    @property
    def can_carry_tally(self) -> bool:
        return not self.fp16_allreduce and self.gradient_predivide_factor == 1 and not self.by_tensor

    @property
    def by_tensor(self) -> bool:
        """Adasum weighs each tensor by its own norm, and a place in a bucket decides the order of additions."""
        return self.use_adasum or self.deterministic


class Compression:
    """Turns a bucket into what is sent, and back. The method names are those of Horovod's compressors."""

    def __init__(self, reduction: Reduction, workers: int, *, averaged_over: int = 1) -> None:
        self._fp16 = reduction.fp16_allreduce
        # A worker holds its part of the mean. What it sends is its own mean, so that fp16 does not underflow.
        divisor = reduction.gradient_predivide_factor
        self._before = workers / divisor if self._fp16 or divisor != 1 else 1.0
        self._after = averaged_over / self._before

    def compress(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """With no type to change, it is not a copy."""
        sent = _real(flat if self._before == 1 else flat.mul_(self._before))
        if self._fp16:
            return sent.half(), flat
        return sent.float() if sent.dtype == torch.bfloat16 else sent, flat  # Horovod has no bf16

    def decompress(self, reduced: Tensor, flat: Tensor) -> Tensor:
        if reduced.dtype != (real := _real(flat)).dtype:
            real.copy_(reduced)
        return flat if self._after == 1 else flat.mul_(self._after)


def _real(flat: Tensor) -> Tensor:
    return torch.view_as_real(flat) if flat.is_complex() else flat
