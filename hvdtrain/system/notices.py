"""The one place where a command collects its notices: remarks for the user that are no reason to stop."""

from collections.abc import Callable, Iterable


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
        self.extend(waiting)
