"""What the names of shards say: which split each one belongs to, and whether any are missing."""

import os
import re
from collections.abc import Iterator, Sequence

from hvdtrain.data.formats import counted_shards
from hvdtrain.data.formats.listing import SplitName
from hvdtrain.storage.tree import Tree
from hvdtrain.system.text import quoted, some

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval"),
    "test": ("test", "testing"),
}
_ONE_OF_SEVERAL = re.compile(r"(?P<split>.*?)(-\d+)*?-(?P<number>\d+)-of-(?P<count>\d+)(?P<rest>.*)")
_NUMBERED = re.compile(r"(?P<before>(.*\D)?)(?P<number>\d{1,6})(?P<after>(\.[A-Za-z]\w*)*)")
_HASH = re.compile(r"\b(?=[a-f]*\d)[0-9a-f]{6,}\b")
_MOST_MISSING = 100_000


def of_split(names: Sequence[str], split: SplitName) -> list[str]:
    """Returns the shards whose names mention a split. Beside `train`, `train_noisy` is a split of its own."""
    for word in _SPLIT_WORDS[split]:
        words = {name: _words(name) for name in names}
        mentioning = {name: own for name, own in words.items() if word in own}
        if mentioning:
            shared = frozenset.intersection(*mentioning.values())
            return [name for name, own in mentioning.items() if own == shared] or list(mentioning)
    return []


def _words(name: str) -> frozenset[str]:
    numbered = _ONE_OF_SEVERAL.fullmatch(name)
    return frozenset(re.findall("[a-z]+", _HASH.sub("", (numbered["split"] if numbered else name).lower())))


def unexplained(folder: Tree, names: Sequence[str], flag: str) -> list[str]:
    """Returns a refusal if shards are missing among these, or if they belong to several of the hub's splits."""
    if folder.is_selection:
        return []
    splits = sorted({match["split"] for match in map(_ONE_OF_SEVERAL.fullmatch, names) if match})
    if len(splits) > 1:
        pattern = quoted(f"{folder}/{splits[0]}-*")
        return [
            f"{folder} holds the splits {some(splits, 8)}, which would be pooled. Name one as a pattern, as in "
            f"{flag} {pattern}"
        ]
    return gaps(folder, names, flag)


def gaps(folder: Tree, names: Sequence[str], flag: str) -> list[str]:
    """Returns a refusal if the numbers in these names, or a file that lists them, show missing or doubled ones."""
    if copies := _copies(names):
        return [
            f"{folder} has {copies[0]} beside {copies[1]}, so it may hold the same images twice. Delete the files that "
            f"are out of date, or leave them out, as with --exclude {quoted(copies[0])}"
        ]
    missing = sorted({*_missing_of_count(names), *_missing_between(names), *_missing_of_listed(folder, names)})
    missing = [name for name in missing if not folder.excludes(name)]
    if not missing:
        return []
    remedy = f"--exclude {' '.join(map(quoted, missing))}"
    if len(missing) > 5:
        series = re.split(r"\d", names[0])[0]
        remedy = f"{flag} {quoted(f'{folder}/{series}*')}"
    return [
        f"{folder} lacks {some(missing)}, as after a download that broke off. Fetch what is missing, or go on "
        f"without it: {remedy}"
    ]


def _copies(names: Sequence[str]) -> tuple[str, str] | None:
    """Returns two names of one shard, as after a second download, or two shards that belong to different counts."""
    present, first_of_split, by_number = set(names), dict[str, re.Match[str]](), dict[str, str]()
    for name in names:
        original = re.sub(r"( ?\(\d+\)|[ _-]+[Cc]opy)(?=\.\w+$)", "", name)
        if original != name and original in present:
            return name, original
        if match := _ONE_OF_SEVERAL.fullmatch(name):
            first = first_of_split.setdefault(name[: match.start("number")], match)
            twin = by_number.setdefault(name[: match.end("count")], name)
            if twin != name or first["count"] != match["count"]:
                return name, twin if twin != name else first.string
    return None


def _missing_of_count(names: Sequence[str]) -> Iterator[str]:
    """Names such as train-00001-of-00003 say how many there should be."""
    series: dict[tuple[str, str], list[re.Match[str]]] = {}
    for match in filter(None, map(_ONE_OF_SEVERAL.fullmatch, names)):
        series.setdefault((match.string[: match.start("number")], match["count"]), []).append(match)
    for (before, count), matches in series.items():
        numbers = {int(match["number"]) for match in matches}
        first = 1 if int(count) in numbers else 0
        digits, ending = len(matches[0]["number"]), os.path.splitext(matches[0].string)[1]
        for number in range(first, first + min(int(count), _MOST_MISSING)):
            if number not in numbers:
                yield f"{before}{number:0{digits}}-of-{count}{ending}"


def _missing_between(names: Sequence[str]) -> Iterator[str]:
    """Numbers that are far apart, or all multiples of ten, are ids or offsets, and leave no gaps."""
    series: dict[tuple[str, str], list[str]] = {}
    for match in filter(None, (_NUMBERED.fullmatch(name) for name in names if "-of-" not in name)):
        series.setdefault((match["before"], match["after"]), []).append(match["number"])
    for (before, after), spelt in series.items():
        numbers, digits = set(map(int, spelt)), min(map(len, spelt))
        if max(numbers) - min(numbers) < 10 * len(numbers) and any(number % 10 for number in numbers):
            absent = set(range(min(numbers), max(numbers))) - numbers
            yield from (f"{before}{number:0{digits}}{after}" for number in absent)


def _missing_of_listed(folder: Tree, names: Sequence[str]) -> Iterator[str]:
    """timm's _info.json and OpenCLIP's sizes.json list the shards, so they show missing last ones too."""
    present, series = set(names), set(map(_words, names))
    for file, lengths in counted_shards.stated_lengths(folder):
        prefix = "" if file.parent == folder else f"{folder.name}/"
        listed = (name.removeprefix(prefix) for name in lengths if name.startswith(prefix))
        yield from (name for name in listed if name not in present and _words(name) in series)
