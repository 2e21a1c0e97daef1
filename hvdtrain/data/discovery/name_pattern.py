"""Takes each image's label from its name, with the regular expression of --label-pattern."""

import re
from collections.abc import Sequence

from hvdtrain.data.formats import numeric_labels
from hvdtrain.data.tables import cells
from hvdtrain.errors import InputError
from hvdtrain.system.text import composed


def _matches(paths: Sequence[str], pattern: str) -> list[re.Match[str] | None]:
    """Searches each file's name for the pattern, or its path if the pattern has a slash."""
    search = re.compile(composed(pattern)).search
    if "/" not in re.sub(r"\[.+?\]", "", pattern):  # the slash in [^/] does not count
        paths = [path.rpartition("/")[2] for path in paths]
    elif pattern.startswith("/"):
        paths = [f"/{path}" for path in paths]
    return [search(composed(path)) for path in paths]


def numbers(paths: Sequence[str], pattern: str) -> tuple[list[str | None], list[str]]:
    """Returns each image's label for --regression, and the targets' names.

    Each named group is a target. If there is none, the first group is.
    """
    named = re.compile(pattern).groupindex
    groups = list(named.values()) or [1]
    found = ([match[group] for group in groups] if match else [] for match in _matches(paths, pattern))
    return [numeric_labels.label(texts) if any(texts) else None for texts in found], list(named)


def labels(paths: Sequence[str], pattern: str) -> list[str | None]:
    """Returns each image's class, and refuses two spellings of one."""
    found = [match[1] or None if match else None for match in _matches(paths, pattern)]
    if spellings := cells.two_spellings(filter(None, dict.fromkeys(found))):
        raise InputError(
            f"--label-pattern finds both {spellings[0]!r} and {spellings[1]!r}, as in "
            f"{paths[found.index(spellings[1])]}. Rename the files, so that a class has one spelling."
        )
    return found
