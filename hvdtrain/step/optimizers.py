"""Builds the optimizers that --optimizer names, from torch and timm, and keeps them in step with unfrozen layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvdtrain.cluster.team import Team
from hvdtrain.errors import InputError, did_you_mean, extra, one_line
from hvdtrain.models.factory import TIMM
from hvdtrain.step.groups import GroupSettings, decay_groups
from hvdtrain.step.lr import LR_SCALE, SHARE_OF_PEAK
from hvdtrain.step.muon import Muon, hidden_matrices
from hvdtrain.system.keywords import keywords

_NOT_SUPPORTED = {
    "adahessian": "it needs second derivatives, which are not summed over the workers",
    "lookahead": "its slow weights would be neither validated nor resumed",
}


class OptimizerSettings(NamedTuple):
    optimizer: str
    momentum: float
    nesterov: bool
    opt_betas: tuple[float, ...] | None
    opt_eps: float | None
    opt_kwargs: tuple[str, ...]


def build(
    model: nn.Module,
    groups: list[dict[str, Any]],
    settings: OptimizerSettings,
    peak_lr: float,
    team: Team,
    *,
    classes: int,
) -> torch.optim.Optimizer:
    """Builds the optimizer that the settings name, over the given groups of the model's parameters.

    The schedule sets the learning rate before each step. `peak_lr` is only for those of timm's that want to know it.
    """
    name, asked = settings.optimizer, {"betas": settings.opt_betas, "eps": settings.opt_eps}
    own = {key: value for key, value in asked.items() if value is not None and name != "sgd"}
    own |= keywords(settings.opt_kwargs)
    adam: dict[str, Any] = {"betas": (min(settings.momentum, 0.999), 0.999)} | own
    sgd: dict[str, Any] = {"momentum": settings.momentum, "nesterov": settings.nesterov} | own
    muon: dict[str, Any] = {"momentum": settings.momentum} | own
    fused: dict[str, Any] = {"fused": True}
    foreach: dict[str, Any] = {"foreach": True}
    try:
        if name == "sgd":
            return torch.optim.SGD(groups, lr=1.0, **fused | sgd)  # `Unfreezing` creates its momentum buffers
        if name == "adamw":
            return torch.optim.AdamW(groups, lr=1.0, **fused | adam)
        if name == "muon":
            return Muon(groups, hidden_matrices(model, classes), team, **muon)
        timm = extra("timm.optim", "timm", f"--optimizer {name}")
        if name == "lars":
            return timm.Lars(groups, 1.0, **foreach | sgd)
        if name == "lamb":
            return timm.Lamb(groups, 1.0, **foreach | adam)
        _require_usable(name.removeprefix(TIMM), timm)
        return timm.create_optimizer_v2(groups, name.removeprefix(TIMM), peak_lr, momentum=settings.momentum, **own)
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError, ImportError, AssertionError) as error:
        raise InputError(
            f"--optimizer {name} cannot be built: {one_line(error)}. Check --opt-betas, --opt-eps and --opt-kwargs."
        ) from None


def _require_usable(name: str, timm: Any) -> None:
    reason = _NOT_SUPPORTED.get(name.partition("_")[0])
    if reason:
        raise InputError(f"--optimizer {TIMM}{name} is not supported: {reason}. Choose another.")
    known = timm.list_optimizers()
    if name not in known:
        hint = did_you_mean(name, known, lambda near: TIMM + near) or " timm.optim.list_optimizers() names them."
        raise InputError(f"--optimizer {TIMM}{name} is not one of timm's.{hint}")


def _zero_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Gives each of SGD's parameters a momentum buffer, of zeros if it has none.

    The fused kernel wants a buffer for all parameters or for none, and a skipped first step leaves them unset.
    """
    if not isinstance(optimizer, torch.optim.SGD):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if group["momentum"] and "momentum_buffer" not in optimizer.state[parameter]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _is_alike(group: dict[str, Any], wanted: dict[str, Any], first: dict[str, Any]) -> bool:
    """Returns whether an optimizer's group has the learning rate and weight decay that newly unfrozen
    parameters need.
    """
    has_its_rate = group.get(LR_SCALE) == wanted[LR_SCALE] if LR_SCALE in wanted else group["lr"] == first["lr"]
    return has_its_rate and group["weight_decay"] == wanted["weight_decay"]


class Unfreezing:
    """Adds parameters to a built-in optimizer as they are unfrozen, since it starts without them.

    Call it in each step.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        settings: GroupSettings,
        *,
        classes: int,
        can_grow: bool,
    ) -> None:
        self._model, self._optimizer, self._settings, self._can_grow = model, optimizer, settings, can_grow
        self._classes = classes
        self._held, self._left_out = 0, list[nn.Parameter]()

    def __call__(self) -> None:
        groups = self._optimizer.param_groups
        if self._count() == self._held and not any(parameter.requires_grad for parameter in self._left_out):
            return
        held = {parameter for group in groups for parameter in group["params"]}
        for wanted in decay_groups(self._model, self._settings, self._classes):
            new = [parameter for parameter in wanted["params"] if parameter not in held]
            if not new:
                continue
            group = next((group for group in groups if _is_alike(group, wanted, groups[0])), None)
            if group:
                group["params"] += new
            elif not self._can_grow:
                raise InputError(
                    "The unfrozen parameters need a new group for their decay, which your scheduler does "
                    "not know. Pass an optimizer= that holds all parameters from the start."
                )
            else:
                self._optimizer.add_param_group(
                    groups[0] | wanted | {"params": new, SHARE_OF_PEAK: wanted.get(LR_SCALE, 1.0)}
                )
        _zero_momentum(self._optimizer)
        self._held = self._count()
        self._left_out = [p for p in self._model.parameters() if not p.requires_grad and p not in held]

    def _count(self) -> int:
        return sum(len(group["params"]) for group in self._optimizer.param_groups)


def load_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Loads a state dict into an optimizer, in its parameters' memory format. It may keep the dict's own tensors."""
    optimizer.load_state_dict(state)
    for parameter, entries in optimizer.state.items():
        for name, value in entries.items():
            # Fused kernels walk through memory, so each state tensor needs its parameter's strides.
            if isinstance(value, Tensor) and value.shape == parameter.shape and value.stride() != parameter.stride():
                entries[name] = torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)
