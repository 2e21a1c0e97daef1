"""Reads the numbers that --regression learns from text, and spells them as the one label that an index holds."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hvdtrain.data.formats import label_lists
from hvdtrain.data.formats.vocabulary import NUMBER_TITLES
from hvdtrain.errors import InputError
from hvdtrain.system.text import quoted, some

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?\d{1,3}([.,'\u2019\s]\d{2,3})+([.,]\d+)?")
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none")
_UNNAMED = re.compile(r"(?i)(value|labels?|target)(_\d+)?")
_LARGEST = 1e100  # so that sums of squares stay finite


def label(numbers: Iterable[object]) -> str:
    """Spells an image's numbers, or texts that should be numbers, as one label. A list among them is flattened."""
    flat = (item for number in numbers for item in (number if isinstance(number, list) else [number]))
    return label_lists.joined(map(_text, flat))


def _text(number: Any) -> str:
    if isinstance(number, int) and not isinstance(number, bool):
        return f"{number}.0"
    return str(number).strip() or "null"


def is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def asked_columns(asked: str, titles: Iterable[str]) -> list[str]:
    """Splits the value of --label-column at its commas, unless all of it is one of the `titles`."""
    if asked.strip().casefold() in map(str.casefold, titles):
        return [asked.strip()]
    return [name.strip() for name in asked.split(",") if name.strip()] or [asked]


def numbered_names(count: int, stem: str = "value") -> list[str]:
    """Names targets that have no titles of their own: `value`, or `value_1`, `value_2` and so on."""
    return [stem] if count == 1 else [f"{stem}_{number}" for number in range(1, count + 1)]


def are_unnamed(names: Sequence[str]) -> bool:
    """Returns whether names such as `value` and `label` say nothing about what the targets are."""
    return all(map(_UNNAMED.fullmatch, names))


def places_by_title(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Returns the place among `names` of each wanted one that is there, however it is spaced or capitalised."""

    def plain(name: str) -> str:
        return "".join(filter(str.isalnum, name.lower()))

    places = {plain(name): place for place, name in enumerate(names)} | {name: n for n, name in enumerate(names)}
    return [place for name in wanted if (place := places.get(name, places.get(plain(name)))) is not None]


def unasked_column(titles: Sequence[str], where: str) -> str | None:
    """Returns the column or key that is called `label` or `target`, and refuses several, or a `value` beside it."""
    titled = [name for name in titles if name.strip().lower() in NUMBER_TITLES]
    rivals = [*titled, *(name for name in titles if name.lower() == "value")]
    if titled and len(rivals) > 1:
        raise InputError(
            f"In {where}, {some(rivals)} could each be the target. "
            f"Choose one, as in --label-column {quoted(rivals[-1])}"
        )
    return next(iter(titled), None)


def parse_column(texts: Sequence[str], where: Callable[[int], str], *, is_typed: bool = False) -> list[float]:
    """Returns the numbers in one column, and refuses any text that is no finite number or could be two.

    `where` begins the message about the text at a place. In a column that `is_typed`, as JSON's are, a point is always
    a decimal point.
    """
    plain = [text.replace("\u2212", "-") for text in texts]
    for place, text in enumerate(plain):
        if not (_NUMBER.fullmatch(text) and abs(float(text.replace(",", "."))) <= _LARGEST):
            raise InputError(f"{where(place)} {_fault(text)}")
    if unclear := _unclear_mark(plain, is_typed=is_typed):
        raise InputError(f"{where(plain.index(unclear[0]))} is {unclear[0]!r}, {unclear[1]}")
    return [float(text.replace(",", ".")) for text in plain]


def _fault(text: str) -> str:
    if is_missing(text):
        return f"has no value ({text or 'empty'}). Give it a number, or leave the image out."
    if _NUMBER.fullmatch(text) or text.lower().lstrip("+-") in ("inf", "infinity"):
        return f"is {text!r}, which is infinite or beyond {_LARGEST:g}. Correct it, or leave the image out."
    if _GROUPED.fullmatch(text):
        return f"is {text!r}. Write the numbers without thousands separators, as in 1234.5."
    return (
        f"is {text!r}, which is no number. Write plain numbers without units, or name their column with "
        "--label-column. If the labels are classes, add --no-regression."
    )


def _unclear_mark(texts: Sequence[str], *, is_typed: bool) -> tuple[str, str] | None:
    """Returns a number whose comma or point may separate thousands, with the reason, if the column leaves that open."""
    commas, points = ([text for text in texts if mark in text] for mark in ",.")
    remedy = "Write the numbers with a decimal point and without thousands separators, as in 1234.5."
    if commas and points:
        return commas[0], f"but another is {points[0]!r}. {remedy}"
    if commas and all(map(_MAY_BE_THOUSANDS.fullmatch, commas)):
        return commas[0], f"whose comma may separate decimals or thousands. {remedy}"
    # 950 beside 1.200 and 35.000 is how much of Europe writes thousands.
    if not is_typed and 0 < len(points) < len(texts) and all(map(_MAY_BE_THOUSANDS.fullmatch, points)):
        return points[0], (
            "whose point may separate thousands, since other numbers have none. Remove such separators, or give every "
            "number a decimal point."
        )
    return None
