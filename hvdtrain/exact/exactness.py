"""The state of an --exact run: the scales of its fixed-point sums, and the platform on which its results repeat."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from hvdtrain.checkpoint import StateDict, copied
from hvdtrain.cluster.gradients import Gradients, NamedParameters
from hvdtrain.cluster.reduction import Reduction
from hvdtrain.cluster.team import Team
from hvdtrain.exact import platform
from hvdtrain.exact.buffers import ExactBuffers
from hvdtrain.exact.gradients import ExactGradients
from hvdtrain.exact.sums import ExactSums
from hvdtrain.system.device import Hardware
from hvdtrain.system.notices import Notices

_MOST_ROUNDS = 64  # how often a user's loop may go through a step's micro-batches between two updates


class ArithmeticSettings(NamedTuple):
    """The settings that a resume may change although they change the rounding, which ends a run's bit-exactness."""

    batch_size: int
    global_batch_size: int
    val_batch_size: int | None
    compile: bool
    gpu_decode: bool


class Exactness:
    """Creates the fixed-point sums of an --exact run, and saves their scales and its platform in checkpoints."""

    def __init__(self, settings: ArithmeticSettings, hardware: Hardware, team: Team) -> None:
        self._team, self._device = team, hardware.device
        self._micro_batches = settings.global_batch_size // settings.batch_size + 1
        self._tops: dict[str, dict[str, int]] = {}  # by the sums' name, and then the tensor's
        chosen = settings._asdict() | {"val_batch_size": settings.val_batch_size or settings.batch_size}
        chosen |= {name: getattr(hardware, name) for name in ("threads", "precision", "channels_last", "tf32")}
        self._platform = platform.describe(hardware.device)
        self._platform |= {f"--{name.replace('_', '-')}": str(value) for name, value in chosen.items()}

    def _sums(self, name: str, most_terms: int) -> ExactSums:
        self._team.cluster.prepare(name, Reduction(), self._device)
        return ExactSums(self._team, name, most_terms, self._tops.setdefault(name, {}))

    def gradients(self, parameters: NamedParameters, name: str) -> Gradients:
        return ExactGradients(parameters, self._team, self._sums(name, self._micro_batches))

    def buffers(self, model: nn.Module) -> ExactBuffers:
        return ExactBuffers(model, self._team.cluster, self._sums("buffers", _MOST_ROUNDS * self._micro_batches))

    def require_like_workers(self) -> None:
        """Refuses a job whose workers differ in hardware, libraries or settings that affect rounding.

        All call it together.
        """
        first, *others = self._team.gather(self._platform)
        for rank, theirs in enumerate(others, 1):
            for name, expected, found in platform.differences(first, theirs):
                self._team.fail_together(
                    f"--exact needs workers that are alike, but they differ in {name}: worker 0 has {expected}, and "
                    f"worker {rank} has {found}. Use hosts of one kind with the same software, or leave it out."
                )

    def state_dict(self) -> StateDict:
        return copied({"platform": self._platform, "scales": self._tops})

    def load_state_dict(self, saved: Mapping[str, StateDict], step: int, notices: Notices) -> None:
        """Restores the fixed-point scales, and warns if the hardware or software differs from the checkpoint's."""
        for name, tops in saved["scales"].items():
            self._tops.setdefault(name, {}).update(tops)
        changes = platform.differences(saved["platform"], self._platform)
        if changes:
            listed = "; ".join(f"{name} was {then} and is now {now}" for name, then, now in changes)
            notices.add(
                f"Exactness ends at step {step:,}: {listed}. From here on, rounding may differ from a run that stayed."
            )
