"""Knows in which order a user's model applies its layers, and which of them feed other layers.

A module may define its layers in any order, so the last one need not be its classifier. `trace` watches one forward
pass of a copy, and `remember` keeps what it saw beside the model, which stays unchanged. For a model that was not
traced, such as one of torchvision's or timm's, the order of definition counts.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary


class Use(NamedTuple):
    position: int  # of the module's first parameter to be used. The first of the whole model has 0
    is_hidden: bool  # whether it is a Linear or Conv2d layer that feeds another such layer, and no output


_USES: WeakKeyDictionary[nn.Module, Use] = WeakKeyDictionary()


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in pytree.tree_leaves(values) if isinstance(value, Tensor)]


class _Tracer(TorchFunctionMode):
    """Watches torch's functions and not the modules' calls, since a model may apply a layer's weight by itself."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        self._layer_of: dict[Tensor, nn.Module] = {
            weight: layer for layer in layers for weight in layer.parameters() if weight.ndim > 1
        }
        self._sources = WeakTensorKeyDictionary()  # of each tensor: the last layers that it has passed through
        self.positions: dict[Tensor, int] = {}
        self.hidden: set[nn.Module] = set()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        if not outputs:  # it has only asked for a shape or a device
            return result
        for tensor in inputs:
            if isinstance(tensor, nn.Parameter):
                self.positions.setdefault(tensor, len(self.positions))
        sources = self.sources_of(inputs)
        if applied := {self._layer_of[tensor] for tensor in inputs if tensor in self._layer_of}:
            self.hidden = (self.hidden | sources) - applied  # of a layer that is applied twice, the last time counts
            sources = applied
        for tensor in outputs:
            self._sources[tensor] = sources
        return result

    def sources_of(self, values: Any) -> set[nn.Module]:
        return {layer for tensor in _tensors(values) for layer in self._sources.get(tensor, ())}


def trace(model: nn.Module, run: Callable[[nn.Module], object]) -> dict[str, Use]:
    """Calls `run(model)`, and returns the use of each module whose parameters took part, by the module's name."""
    with _Tracer(model) as tracer:
        result = run(model)
    hidden, uses = tracer.hidden - tracer.sources_of(result), {}
    for name, module in model.named_modules():
        if positions := [tracer.positions[used] for used in module.parameters() if used in tracer.positions]:
            uses[name] = Use(min(positions), module in hidden)
    return uses


def remember(model: nn.Module, uses: Mapping[str, Use]) -> None:
    """Keeps what `trace` has seen in a copy of the model, in place of what was known before."""
    for name, module in model.named_modules():
        _USES.pop(module, None)
        if name in uses:
            _USES[module] = uses[name]


def outer_layers(model: nn.Module) -> list[tuple[str, nn.Linear | nn.Conv2d]]:
    """Returns the Linear and Conv2d layers that are not known to be hidden, in order of use. Unused ones come first."""
    unused = Use(-1, is_hidden=False)
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    outer = [(name, layer) for name, layer in layers if not _USES.get(layer, unused).is_hidden]
    return sorted(outer, key=lambda named: _USES.get(named[1], unused).position)


def in_order(model: nn.Module, names: Iterable[str]) -> list[str]:
    """Sorts the names of a model's tensors by their modules' use. An unused one stays behind the name before it."""
    modules, positions, position = dict(model.named_modules()), {}, 0
    for name in names:
        owner = modules.get(name.rpartition(".")[0])
        if owner is not None and owner in _USES:
            position = _USES[owner].position
        positions[name] = position
    return sorted(positions, key=positions.__getitem__)
