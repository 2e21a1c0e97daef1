"""Everything that an own loop has handed in, as the session's `State`."""

import itertools
from collections.abc import Callable
from typing import Any

from torch import nn

from hvdtrain.checkpoint import Checkpoint, StateDict, copied, plain_state
from hvdtrain.cluster.team import Team
from hvdtrain.data.own import checks
from hvdtrain.models import buffers
from hvdtrain.models.weights import load_state
from hvdtrain.own_loop.collectives import Accumulator
from hvdtrain.run import consistency
from hvdtrain.step.batchnorm import merge_shares
from hvdtrain.step.update import Update


class LoopState:
    def __init__(self, team: Team, data: str | None, sampled_targets: checks.SampledTargets) -> None:
        self._team, self._data, self._sampled_targets = team, data, sampled_targets
        self.modules: list[nn.Module] = []
        self.updates: list[Update] = []
        self.kept: dict[str, Any] = {}
        self.finished_epochs = 0  # whose whole body has run, the user's validation included
        self.samples = 0  # that this worker has trained on since the last merge
        self._summed: dict[str, Any] = {}  # the Accumulators' states, at the last merge

    def fingerprints(self) -> dict[str, str | None]:
        kinds = [type(part).__name__ for part in (*self.modules, *(update.optimizer for update in self.updates))]
        return {"training data": self._data, "parts": ", ".join([*kinds, *sorted(self.kept)])}

    def merge(self) -> None:
        """BatchNorm's statistics become the workers' mean, each weighed by what it has seen; other buffers rank 0's."""
        if total := sum(self._team.gather(self.samples)):
            named = itertools.chain(*(module.named_buffers() for module in self.modules))
            means = dict.fromkeys(x for name, x in named if name.endswith(("running_mean", "running_var")))
            merge_shares([(buffer, self.samples / total) for buffer in means], self._team.cluster)
        for module in self.modules if total else ():
            buffers.share(module, self._team.cluster)
        self.samples = 0
        self._summed = {name: part.state_dict() for name, part in self.kept.items() if isinstance(part, Accumulator)}

    def snapshot(self, copy: Callable[[Any], Any]) -> Checkpoint:
        return Checkpoint(
            finished_epochs=self.finished_epochs,
            sampled_targets=self._sampled_targets,
            models=[copy(module.state_dict()) for module in self.modules],
            optimizers=[copy(update.optimizer.state_dict()) for update in self.updates],
            parameter_lists=[copy(update.parameters.state_dict()) for update in self.updates],
            scalers=[update.scaler.state_dict() for update in self.updates],
            kept={name: plain_state(part) for name, part in self.kept.items() if name not in self._summed}
            | self._summed,
        )

    def prepare(self, saved: Checkpoint) -> None:
        """The models' modes are the user's, so there is nothing to do."""

    def restore(self, saved: Checkpoint) -> None:
        checks.require_same_targets(saved.get("sampled_targets", {}), self._sampled_targets, "--output")
        with consistency.fitting("the run"):
            for module, state in self.models(saved):
                load_state(module, state)
            states = saved["optimizers"], saved.get("parameter_lists", ()), saved.get("scalers", ())
            for update, optimizer, parameters, scaler in itertools.zip_longest(self.updates, *states):
                update.restore(optimizer, parameters, scaler)
        for name, part in self.kept.items():
            part.load_state_dict(copied(saved["kept"][name]))
        self.finished_epochs = saved["finished_epochs"]

    def models(self, snapshot: Checkpoint) -> list[tuple[nn.Module, StateDict]]:
        return list(zip(self.modules, snapshot["models"], strict=True))

    def outcome(self, seconds: float | None) -> list[str]:
        return []
