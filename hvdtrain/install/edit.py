"""Describes one change to a file of Horovod's source."""

from typing import NamedTuple


class Edit(NamedTuple):
    """Replaces `old`, which must stand exactly once in the file. `{}` in `new` stands for `old`."""

    file: str
    old: str
    new: str
