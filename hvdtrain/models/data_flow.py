"""Knows in which order a user's model applies its layers, and which of them feed other layers.

A module may define its layers in any order, so the last one need not be its classifier. `trace` watches one forward
pass of a copy, and `remember` keeps what it saw beside the model, which stays unchanged. For a model that was not
traced, such as one of torchvision's or timm's, the order of definition counts.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

from hvdtrain.models.outputs import find_logits


class Role(IntEnum):
    """What becomes of the result of a Linear or Conv2d layer."""

    HIDDEN = 0  # it feeds another such layer, and no output
    OTHER = 1
    RETURNED_AND_FEEDING = 2  # it ends an output that another layer takes: features, or scores for a discriminator
    POSSIBLE_SCORES = 3  # it ends one of the outputs, and the number of classes is unknown
    SCORES = 4  # it ends the output that is taken for the class scores


class Use(NamedTuple):
    position: int  # of the module's first parameter to meet the data. The first of the whole model has 0
    role: Role


# With a matrix of parameters, each of these does the work of a layer.
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "einsum", "cdist", "conv1d", "conv2d", "conv3d"}
_UNUSED = Use(-1, Role.OTHER)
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
        self._made_of = WeakTensorKeyDictionary()  # of each tensor that holds no data: the parameters that it is from
        self._made_of.update((buffer, []) for buffer in model.buffers())
        self._made_of.update((parameter, [parameter]) for parameter in model.parameters())
        self.positions: dict[Tensor, int] = {}
        self.feeding: set[nn.Module] = set()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        if not outputs:  # it has only asked for a shape or a device
            return result
        parameters = list(dict.fromkeys(part for tensor in inputs for part in self._made_of.get(tensor, ())))
        if inputs and all(x in self._made_of for x in inputs):  # as when a cosine classifier normalises its weight
            self._made_of.update((tensor, parameters) for tensor in outputs)
            return result
        for parameter in parameters:
            self.positions.setdefault(parameter, len(self.positions))
        sources = self.sources_of(inputs)
        applied = {self._layer_of[parameter] for parameter in parameters if parameter in self._layer_of}
        if applied or (getattr(func, "__name__", "") in _PRODUCTS and any(x.ndim > 1 for x in parameters)):
            self.feeding = (self.feeding | sources) - applied  # of a layer that is applied twice, the last time counts
            sources = applied
        for tensor in outputs:
            self._made_of.pop(tensor, None)
            self._sources[tensor] = sources
        return result

    def sources_of(self, values: Any) -> set[nn.Module]:
        return {layer for tensor in _tensors(values) for layer in self._sources.get(tensor, ())}

    def position_of(self, module: nn.Module) -> int | None:
        return min((self.positions[used] for used in module.parameters() if used in self.positions), default=None)

    def _ends(self, output: Tensor) -> list[nn.Module]:
        """Returns the layers that give an output its columns, and not those that merely weight it, such as a gate."""
        sources = self.sources_of(output)
        layers = sorted(sources - self.feeding or sources, key=lambda layer: self.position_of(layer) or 0)
        widths = {layer: getattr(layer, "out_features", 0) or getattr(layer, "out_channels", 0) for layer in layers}
        if output.shape[1:2] == (sum(widths.values()),):  # they are concatenated
            return layers
        return [layer for layer in layers if output.shape[1:2] == (widths[layer],)] or layers[-1:]

    def roles(self, result: Any, classes: int) -> dict[nn.Module, Role]:
        """Returns the layers' roles in making a model's result. A layer that is left out has Role.OTHER."""
        roles = dict.fromkeys(self.feeding - self.sources_of(result), Role.HIDDEN)
        scores = find_logits(result, classes)
        for output in _tensors(scores if classes else [result, scores]):
            own = Role.SCORES if output is scores else Role.POSSIBLE_SCORES
            for layer in self._ends(output):
                found = Role.RETURNED_AND_FEEDING if layer in self.feeding else own
                roles[layer] = max(found, roles.get(layer, found))
        return roles


def trace(model: nn.Module, run: Callable[[nn.Module], object], classes: int = 0) -> dict[str, Use]:
    """Calls `run(model)`, and returns the use of each module whose parameters took part, by the module's name."""
    with _Tracer(model) as tracer:
        result = run(model)
    roles, uses = tracer.roles(result, classes), {}
    for name, module in model.named_modules():
        if (position := tracer.position_of(module)) is not None:
            uses[name] = Use(position, roles.get(module, Role.OTHER))
    return uses


def remember(model: nn.Module, uses: Mapping[str, Use]) -> None:
    """Keeps what `trace` has seen in a copy of the model, in place of what was known before."""
    for name, module in model.named_modules():
        _USES.pop(module, None)
        if name in uses:
            _USES[module] = uses[name]


def role(layer: nn.Module) -> Role:
    return _USES.get(layer, _UNUSED).role


def outer_layers(model: nn.Module) -> list[tuple[str, nn.Linear | nn.Conv2d]]:
    """Returns the Linear and Conv2d layers that are not known to be hidden, with the likeliest classifier last."""
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    outer = [(name, layer) for name, layer in layers if role(layer) != Role.HIDDEN]
    return sorted(outer, key=lambda named: (role(named[1]), _USES.get(named[1], _UNUSED).position))


def in_order(model: nn.Module, names: Iterable[str]) -> list[str]:
    """Sorts the names of a model's tensors by their modules' use. An unused one stays behind the name before it."""
    modules, positions, position = dict(model.named_modules()), {}, 0
    for name in names:
        owner = modules.get(name.rpartition(".")[0])
        if owner is not None and owner in _USES:
            position = _USES[owner].position
        positions[name] = position
    return sorted(positions, key=positions.__getitem__)
