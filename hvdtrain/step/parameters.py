"""Tracks the parameters that a run trains, while the user's code freezes or unfreezes them or adds new ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from hvdtrain.checkpoint import ParametersState

_OUTSIDE = "(outside the model) "


def learning(model: nn.Module) -> dict[str, bool]:
    """Returns each parameter's `requires_grad`, by name."""
    return {name: parameter.requires_grad for name, parameter in model.named_parameters()}


def set_learning(model: nn.Module, switches: Mapping[str, bool]) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad = switches.get(name, parameter.requires_grad)


class Parameters:
    """The optimizer's parameters by name, and with `whole_model` also the model's other parameters."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, *, whole_model: bool) -> None:
        self.model, self.optimizer, self._whole_model = model, optimizer, whole_model
        self._held: list[int] | None = None
        self._named: dict[str, nn.Parameter] = {}
        self._learning = learning(model)
        # `requires_grad` changed during the run. The others follow the script on a resume.
        self._switched: dict[str, bool] = {}

    def named(self) -> Mapping[str, nn.Parameter]:
        """Returns the parameters by name.

        It is the same dict object for as long as the optimizer holds the same ones.
        """
        held = [id(parameter) for group in self.optimizer.param_groups for parameter in group["params"]]
        if held != self._held:
            names = {parameter: name for name, parameter in self.model.named_parameters()}
            optimized = dict.fromkeys(p for group in self.optimizer.param_groups for p in group["params"])
            names |= {p: f"{_OUTSIDE}{n}" for n, p in enumerate(p for p in optimized if p not in names)}
            self._held = held
            self._named = {name: p for p, name in names.items() if self._whole_model or p in optimized}
        return self._named

    def clear_gradients(self) -> None:
        """Sets each parameter's `.grad` to None.

        It is faster than `Module.zero_grad`, which walks through all modules.
        """
        for parameter in self.named().values():
            parameter.grad = None

    def _groups(self) -> list[list[str]]:
        names = {parameter: name for name, parameter in self.named().items()}
        return [[names[parameter] for parameter in group["params"]] for group in self.optimizer.param_groups]

    def state_dict(self) -> ParametersState:
        before, self._learning = self._learning, learning(self.model)
        self._switched = self._switched | dict(sorted(self._learning.items() - before.items()))
        outside: Any = {name: parameter for name, parameter in self.named().items() if name.startswith(_OUTSIDE)}
        return ParametersState(groups=self._groups(), outside=outside, requires_grad=self._switched, training={})

    def load_state_dict(self, state: ParametersState | None) -> None:
        """Restores which parameters are frozen and how the optimizer groups them. Call it before loading the optimizer.

        It raises ValueError if the saved groups cannot be rebuilt from this model.
        """
        if not state:  # older checkpoints do not record this
            return
        self._switched = dict(state["requires_grad"])
        set_learning(self.model, self._switched)
        self._learning = learning(self.model)
        if state["groups"] != self._groups():
            self._regroup(state["groups"])
        with torch.no_grad():
            for name, value in state["outside"].items():
                self.named()[name].copy_(value)

    def _regroup(self, groups: list[list[str]]) -> None:
        known = dict(self.model.named_parameters()) | dict(self.named())
        saved, present = ({name for group in some for name in group} for some in (groups, self._groups()))
        missing, extra = sorted(saved - known.keys()), sorted(present - saved)
        if missing:
            raise ValueError(f"its optimizer trained {missing[0]}, which is not there now.")
        if extra:
            raise ValueError(f"its optimizer did not train {extra[0]}.")
        optimizer, add = self.optimizer, self.optimizer.add_param_group
        optimizer.param_groups[:] = [optimizer.defaults | {"params": [known[x] for x in group]} for group in groups]
        restored = {known[name] for name in saved - present}

        def add_unless_restored(group: dict[str, Any]) -> None:
            """Adds a parameter group unless the checkpoint has already restored it.

            User code that adds a group when an epoch begins runs again after a resume inside that epoch.
            """
            given = group["params"]
            group["params"] = [given] if isinstance(given, torch.Tensor) else list(given)
            if not restored.issuperset(p[1] if isinstance(p, tuple) else p for p in group["params"]):
                add(group)

        vars(optimizer)["add_param_group"] = add_unless_restored
