"""Makes a regression model, which has learnt standardised targets, answer in the targets' own units."""

import copy
from typing import cast

import torch
from torch import Tensor, nn

from hvdtrain.data.targets.scale import TargetScale, Units
from hvdtrain.errors import InputError
from hvdtrain.models import heads
from hvdtrain.models.outputs import Logits


class InOwnUnits(Logits):
    """Wraps a model so that it returns float64 answers in the targets' units, with a column for each target."""

    output_name = "values"

    def __init__(self, model: nn.Module, scale: TargetScale) -> None:
        super().__init__(model, len(scale.mean))
        self._scale = scale  # not in buffers, which `half()` would round

    def forward(self, images: Tensor) -> Tensor:
        return Units(self._scale, images.device).restored(super().forward(images))

    @torch.no_grad()
    def without_wrapper(self) -> nn.Module:
        """Returns a copy of the model with the scale folded into the weights and the biases of its heads."""
        model = copy.deepcopy(self.model)
        mean, std = (torch.tensor(values, dtype=torch.float64) for values in self._scale)
        for name in heads.layers(self.model, len(mean)):
            layer = cast(nn.Linear | nn.Conv2d, model.get_submodule(name))
            if layer.bias is None:
                raise InputError(f"The head {name} has no bias to hold the targets' mean. Export as .onnx or .pt2.")
            layer.weight.copy_(layer.weight * std.reshape(-1, *[1] * (layer.weight.ndim - 1)))
            layer.bias.copy_(layer.bias * std + mean)
        return model
