"""An image's several labels, as the one text that an index holds for it."""

from collections.abc import Iterable

_END = "\x1f"  # follows each tag, whatever that holds


def joined(tags: Iterable[str]) -> str:
    return "".join(f"{tag}{_END}" for tag in tags) or _END


def merged(first: str, second: str) -> str:
    return joined(dict.fromkeys([*parts(first), *parts(second)]))


def is_list(label: str) -> bool:
    return label.endswith(_END)


def parts(label: str) -> list[str]:
    return list(filter(None, label.split(_END)))
