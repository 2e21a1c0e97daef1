"""Encodes the several labels of an image as the one text that an index holds for it."""

from collections.abc import Iterable

_END = "\x1f"  # follows each label, which may therefore hold any separator that people use


def joined(labels: Iterable[str]) -> str:
    return "".join(f"{label}{_END}" for label in labels) or _END


def merged(first: str, second: str) -> str:
    return joined(dict.fromkeys([*parts(first), *parts(second)]))


def is_list(text: str) -> bool:
    return text.endswith(_END)


def parts(text: str) -> list[str]:
    return list(filter(None, text.split(_END)))
