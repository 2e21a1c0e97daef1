"""Which names of files count, and how a message lists some."""

_SYSTEM = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM


def some(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
