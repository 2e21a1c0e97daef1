"""Tracks the copies of the user's data sets in the loader processes, which go stale if the user's code changes one."""

import time
from collections.abc import Sequence

from hvdtrain.data.loading.loader import Loader
from hvdtrain.data.own import changes
from hvdtrain.data.own.samples import Sketches, are_alike
from hvdtrain.data.own.seeded import SeededSplit
from hvdtrain.errors import HvdtrainError

_FIRST_PAUSE, _SHORT_LIFE = 5.0, 30.0  # seconds


class LoaderCopies:
    """Detects that the loaders' copies of a data set are stale, and says when to start loaders with new copies.

    Until then the worker loads its own batches. Loaders take seconds to start, so the pause doubles for a data set that
    keeps changing.
    """

    def __init__(self, splits: Sequence[SeededSplit], *, may_change: bool) -> None:
        self._splits, self._owners, self._may_change = splits, [split.owners for split in splits], may_change
        self._quick_snapshot: object = None
        self._full_snapshot: object = None
        self._since, self._pause = 0.0, _FIRST_PAUSE / 2

    def sent(self) -> None:
        """Records the state of the data sets at the moment when the loaders got their copies."""
        self._since = time.monotonic()
        if self._may_change:
            self._quick_snapshot, self._full_snapshot = (
                changes.quick_snapshot(self._owners),
                changes.full_snapshot(self._owners),
            )

    def has_changed(self, *, thorough: bool) -> bool:
        """Returns whether the user's code has changed a data set.

        Only a `thorough` check reads long lists and large arrays.
        """
        before, self._quick_snapshot = self._quick_snapshot, changes.quick_snapshot(self._owners)
        return before != self._quick_snapshot or (
            thorough and changes.full_snapshot(self._owners) != self._full_snapshot
        )

    def first_mismatch(self, loader: Loader) -> SeededSplit | None:
        """Returns a data set that gives different samples in a loader process than in this one, or None.

        A loader imports modules afresh, so it lacks what the script has changed in a module or in one of its classes.
        """
        for split in self._splits:
            probes = split.probes()[:2]
            try:
                theirs = Sketches.of(loader.stream(split, probes))
            except HvdtrainError:  # the first step raises it again, when the run can record it
                return None
            ours = Sketches.of(map(split.load, probes))
            is_alike = all(map(are_alike, ours.inputs + ours.targets, theirs.inputs + theirs.targets))
            # Otherwise it is random in a way that we cannot seed.
            if not is_alike and split.sketches() == split.sketches():
                return split
        return None

    def loaders_stopped(self) -> None:
        """Records that the loaders were stopped because their copies went stale, and sets the pause before new ones
        start.
        """
        now = time.monotonic()
        self._since, self._pause = now, 2 * self._pause if now - self._since < _SHORT_LIFE else _FIRST_PAUSE

    def postpone(self) -> None:
        """Lengthens the pause before new loaders start, after they could not be given faithful copies."""
        self._since, self._pause = time.monotonic(), 2 * max(self._pause, _SHORT_LIFE)

    @property
    def is_due(self) -> bool:
        """Whether the pause has passed, so that new loaders may be started."""
        return time.monotonic() - self._since > self._pause
