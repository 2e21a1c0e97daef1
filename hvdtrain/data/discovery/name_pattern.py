"""Takes each image's label from its name, with the regular expression of --label-pattern."""

import re
from collections.abc import Sequence

from hvdtrain.data.formats import numeric_labels
from hvdtrain.data.tables import cells
from hvdtrain.errors import InputError
from hvdtrain.system.text import composed


def _found(paths: Sequence[str], pattern: str) -> list[str | None]:
    """Returns what the pattern's first group finds in each file's name, or in its path if the pattern has a slash."""
    search = re.compile(composed(pattern)).search
    if "/" not in re.sub(r"\[.+?\]", "", pattern):  # the slash in [^/] does not count
        paths = [path.rpartition("/")[2] for path in paths]
    elif pattern.startswith("/"):
        paths = [f"/{path}" for path in paths]
    return [match[1] or None if (match := search(composed(path))) else None for path in paths]


def numbers(paths: Sequence[str], pattern: str) -> tuple[list[str | None], list[str]]:
    """Returns each image's label for --regression, and the target's name if the pattern's first group has one."""
    names = [name for name, group in re.compile(pattern).groupindex.items() if group == 1]
    return [text and numeric_labels.label([text]) for text in _found(paths, pattern)], names


def labels(paths: Sequence[str], pattern: str) -> list[str | None]:
    """Returns each image's class, and refuses two spellings of one."""
    found = _found(paths, pattern)
    if spellings := cells.two_spellings(filter(None, dict.fromkeys(found))):
        raise InputError(
            f"--label-pattern finds both {spellings[0]!r} and {spellings[1]!r}, as in "
            f"{paths[found.index(spellings[1])]}. Rename the files, so that a class has one spelling."
        )
    return found
