"""Checks the order of classes that is assumed for weights that name none, since a wrong one spoils the score."""

import math
import re
from collections.abc import Sequence

from hvdtrain.data.classes import order
from hvdtrain.errors import InputError
from hvdtrain.reporting.classes import Confusion
from hvdtrain.system.notices import Notices
from hvdtrain.system.text import is_number

_REMEDY = "list the classes in the order in which the model was trained, with --classes FILE."


def assumption(classes: Sequence[str], file: str | None) -> str:
    """Tells the user which order of classes is assumed for weights that name none. `file` is --classes, if given."""
    source = file or ("the numbers" if all(map(is_number, classes)) else "the data's names")
    sentence = f"The weights name no classes, so the order of {source} is assumed: {order(classes)}."
    return sentence if file else f"{sentence} If theirs differs, {_REMEDY}"


def _correct(confusion: Confusion, classes: Sequence[str], outputs: Sequence[str]) -> int:
    """Counts how many answers would be right if the model's outputs stood for the class names in `outputs`."""
    pairs = confusion.items()
    return sum(count for (truth, answer), count in pairs if outputs[answer : answer + 1] == [classes[truth]])


def _noise(confusion: Confusion, choices: int) -> float:
    """Returns the standard deviation of the number of right answers that random guessing would get."""
    chance = 1 / choices
    return math.sqrt(sum(confusion.values()) * chance * (1 - chance))


def _as_timm_sorts(name: str) -> list[str | int]:
    """timm ignores letter case, and compares each run of digits as a number."""
    pieces = re.split(r"(\d+)", name.lower())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def require_plausible(confusion: Confusion, classes: Sequence[str]) -> None:
    """Refuses to give a score if it would be clearly better with the classes sorted as another trainer sorts them."""
    orders = {"as text, as ImageFolder does": sorted(classes), "as timm does": sorted(classes, key=_as_timm_sorts)}
    right = {how: _correct(confusion, classes, outputs) for how, outputs in orders.items()}
    ours, best = _correct(confusion, classes, list(classes)), max(right, key=right.__getitem__)
    if right[best] > ours + 4 * _noise(confusion, len(classes)):
        raise InputError(
            f"The class order looks wrong: sorted {best}, {right[best]:,} answers would "
            f"be right in place of {ours:,}. So no score is given; {_REMEDY}"
        )


def note_if_near_chance(
    confusion: Confusion, classes: Sequence[str], notices: Notices, *, among: int | None = None
) -> None:
    """Warns of a score that guessing would get. `among` counts the model's choices, if it did not have all classes."""
    choices = among or len(classes)
    ours, total = _correct(confusion, classes, list(classes)), sum(confusion.values())
    chance, noise = 1 / choices, _noise(confusion, choices)
    if total and ours <= total * (chance + min(chance, 0.1)) + noise:
        notices.add(
            f"{ours:,} of {total:,} is near chance for {choices:,} classes. Unless the model is untrained, the "
            f"class order or the preprocessing is wrong. To set the order, {_REMEDY}"
        )
