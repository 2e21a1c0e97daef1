"""Finds the class scores in what a model returns: a tensor, a dict, a tuple, or an object with `.logits`."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from hvdtrain.errors import InputError

Loss = Callable[[Any, Any], Tensor]

_KEYS = ("logits", "logit", "out", "output", "outputs", "scores", "pred", "preds", "prediction", "predictions")
# The weights of the auxiliary heads' losses in the GoogLeNet paper, and in Inception's released recipe.
_AUXILIARY_WEIGHTS = {"GoogLeNetOutputs": 0.3, "InceptionOutputs": 0.4}


def find_logits(outputs: Any, classes: int) -> Tensor | None:
    """Returns the class scores in a model's output, or None if that is unclear. `classes` is 0 if it is unknown."""
    if isinstance(outputs, Tensor):
        return outputs
    attribute = getattr(outputs, "logits", None)
    if isinstance(attribute, Tensor):
        return attribute
    is_mapping = isinstance(outputs, Mapping)
    if is_mapping:
        for key in _KEYS:
            if isinstance(outputs.get(key), Tensor):
                return outputs[key]
        parts = outputs.values()
    else:
        parts = outputs if isinstance(outputs, list | tuple) else ()
    tensors = [x for x in parts if isinstance(x, Tensor) and x.ndim > 1 and x.shape[1] > 1 and x.is_floating_point()]
    if classes:
        fitting = [x for x in tensors if x.shape[1] == classes]
    else:
        fitting = [x for x in tensors if x.ndim == 2] or tensors
    # By custom the main head comes first in a tuple. But if that is wider than the rest, it may be the features.
    is_first = not is_mapping and all(fitting[0].shape[1] <= x.shape[1] for x in fitting)
    return fitting[0] if len(fitting) == 1 or (fitting and is_first) else None


def logits(outputs: Any, classes: int) -> Tensor:
    found = find_logits(outputs, classes)
    if found is None:
        keys = f" of {', '.join(map(str, outputs))}" if isinstance(outputs, Mapping) else ""
        raise InputError(
            f"The model returns a {type(outputs).__name__}{keys}, and it is unclear which part are the class scores. "
            f"Return them alone or under the name logits{'' if classes else ', or set num_classes'}. "
            "In Python, loss= gets the whole."
        )
    return found


class Logits(nn.Module):
    """Wraps a model so that it returns only its class scores, as one tensor."""

    output_name = "logits"  # in an ONNX file

    def __init__(self, model: nn.Module, classes: int) -> None:
        super().__init__()
        self.model, self._classes = model, classes

    def forward(self, images: Tensor) -> Tensor:
        return logits(self.model(images), self._classes)

    def without_wrapper(self) -> nn.Module:
        """Returns a model of the original class whose own outputs hold what this wrapper returns."""
        return self.model


def main_output(outputs: Any) -> Any:
    return outputs.logits if type(outputs).__name__ in _AUXILIARY_WEIGHTS else outputs


def as_rows(outputs: Any) -> Any:
    """Returns a model's outputs in a form that can be moved and concatenated: its `.logits`, if it is a
    custom object.
    """
    return outputs if isinstance(outputs, Mapping | tuple | list) else getattr(outputs, "logits", outputs)


def with_auxiliary_heads(loss: Loss) -> Loss:
    """Wraps a loss so that it adds the auxiliary heads' losses of GoogLeNet and Inception during training."""

    def total(outputs: Any, targets: Any) -> Tensor:
        value = loss(main_output(outputs), targets)
        if weight := _AUXILIARY_WEIGHTS.get(type(outputs).__name__):
            value = value + weight * sum(loss(extra, targets) for extra in outputs[1:] if extra is not None)
        return value

    return total
