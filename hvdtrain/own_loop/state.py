"""Everything that an own loop has handed in, as one state to broadcast, compare and save."""

from typing import Any

import torch
from torch import nn

from hvdtrain.cluster.team import Team
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.models.weights import load_state
from hvdtrain.own_loop.collectives import Accumulator
from hvdtrain.run import consistency as snapshots
from hvdtrain.step import optimizers
from hvdtrain.step.batchnorm import merge_shares
from hvdtrain.step.parameters import Parameters


class State:
    def __init__(self, team: Team) -> None:
        self._team = team
        self.models: list[nn.Module] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.parameters: list[Parameters] = []  # by optimizer
        self.kept: dict[str, Any] = {}
        self.samples = 0  # that this worker has trained on since the last merge

    def outline(self) -> str:
        kinds = [type(part).__name__ for part in (*self.models, *self.optimizers)]
        return ", ".join([*kinds, *sorted(self.kept)])

    def merge(self) -> None:
        """BatchNorm's statistics become the workers' mean, each weighed by what it has seen."""
        if total := sum(self._team.gather(self.samples)):
            buffers = [
                x
                for model in self.models
                for name, x in model.named_buffers()
                if name.endswith(("running_mean", "running_var"))
            ]
            merge_shares([(buffer, self.samples / total) for buffer in dict.fromkeys(buffers)], self._team.cluster)
        self.samples = 0

    def snapshot(self) -> dict[str, Any]:
        """All workers call it together."""
        self.merge()
        summed = {name: part.state_dict() for name, part in self.kept.items() if isinstance(part, Accumulator)}
        return self._team.each(
            lambda: {
                "models": [snapshots.copied(model.state_dict()) for model in self.models],
                "optimizers": [snapshots.copied(optimizer.state_dict()) for optimizer in self.optimizers],
                "parameters": [snapshots.copied(parameters.state_dict()) for parameters in self.parameters],
                "kept": {name: snapshots.plain_state(part) for name, part in self.kept.items() if name not in summed}
                | summed,
            }
        )

    def require_sound(self, snapshot: dict[str, Any], step: int) -> None:
        pairs = list(zip(self.models, snapshot["models"], strict=True))
        with self._team.guard():
            if name := next(filter(None, (snapshots.first_not_finite(*pair) for pair in pairs)), None):
                raise HvdtrainError(
                    f"{name} is no longer finite at step {step}, so nothing was saved. Lower the learning rate."
                )
        snapshots.require_same_replicas([snapshots.parameter_checksum(*pair) for pair in pairs], step, self._team)

    def restore(self, saved: dict[str, Any]) -> None:
        try:
            for model, state in zip(self.models, saved["models"], strict=True):
                load_state(model, state)
            for parameters, state in zip(self.parameters, saved.get("parameters", ()), strict=False):
                parameters.load_state_dict(state)
            for optimizer, state in zip(self.optimizers, saved["optimizers"], strict=True):
                optimizers.load_state(optimizer, state)
        except (RuntimeError, ValueError) as error:
            raise snapshots.misfit("the run", error) from None
        for name, part in self.kept.items():
            part.load_state_dict(snapshots.copied(saved["kept"][name]))

    def keep(self, name: str, part: Any) -> None:
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise InputError(f"keep({name}=...) needs an object with state_dict and load_state_dict.")
        self.kept[name] = part
