"""Resamples a vision transformer's position embeddings, so that its weights can be fine-tuned at another image size."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdtrain.data.decoding.sizes import Size, sides

_NAMES = ("pos_embed", "pos_embedding", "position_embeddings")  # in timm, torchvision and transformers


class Grid(NamedTuple):
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


class Resampled(NamedTuple):
    name: str
    tensor: Tensor
    before: Grid
    after: Grid


def resampled(model: nn.Module, tensors: Mapping[str, Tensor], trained_at: Size | None) -> list[Resampled]:
    """Returns the position embeddings that are for another grid of patches than the model's, resampled to that.

    `trained_at` is the weights' image size, if they state it. Otherwise their grid is taken to be square.
    """
    patches = _patches(model)
    if not patches:
        return []
    (patch_height, patch_width), after = patches
    stated = trained_at and Grid(sides(trained_at)[0] // patch_height, sides(trained_at)[1] // patch_width)
    found = []
    for name, ours in model.state_dict().items():
        theirs = tensors.get(name)
        if theirs is None or name.rpartition(".")[2] not in _NAMES:
            continue
        if not (theirs.ndim == ours.ndim == 3 and theirs.shape[::2] == ours.shape[::2]):
            continue
        extra = ours.shape[1] - math.prod(after)  # The class and distillation tokens come first.
        count = theirs.shape[1] - extra
        if extra < 0 or count < 1:
            continue
        if stated and math.prod(stated) == count:
            before = stated
        else:
            before = after if theirs.shape == ours.shape else Grid(math.isqrt(count), math.isqrt(count))
        if before != after and math.prod(before) == count:
            found.append(Resampled(name, _interpolated(theirs, extra, before, after), before, after))
    return found


def _patches(model: nn.Module) -> tuple[tuple[int, int], Grid] | None:
    """Returns the height and width of a model's patches and their grid, or None if no layer states them."""
    for module in model.modules():
        patch = _pair(getattr(module, "patch_size", None))
        grid, image = (_pair(getattr(module, name, None)) for name in ("grid_size", "image_size"))
        if patch and grid:
            return patch, Grid(*grid)
        if patch and image:
            return patch, Grid(image[0] // patch[0], image[1] // patch[1])
    return None


def _pair(value: Any) -> tuple[int, int] | None:
    if isinstance(value, int):
        return value, value
    return (value[0], value[1]) if isinstance(value, list | tuple) and len(value) == 2 else None


def _interpolated(embeddings: Tensor, extra: int, before: Grid, after: Grid) -> Tensor:
    """Resizes the patches' embeddings bicubically, as DeiT's script does, and keeps those of the `extra` tokens."""
    tokens, patches = embeddings[:, :extra].float(), embeddings[:, extra:].float()
    as_image = patches.transpose(1, 2).unflatten(2, before)
    resized = F.interpolate(as_image, tuple(after), mode="bicubic", align_corners=False)
    return torch.cat([tokens, resized.flatten(2).transpose(1, 2)], 1)
