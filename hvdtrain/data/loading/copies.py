"""Keeps watch over the loaders' copies of the user's data sets, which go stale when the user's code changes one."""

import time
from collections.abc import Sequence

from hvdtrain.data.loading.loader import Loader
from hvdtrain.data.own import changes
from hvdtrain.data.own.dataset import UserSplit
from hvdtrain.data.own.samples import Sketches, are_alike
from hvdtrain.errors import HvdtrainError

_FIRST_PAUSE, _SHORT_LIFE = 5.0, 30.0  # seconds


class Copies:
    """When copies go stale the worker loads for itself, and after a pause new loaders get new copies.

    Loaders take seconds to start, so the pause doubles for a data set that keeps changing.
    """

    def __init__(self, splits: Sequence[UserSplit], *, may_change: bool) -> None:
        self._splits, self._owners, self._may_change = splits, [split.owners for split in splits], may_change
        self._outline: object = None
        self._survey: object = None
        self._since, self._pause = 0.0, _FIRST_PAUSE / 2

    def sent(self) -> None:
        """Notes the data sets as the loaders have got them."""
        self._since = time.monotonic()
        if self._may_change:
            self._outline, self._survey = changes.outline(self._owners), changes.survey(self._owners)

    def has_changed(self, *, thorough: bool) -> bool:
        """Only a `thorough` look sees deep into long lists and large arrays."""
        before, self._outline = self._outline, changes.outline(self._owners)
        return before != self._outline or (thorough and changes.survey(self._owners) != self._survey)

    def unlike_in(self, loader: Loader) -> UserSplit | None:
        """Returns a data set of which a loader makes another sample than this process, if there is one.

        A loader imports modules afresh, so it lacks what the script has changed in a module or in one of its classes.
        """
        for split in self._splits:
            probes = split.probes()[:2]
            try:
                theirs = Sketches.of(loader.stream(split, probes))
            except HvdtrainError:  # the first step meets it too, when the run can record it
                return None
            ours = Sketches.of(map(split.load, probes))
            is_alike = all(map(are_alike, ours.inputs + ours.targets, theirs.inputs + theirs.targets))
            if not is_alike and split.sketches() == split.sketches():  # or it draws in a way that we cannot seed
                return split
        return None

    def withdrawn(self) -> None:
        """Notes that the worker loads for itself from now on."""
        now = time.monotonic()
        self._since, self._pause = now, 2 * self._pause if now - self._since < _SHORT_LIFE else _FIRST_PAUSE

    def postpone(self) -> None:
        """Notes that the loaders could not be given true copies."""
        self._since, self._pause = time.monotonic(), 2 * max(self._pause, _SHORT_LIFE)

    @property
    def is_due(self) -> bool:
        """Whether it is time for new loaders."""
        return time.monotonic() - self._since > self._pause
