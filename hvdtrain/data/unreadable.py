"""Words the images that could not be read, with one message for each fault, however many images have it."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hvdtrain.system.text import some

MOST_NAMED = 20

# A name may have a colon, and so may a reason: "it is damaged: ...". The system's reasons have none.
_NAME_AND_REASON = re.compile(r"(.*?): (its? .*)|(.*): (.*)", re.DOTALL)


class Fault(NamedTuple):
    """The images that cannot be read for the same reason."""

    reason: str  # that of the first image. Those of the others may differ in their numbers.
    names: list[str]

    @property
    def kind(self) -> str:
        return _without_numbers(self.reason)

    def __str__(self) -> str:
        if len(self.names) == 1:
            return f"{self.names[0]}: {self.reason}"
        return f"{len(self.names):,} images with the same fault ({self.reason}): {_listed(self.names)}"


def _without_numbers(reason: str) -> str:
    return re.sub(r"0x[0-9a-f]+|\d[\d,.]*", "", reason)


def _listed(names: list[str]) -> str:
    """Lists all names if they are few. Otherwise some examples say as much as a longer list would."""
    return some(names, MOST_NAMED) if len(names) <= MOST_NAMED else some(names)


def name_and_reason(problem: str) -> tuple[str, str]:
    """Takes apart a line of `ImageSplit.skip`, which is how batches and checkpoints hold an unreadable image."""
    found = _NAME_AND_REASON.fullmatch(problem)
    return (found[1] or found[3], found[2] or found[4]) if found else (problem, "")


def by_fault(problems: Iterable[str]) -> list[Fault]:
    """Sorts the lines of `ImageSplit.skip` into their faults, in the order in which those first occur."""
    faults: dict[str, Fault] = {}
    for name, reason in map(name_and_reason, problems):
        faults.setdefault(_without_numbers(reason), Fault(reason, [])).names.append(name)
    return list(faults.values())


class SkippedImages:
    """The training images that a run has skipped. It announces each fault once, and sums up when the run ends."""

    def __init__(self, earlier: Iterable[str] = ()) -> None:
        self._problems = set(earlier)
        self._kinds = {fault.kind for fault in by_fault(self._problems)}
        self._unannounced: list[str] = []

    def __len__(self) -> int:
        return len(self._problems)

    def __iter__(self) -> Iterator[str]:
        return iter(self._problems)

    def add(self, problems: Iterable[str]) -> list[str]:
        """Counts skipped images, and returns a notice for each fault that the run has not met before."""
        new = [problem for problem in dict.fromkeys(problems) if problem not in self._problems]
        self._problems.update(new)
        notices = []
        for fault in by_fault(new):
            if fault.kind in self._kinds:
                self._unannounced += fault.names
            else:
                self._kinds.add(fault.kind)
                notices.append(f"Skipping {fault}")
        return notices

    def summary(self) -> list[str]:
        """Returns a line for the closing summary if images were skipped without a notice."""
        if not self._unannounced:
            return []
        return [
            f"In all, {len(self):,} training images were skipped as unreadable. `hvdtrain check-data` lists them. "
            f"Not yet named: {_listed(self._unannounced)}"
        ]
