"""Turns a model's first convolution into a fixed layer that whitens the images' patches (Jordan, arXiv 2404.00498)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdtrain.errors import InputError

_MOST_PATCH_VALUES = 4096
_MOST_PATCHES = 256  # of each image
_DAMPING = 5e-4  # of the pixels' variance, so that faint directions are not amplified without bound
_EMPTY = 1e-7  # of the largest variance. Grey images in RGB have nothing but rounding errors in most directions


def first_convolution(model: nn.Module, channels: int, arch: str) -> nn.Conv2d:
    layer = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if layer is None or (layer.in_channels, layer.groups) != (channels, 1) or layer.out_channels < 2:
        raise InputError(f"--whiten needs a model that begins with a convolution, unlike {arch}. Give --no-whiten.")
    if layer.weight[0].numel() > _MOST_PATCH_VALUES:
        raise InputError(
            f"--whiten takes patches of up to {_MOST_PATCH_VALUES:,} values, and those of {arch} have "
            f"{layer.weight[0].numel():,}. Give --no-whiten."
        )
    return layer


def patches(layer: nn.Conv2d, images: Tensor) -> Tensor:
    """Returns some of the patches that the layer would see in the images, one in each row."""
    every = F.unfold(images.cpu().float(), layer.kernel_size, layer.dilation, stride=layer.stride).mT
    chosen = torch.linspace(0, every.shape[1] - 1, min(every.shape[1], _MOST_PATCHES), device="cpu").long()
    return every[:, chosen].flatten(0, 1)


@torch.no_grad()
def fit(layer: nn.Conv2d, rows: Tensor) -> None:
    """Sets the filters to the patches' principal directions, scaled to outputs of variance 1, and to their negatives.

    With both signs, a ReLU loses nothing. If the layer has too few filters, the faintest directions are left out.
    Filters that are left over keep their random weights.
    """
    rows = rows.double()
    covariance = torch.atleast_2d(rows.T.cov(correction=0))
    variances, directions = torch.linalg.eigh(covariance)
    if not variances[-1] > 0:
        raise InputError("--whiten has found only blank images in a sample of the training set. Give --no-whiten.")
    scaled = directions / (variances + _DAMPING * variances.mean()).sqrt()
    strongest = scaled.T[variances > _EMPTY * variances[-1]].flip(0)[: layer.out_channels // 2]
    filters = torch.cat([strongest, -strongest])
    layer.weight[: len(filters)] = filters.view(-1, *layer.weight.shape[1:]).to(layer.weight)
    if layer.bias is not None:
        layer.bias[: len(filters)] = (-filters @ rows.mean(0)).to(layer.bias)
