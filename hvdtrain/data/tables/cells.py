"""What the text in a column's cells means: which spellings are one label, which are blank, and which are a yes."""

import re
import unicodedata
from collections.abc import Collection, Iterable

from hvdtrain.data.formats.listing import SYNSET

_BLANK = ("", "nan", "n/a", "#n/a", "null")
_UNKNOWN = ("-1", "-", "?", "none", "unknown")
_YES = ("1", "true", "yes", "y", "t", "x")
_YES_AND_NO = ({"1", "0", ""}, {"true", "false"}, {"yes", "no"}, {"y", "n"}, {"t", "f"}, {"x", ""})
_PLAIN_NUMBER = re.compile(r"-?\d+(?!,\d{3}$)([.,]\d*)?")  # 10,000 is none, since it may be ten or ten thousand
_ZERO_DECIMALS = re.compile(r"(?<=\d)[.,]0*$")


def whole(cell: str) -> str:
    """Drops the zero decimals of a plain number: 1.0 becomes 1. Any other text stays as it is."""
    return _ZERO_DECIMALS.sub("", cell) if _PLAIN_NUMBER.fullmatch(cell) else cell


def blanks(cells: Iterable[str]) -> set[str]:
    """Returns the cells that hold no value. NA is R's blank, but among other two-letter codes it is Namibia."""
    distinct = set(cells)
    found = {cell for cell in distinct if cell.lower() in _BLANK}
    if "NA" in distinct:
        others = {tag for cell in distinct - found - {"NA"} for tag in re.split("[|;, ]+", cell)}
        if not all(len(tag) == 2 and tag.isupper() for tag in others) or not others:
            found.add("NA")
    return found


def labels(cells: Iterable[str]) -> dict[str, str | None]:
    """Maps each distinct cell of a column to its label, or to None if it is blank.

    1 and 1.0 are one label only where all of the column's values are plain numbers.
    """
    distinct = set(cells)
    filled = distinct - blanks(distinct)
    # No program writes five as both 5 and 5.000, so the second is five thousand.
    has_thousands = any(cell.endswith(".000") and cell[:-4] in filled for cell in filled)
    are_numbers = all(map(_PLAIN_NUMBER.fullmatch, filled)) and not has_thousands
    found: dict[str, str | None] = dict.fromkeys(distinct)
    for cell in filled:
        synset = SYNSET.match(cell)  # which words or boxes may follow
        found[cell] = synset[0] if synset else whole(cell) if are_numbers else " ".join(cell.split())
    return found


def group_names(column: Iterable[str | None]) -> list[str | None]:
    """Returns each cell's group, or None where the cell says that the patient or the like is unknown."""
    values = list(column)
    names = labels(value for value in set(values) if value and value.lower() not in _UNKNOWN)
    return [names.get(value or "") for value in values]


def two_spellings(labels: Iterable[str]) -> tuple[str, str] | None:
    """Returns the first two labels that differ only in letter case, leading zeros or a full stop at the end."""
    seen: dict[str, str] = {}
    for label in labels:
        earlier = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().lstrip("0").rstrip("."), label)
        if earlier != label:
            return earlier, label
    return None


def is_yes(cell: str) -> bool:
    return whole(cell).lower() in _YES


def are_yes_or_no(cells: Collection[str]) -> bool:
    """Returns whether the distinct cells of a column are 1 and 0, true and false, or the like."""
    values = {whole(cell).lower() for cell in cells} if len(cells) < 10 else set(cells)
    return any(values <= pair for pair in _YES_AND_NO)


def correspond(pairs: Iterable[tuple[object, object]]) -> bool:
    """Returns whether each value on the left goes with exactly one on the right, and the other way round."""
    distinct = set(pairs)
    return len(distinct) == len({left for left, _ in distinct}) == len({right for _, right in distinct})
