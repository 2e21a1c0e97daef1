"""The one place where a command collects its notices: remarks for the user that are no reason to stop."""

import re
from collections.abc import Callable, Iterable

_FILE = re.compile(r"(?:\S*/\S*|\S+\.[A-Za-z]\w*\S*)(?: (?:\S*/\S*|\S+\.[A-Za-z]\w*\S*))*")
_MOST_ALIKE = 3


class Notices:
    """Holds notices back while a command starts, so that they follow its header and never precede an error.

    Every worker has one. Only rank 0 shows what it has collected.
    """

    def __init__(self) -> None:
        self._waiting: list[str] = []
        self._show: Callable[[str], None] | None = None

    def add(self, text: str) -> None:
        if self._show:
            self._show(text)
        else:
            self._waiting.append(text)

    def extend(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.add(text)

    def show_with(self, show: Callable[[str], None]) -> None:
        """Passes the notices that are waiting to `show`, in order, and from now on each new one at once."""
        waiting, self._waiting = self._waiting, []
        self._show = show
        self.extend(_folded(waiting))


def _folded(texts: list[str]) -> list[str]:
    """Makes one notice of many that differ only in the names of files and in numbers."""
    alike: dict[str, list[str]] = {}
    for text in dict.fromkeys(texts):
        wording, names = _FILE.subn("", text)
        alike.setdefault(re.sub(r"\d+", "", wording) if names else text, []).append(text)
    folded = []
    for group in alike.values():
        if len(group) > _MOST_ALIKE:
            folded.append(f"This holds for {len(group):,} files, of which this is the first: {group[0]}")
        else:
            folded += group
    return folded
