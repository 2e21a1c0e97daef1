"""Muon's Newton-Schulz iteration, which moves all singular values of a matrix close to 1 and keeps its directions."""

import torch
from torch import Tensor

# Each round maps a singular value s to A s + B s^3 + C s^5. The numbers are those of Jordan et al. and of torch.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_LEAST_NORM = 1e-7  # as in torch. Below it updates fade, so a layer whose gradient has vanished comes to rest
_MOST_ROUNDS_ON_GRAM = 5  # each further round would multiply float32's rounding errors by 12


def orthogonalised(matrix: Tensor, rounds: int) -> Tensor:
    """Returns the nearly orthogonal matrix. A GPU computes it in bfloat16 if it can, and a CPU in float32."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = (matrix.T if is_tall else matrix).float()
    wide = wide / wide.norm().clamp(min=_LEAST_NORM)
    if wide.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        wide = wide.bfloat16()
    short, long = wide.shape
    is_cheaper_on_gram = _cost_on_gram(short, long, rounds) < _cost_directly(short, long, rounds)
    if is_cheaper_on_gram and rounds <= _MOST_ROUNDS_ON_GRAM and _has_full_precision(wide):
        wide = _on_gram(wide, rounds)
    else:
        wide = _directly(wide, rounds)
    return wide.T if is_tall else wide


def cost(rows: int, columns: int, rounds: int) -> int:
    """Returns about how many multiplications `orthogonalised` takes for a matrix of this shape."""
    short, long = sorted((rows, columns))
    return min(_cost_directly(short, long, rounds), _cost_on_gram(short, long, rounds))


def _cost_directly(short: int, long: int, rounds: int) -> int:
    return rounds * short**2 * (2 * long + short)


def _cost_on_gram(short: int, long: int, rounds: int) -> int:
    return short**2 * (2 * long + (4 * rounds - 3) * short)


def _has_full_precision(matrix: Tensor) -> bool:
    """Returns whether products of this matrix keep all of float32's bits, which a Gram matrix needs."""
    return matrix.is_cpu and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


def _directly(wide: Tensor, rounds: int) -> Tensor:
    for _ in range(rounds):
        gram = wide @ wide.T
        wide = torch.addmm(wide, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), wide, beta=_A)
    return wide


def _on_gram(wide: Tensor, rounds: int) -> Tensor:
    """Runs the same rounds on the small square Gram matrix, and touches the wide matrix only at the start and the end.

    A 3 x 3 convolution is nine times as wide as it is tall, so this takes about a third of the work.
    """
    gram, factors = wide @ wide.T, None
    for left in reversed(range(rounds)):
        factor = torch.addmm(gram, gram, gram, beta=_B, alpha=_C)
        factor.diagonal().add_(_A)
        factors = factor if factors is None else factor @ factors
        if left:
            gram = factor @ gram @ factor
    assert factors is not None
    return factors @ wide
