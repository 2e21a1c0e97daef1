"""Labels that are lists of tags. An index keeps each list as one label, and they are split when all are known."""

import re
import unicodedata
from collections.abc import Collection, Mapping

from hvdtrain.data.formats.label_lists import is_list, parts
from hvdtrain.errors import InputError
from hvdtrain.system.keywords import literal

_SEPARATORS = "|;,"  # in the order in which they are preferred
_WHOLE = "\0"  # a separator that no cell holds
_MARKS = {"0": False, "-1": False, "false": False, "1": True, "true": True}
_AMOUNT = re.compile(r"\d+(,\d{3})*")
_WORDS = re.compile(r"[^\s,;|+\[\]'\"]+")


def _look_like_lists(labels: Collection[str]) -> str | None:
    """Returns an example if the labels look like lists of tags, whose words recombine or also stand alone.

    The words of `golden retriever` do neither.
    """
    tags = {label: _WORDS.findall(label) for label in labels}
    combined = sorted(label for label, words in tags.items() if len(words) > 1)
    distinct = {tag for words in tags.values() for tag in words}
    alone = {words[0] for words in tags.values() if len(words) == 1}
    plain = [label for label in combined if alone.issuperset(tags[label]) or re.search(r"[;|]|^\[.*\]$", label)]
    if not combined or (len(distinct) >= len(labels) and 3 * len(plain) < len(combined)):
        return None
    return (plain or combined)[0]


def doubt(labels: Collection[str], where: str) -> str | None:
    """Returns a notice if a run that is not multi-label may be making a class of each combination of tags."""
    if all(map(_AMOUNT.fullmatch, labels)) and any(",0" in label for label in labels):
        return None  # no tag is written as 000
    if not (example := _look_like_lists(labels)):
        return None
    distinct = {tag for label in labels for tag in _WORDS.findall(label)}
    return (
        f"The labels in {where} look like several tags each, such as {example!r}. Add --multi-label to make each "
        f"of the {len(distinct):,} tags a class, or --no-multi-label for a class of each of the {len(labels):,} "
        "combinations."
    )


def are_plainly_lists(labels: Collection[str]) -> bool:
    """Tells lists of tags from names whose words merely recombine, such as `very mild` and `ace of spades`."""
    lengths = {len(_WORDS.findall(label)) for label in labels}
    return {1, 2, 3} <= lengths or any(re.search(r"[;|,]|^\[.*\]$", label) for label in labels)


def _bracketed(label: str) -> list[str] | None:
    """Returns the items of a cell such as `['a', 'b']`, in which pandas has written a list or an array."""
    if not re.fullmatch(r"\[.*\]|\(.*\)|\{.*\}", label):
        return None
    if isinstance(value := literal(re.sub(r"(?<=['\"]) (?=['\"])", ",", label)), list | tuple | set):
        return list(map(str, value))
    return label[1:-1].split("," if "," in label else None)


def _are_words_tags(cells: Collection[str]) -> bool:
    """Returns whether spaces separate tags in these cells, and not the words of a name such as `golden retriever`."""
    words = {word for cell in cells if " " in cell for word in cell.split()}
    return bool(words.intersection(cells) or all(map(str.isdecimal, words)) or _look_like_lists(cells))


def _plain(tag: str) -> str:
    return whole[1] if (whole := re.fullmatch(r"(\d+)\.0*", tag.strip())) else " ".join(tag.split())


def _separator(cells: Collection[str], classes: set[str], *, has_lists: bool) -> str | None:
    """Returns the separator that gives known classes, or else the first of | ; and , that occurs. None means spaces."""
    for mark in (_WHOLE, *_SEPARATORS, None):
        if all(classes.issuperset(filter(None, map(_plain, cell.split(mark)))) for cell in cells):
            return mark
    occurring = (mark for mark in _SEPARATORS[: 2 if has_lists else 3] if any(mark in cell for cell in cells))
    return next(occurring, None) or (_WHOLE if has_lists or not _are_words_tags(cells) else None)


def split(labels: Collection[str], where: str, classes: Collection[str]) -> dict[str, list[str]]:
    """Returns each label's tags. One separator holds for all. `classes` are the class names, if those are known."""
    found = {label: parts(label) if is_list(label) else _bracketed(label) for label in labels}
    cells = [label for label, tags in found.items() if tags is None]
    separator = _separator(cells, set(classes), has_lists=any(tags and len(tags) > 1 for tags in found.values()))
    found |= {cell: cell.split(separator) for cell in cells}
    tags = {label: [tag for piece in pieces or () if (tag := _plain(piece))] for label, pieces in found.items()}
    if _are_marks(tags.values(), where):
        return {label: [str(at) for at, mark in enumerate(own) if _MARKS[mark.lower()]] for label, own in tags.items()}
    _require_one_spelling(tags, where)
    return {label: list(dict.fromkeys(own)) for label, own in tags.items()}


def _are_marks(lists: Collection[list[str]], where: str) -> bool:
    """Returns whether the lists hold a 0 or 1 for each class. As tags, those would be two classes in every image."""
    others = {mark for marks in lists for mark in marks if mark.lower() not in _MARKS}
    if others and all(re.fullmatch(r"0\.\d+|[\d.]+e-\d+", mark) for mark in others):
        raise InputError(f"In {where}, the labels hold fractions, such as {min(others)}. Round them to 0 or 1.")
    if others or all(len(set(marks)) == len(marks) for marks in lists):
        return False
    if len(lengths := {len(marks) for marks in lists if marks}) > 1:
        raise InputError(
            f"In {where}, some labels have {min(lengths)} marks and others {max(lengths)}. "
            "Give each image a 0 or a 1 for every class."
        )
    return True


def _require_one_spelling(tags: Mapping[str, list[str]], where: str) -> None:
    distinct, spellings = sorted({tag for own in tags.values() for tag in own}), dict[str, str]()
    for tag in distinct:
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", tag).casefold().lstrip("0"), tag)) != tag:
            raise InputError(f"In {where}, the label {tag!r} is also spelt {other!r}. Use one spelling.")
    known = set(distinct)
    for tag in distinct:
        are_known = [piece in known for piece in re.split(rf"\s*[{_SEPARATORS}]\s*", tag)]
        is_a_list = all(are_known) if "," in tag else any(are_known)  # a name may well hold a comma
        if len(are_known) > 1 and is_a_list:
            raise InputError(f"In {where}, {tag!r} separates its labels otherwise than the rest. Use one separator.")
