"""A model's modes, and changes to it that last for one `with` block."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn


class Switches(NamedTuple):
    """What decides which parts of a model learn, and is not in its state dict. By name."""

    requires_grad: dict[str, bool]
    training: dict[str, bool]

    @classmethod
    def of(cls, model: nn.Module, *, modes: bool = True) -> "Switches":
        training = {name: module.training for name, module in model.named_modules()} if modes else {}
        return cls({name: parameter.requires_grad for name, parameter in model.named_parameters()}, training)

    def since(self, before: "Switches") -> "Switches":
        """Those that have changed."""
        return Switches(*(dict(sorted(now.items() - then.items())) for now, then in zip(self, before, strict=True)))

    def then(self, later: "Switches") -> "Switches":
        return Switches(self.requires_grad | later.requires_grad, self.training | later.training)

    def apply(self, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            parameter.requires_grad = self.requires_grad.get(name, parameter.requires_grad)
        for name, module in model.named_modules():
            module.training = self.training.get(name, module.training)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, and then each layer's own mode again: some may be frozen on purpose."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextlib.contextmanager
def replacing_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """A forward that is already set on the instance is somebody's patch, and stays."""
    free = [vars(module) for module, ours in forwards.items() if vars(module).setdefault("forward", ours) is ours]
    try:
        yield
    finally:
        for attributes in free:
            del attributes["forward"]
