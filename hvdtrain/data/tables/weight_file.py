"""A file of class weights: a class and a number on each line, or JSON."""

import json
import math
import re
from collections.abc import Container, Iterator, Sequence

from hvdtrain.data.formats.listing import composed
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.storage import remote_tree
from hvdtrain.system import files, limits

_FLAG = "--class-weights"
_NUMBER = r"[-+]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_GAP = " \t,;:=|\"'"
_LONGEST_LINE = 1000


def _readings(line: str) -> Iterator[tuple[str, float]]:
    """Each name and number that it could be. In `a,1,5` the comma may be a decimal one."""
    line = line.strip(_GAP)
    for place in range(1, len(line)):
        if line[place - 1] in _GAP and re.fullmatch(_NUMBER, line[place:]):
            yield line[:place].strip(_GAP), float(line[place:].replace(",", "."))


def _lines(text: str, path: str) -> list[str]:
    if not text.lstrip().startswith(("{", "[")):
        return text.split("\n")
    try:
        found = json.loads(text, object_pairs_hook=lambda pairs: [f"{name}\t{value}" for name, value in pairs])
    except (ValueError, RecursionError) as error:
        raise InputError(f'{_FLAG} {path} is not valid JSON ({error}). Write it as {{"cat": 1, "dog": 2.5}}.') from None
    return list(map(str, found))


def _begins_with(line: str, names: Container[str]) -> bool:
    line = line.strip(_GAP).casefold() + " "
    return any(line[:place] in names for place, letter in enumerate(line) if letter in _GAP) and "weight" not in line


def read(path: str, classes: Sequence[str]) -> dict[int, float]:
    """By the class's index. Numbers alone are the classes' in their order."""
    text = composed(
        files.read_text(remote_tree.local(remote_tree.file_for(path, _FLAG)), _FLAG, limits.CLASS_FILE_BYTES)
    )
    lines = {n: x for n, x in enumerate(_lines(text, path), 1) if x.strip(_GAP) and not x.lstrip().startswith("#")}
    if any(len(line) > _LONGEST_LINE for line in lines.values()):
        raise InputError(
            f"{_FLAG} {path} has a line of over {_LONGEST_LINE:,} characters. Check that it is the right file."
        )
    folded = {name.casefold(): index for index, name in enumerate(classes)}
    known = (folded if len(folded) == len(classes) else {}) | {name: index for index, name in enumerate(classes)}
    if len(lines) == len(classes) and all(
        re.fullmatch(r"\d+(\.\d*)?([eE][-+]?\d+)?", x.strip()) for x in lines.values()
    ):
        lines = {n: f"{name}\t{x}" for name, (n, x) in zip(classes, lines.items(), strict=True)}
    readings = {number: list(_readings(line)) for number, line in lines.items()}
    of_classes = {
        number: [
            (known.get(name, known.get(name.casefold())), weight)
            for name, weight in pairs
            if name in known or name.casefold() in known
        ]
        for number, pairs in readings.items()
    }
    first = next((number for number, pairs in of_classes.items() if pairs), math.inf)
    titles = (n for n, pairs in readings.items() if not pairs and not _begins_with(lines[n], folded))
    header = max((number for number in titles if number < first), default=0)
    weights: dict[int, float] = {}
    for number in (number for number in lines if number > header):
        where = f"{_FLAG} {path}, line {number}"
        if not readings[number]:
            raise InputError(f"{where}: {lines[number].strip()!r} is not a class and a number. Correct it.")
        if not of_classes[number]:
            name = readings[number][0][0]
            hint = did_you_mean(name, classes) or f" The classes begin with {', '.join(classes[:3])}."
            raise InputError(f"{where}: there is no class {name!r}.{hint}")
        index, weight = of_classes[number][-1]
        assert index is not None
        if index in weights or not 0 <= weight < 1e30:
            problem = "has a second weight" if index in weights else f"has the weight {weight:g}"
            raise InputError(f"{where}: {classes[index]} {problem}. Give it one, of 0 or more.")
        weights[index] = weight
    if not weights:
        raise InputError(f"{_FLAG} {path} has no weights. Write a class and its weight on each line, as in `cat 2.5`.")
    return weights
