"""Works out where in an image a model has found the reasons for its answer, with one forward and one backward pass.

The map is the product of two, each summed over the later layers. Grad-CAM (Selvaraju et al., 2017), on activations
less their mean over the image, finds the region. LayerCAM (Jiang et al., 2021) finds the places within it. Either alone
misses in some family of models. A layer is recognised by the shape of its output, so no architecture is known by name.
"""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hvdtrain.errors import InputError, one_line
from hvdtrain.models.conserving import ConservingGradients
from hvdtrain.models.outputs import logits

Grid = tuple[int, int]  # rows and columns
ToGrid = Callable[[Tensor], Tensor]  # arranges a tensor in a layer's shape as channels, rows and columns

_LATER_LAYERS = 0.6  # the share that counts. Earlier layers mark edges, whatever the answer
_BLUR = 1 / 16  # the radius, as a share of the image's shorter side
_MOST_EXTRA_TOKENS = 10  # class, distillation and register tokens, which come before the patches


class NoHeatMap(InputError):
    """Raised for a model whose answers cannot be traced to places in the image."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"No heat map can be made for this model: {reason}. Leave out --heatmaps.")


def heat_map(
    model: nn.Module, image: Tensor, outputs: int, weigh: Callable[[Tensor], Tensor], *, either_way: bool = False
) -> Tensor:
    """Returns a value from 0 to 1 for each pixel of one input. No parameter gets a gradient.

    `weigh` turns the model's outputs into the weights of the sum of them that is explained. The map shows what raises
    that sum, and with `either_way` also what lowers it.
    """
    layers = _Layers((image.shape[1], image.shape[2]), either_way)
    inputs = image.detach()[None].requires_grad_()
    with torch.enable_grad(), torch.autocast(image.device.type, enabled=False):  # fp16 would lose small gradients
        try:
            with contextlib.ExitStack() as hooks, ConservingGradients():
                for module in model.modules():
                    hooks.enter_context(module.register_forward_hook(layers.watch))
                scores = logits(model(inputs.clone()), outputs).flatten()
            torch.autograd.grad(scores, inputs, weigh(scores.detach()))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise NoHeatMap(f"its answer cannot be followed back to the image ({one_line(error)})") from None
    if not layers.maps:
        raise NoHeatMap("it has no convolution or patch embedding whose output is a grid over the image")
    return _combined(layers.maps, layers.covered, layers.size)


def _combined(maps: list[Tensor], covered: Grid, size: Grid) -> Tensor:
    """Adds up the later layers' maps at the size of the image, each resolution alike, and multiplies the two."""
    by_grid: dict[torch.Size, Tensor] = {}
    for one in maps[: math.ceil(_LATER_LAYERS * len(maps))]:
        by_grid[one.shape] = by_grid.get(one.shape, 0) + one.relu()
    enlarged = [F.interpolate(_scaled(one.cpu())[None], covered, mode="bilinear") for one in by_grid.values()]
    heat = torch.stack(enlarged).sum(0)
    radius = int(_BLUR * min(size))
    for window, padding in (((2 * radius + 1, 1), (radius, 0)), ((1, 2 * radius + 1), (0, radius))):
        heat = F.avg_pool2d(heat, window, 1, padding, count_include_pad=False)
    heat = heat[0].prod(0)
    heat = (heat - heat.median()).relu()  # what all places have in common says nothing about where
    return _scaled(F.pad(heat, (0, size[1] - covered[1], 0, size[0] - covered[0])))


def _scaled(heat: Tensor) -> Tensor:
    return (heat / heat.amax((-2, -1), keepdim=True)).nan_to_num(0)


class _Layers:
    """Watches one pass through a model, and keeps the maps of each layer whose output is a grid over the image."""

    def __init__(self, size: Grid, either_way: bool) -> None:
        self.size, self._either_way = size, either_way
        self.maps: list[Tensor] = []  # a pair for each layer, the last layer's first
        self.covered = size  # the pixels that the grids span, from the top left corner
        self._grid: Grid | None = None  # of the latest layer that had one
        self._grid_of_convolution: Grid | None = None

    def watch(self, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, tuple) and output:
            output = output[0]
        if not (isinstance(output, Tensor) and output.requires_grad and output.shape[:1] == (1,)):
            return
        if isinstance(module, nn.Conv2d) and self._has_proportions_of_image(*output.shape[-2:]):
            if self._grid is None and inputs:
                self._note_patches(module, inputs[0], output)
            self._grid = self._grid_of_convolution = output.shape[-2], output.shape[-1]
        if to_grid := self._recognise(output.shape):
            # The copy keeps the values from a later layer that works in place.
            output.register_hook(partial(self._add, to_grid, output.detach().clone()))

    def _add(self, to_grid: ToGrid, values: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        values, gradient = to_grid(values.float()), to_grid(gradient.float())
        centred = values - values.mean((1, 2), keepdim=True)
        region = (centred * gradient.mean((1, 2), keepdim=True)).sum(0)
        if self._either_way:
            self.maps.append(torch.stack([region.abs(), (values * gradient).abs().sum(0)]))
        else:
            self.maps.append(torch.stack([region, (values * gradient.relu()).sum(0)]))

    def _has_proportions_of_image(self, rows: int, columns: int) -> bool:
        height, width = self.size
        return rows * columns > 1 and abs(rows * width - columns * height) <= height + width

    def _note_patches(self, first: nn.Conv2d, image: Tensor, patches: Tensor) -> None:
        """Notes that a patch embedding drops the pixels beyond its last whole patch, or has had the image padded."""
        if first.kernel_size == first.stride and first.padding == (0, 0):
            sides = zip(self.size, image.shape[-2:], patches.shape[-2:], first.stride, strict=True)
            spans = [count * stride if abs(seen - size) < stride else size for size, seen, count, stride in sides]
            self.covered = spans[0], spans[1]

    def _recognise(self, shape: torch.Size) -> ToGrid | None:
        """Between two convolutions, a grid can only stay as it is, or be halved by pooling or by merging patches."""
        if self._grid is None:
            return None
        rows, columns = self._grid
        for grid in (self._grid, (math.ceil(rows / 2), math.ceil(columns / 2)), (rows // 2, columns // 2)):
            extra_tokens = _MOST_EXTRA_TOKENS if grid == self._grid_of_convolution else 0
            if to_grid := _to_grid(shape, grid, extra_tokens):
                self._grid = grid
                return to_grid
        return None


def _to_grid(shape: torch.Size, grid: Grid, extra_tokens: int) -> ToGrid | None:
    """Recognises a grid with its channels first, with its channels last, or as a sequence of tokens."""
    places = grid[0] * grid[1]
    if places < 2:
        return None
    if shape[2:] == grid:
        return lambda x: x[0]
    if len(shape) == 4 and shape[1:3] == grid:
        return lambda x: x[0].permute(2, 0, 1)
    if len(shape) == 3 and 0 <= shape[1] - places <= extra_tokens:
        return lambda x: x[0, -places:].T.unflatten(1, grid)
    return None
