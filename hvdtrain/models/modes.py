"""Switches a model between training and evaluation mode, and makes changes to it that last for one `with` block.

Modes change only through `train()` and `eval()`, never by setting `.training`. Models override those methods: to fold
an adapter into its weights, to clear a cache, or to keep a layer frozen.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase


def _modes_of(model: nn.Module) -> dict[str, bool]:
    return {name: module.training for name, module in model.named_modules()}


def _switch(model: nn.Module, modes: Mapping[str, bool]) -> None:
    """Puts each named module into its given mode. Parents are switched first, so a child's own mode wins."""
    for name, module in model.named_modules():
        if module.training != modes.get(name, module.training):
            module.train(modes[name])


def _frozen_norms(model: nn.Module) -> dict[str, bool]:
    """Returns the modules in eval mode if they are all normalisation layers, since the user has frozen those on
    purpose.
    """
    resting = {name: module for name, module in model.named_modules() if not module.training}
    inside_norms = {part for module in resting.values() if isinstance(module, _NormBase) for part in module.modules()}
    return dict.fromkeys(resting, False) if inside_norms.issuperset(resting.values()) else {}


class Modes:
    """Keeps a model in training mode as a plain loop does, apart from the layers that were frozen on purpose."""

    def __init__(self, model: nn.Module, backbone_norms: Iterable[nn.Module] = ()) -> None:
        """Puts the model into training mode.

        The `backbone_norms` stay in eval mode while their parameters are frozen.
        """
        self._model, self._backbone_norms = model, list(backbone_norms)
        held = {part for norm in self._backbone_norms for part in norm.modules()}
        self._of_user = _frozen_norms(model)
        self._at_start = self._of_user | {name: False for name, x in model.named_modules() if x in held}
        self._chosen = self._at_start  # the modes that differ from what train() gives
        self._usual: dict[str, bool] = {}
        self.train()

    def train(self) -> None:
        """Puts the model into training mode, as at the start of an epoch, and then the frozen layers back into eval
        mode.
        """
        self._model.train()
        self._usual = _modes_of(self._model)
        _switch(self._model, self._chosen)

    def after_user_code(self) -> None:
        """Records which layers a callback has put into another mode.

        If it left the whole model in eval, undoes that.
        """
        if self._model.training != self._usual[""]:
            self.train()
            return
        for norm in self._backbone_norms:
            if norm.training and not any(parameter.requires_grad for parameter in norm.parameters()):
                norm.eval()
        modes = _modes_of(self._model).items()
        self._chosen = {name: mode for name, mode in modes if mode != self._usual.get(name, True)}

    def state_dict(self) -> dict[str, bool]:
        """Returns the layers' modes that were changed during the run.

        On a resume, the others are as the script sets them.
        """
        undone = {name: not mode for name, mode in self._at_start.items() if name not in self._chosen}
        return undone | {name: mode for name, mode in self._chosen.items() if self._at_start.get(name) != mode}

    def load_state_dict(self, changed: Mapping[str, bool]) -> None:
        self._chosen = self._at_start | dict(changed)
        self.train()

    def reset(self) -> None:
        """Puts the model back into training mode, except for the layers that the user had frozen before the run."""
        self._chosen = self._of_user
        self.train()

    def release_backbone(self) -> None:
        """Undoes the eval mode that --freeze-backbone set, which a later run on this model would take for the
        user's.
        """
        _switch(self._model, {name: self._usual[name] for name in self._at_start.keys() - self._of_user.keys()})


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts a model into evaluation mode for the block, and afterwards restores each layer's earlier mode."""
    modes = _modes_of(model)
    model.eval()
    try:
        yield
    finally:
        model.train(modes[""])
        _switch(model, modes)


@contextlib.contextmanager
def training(model: nn.Module) -> Iterator[None]:
    """Puts a model into training mode for the block, and afterwards restores each layer's earlier mode.

    Weights are saved and loaded in this mode, in which no adapter is folded into them.
    """
    modes = _modes_of(model)
    model.train()
    try:
        yield
    finally:
        _switch(model, modes)


def replacing_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> contextlib.AbstractContextManager[None]:
    """Replaces these modules' `forward` methods during the block, except where someone has already patched one."""
    return _replacing("forward", forwards)


def replacing_calls(calls: Mapping[nn.Module, Callable[..., Any]]) -> contextlib.AbstractContextManager[None]:
    """Redirects the calls of these modules during the block, as `Module.compile` does, unless that has been used.

    A replacement runs the module and its hooks with `_call_impl`. It does not show in `forward`, or in a copy.
    """
    return _replacing("_compiled_call_impl", calls)


@contextlib.contextmanager
def _replacing(name: str, methods: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    free = [vars(module) for module, ours in methods.items() if vars(module).setdefault(name, ours) is ours]
    try:
        yield
    finally:
        for attributes in free:
            del attributes[name]
