"""Small helpers for the names of files and classes, and for the messages that list them."""

import os
import unicodedata
from collections.abc import Sequence

_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


def is_visible(name: str) -> bool:
    """Returns False for hidden files, and for the folders that operating systems and tools leave behind."""
    return not name.startswith(".") and name.lower() not in _SYSTEM_FOLDERS


def extension(name: str) -> str:
    """Returns a file's extension in lower case and with its dot, or the words "no extension"."""
    return os.path.splitext(name)[1].lower() or "no extension"


def composed(text: str) -> str:
    """Returns the text in Unicode's composed form. macOS stores "é" as two characters, and other systems as one."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def is_number(text: str) -> bool:
    """Returns whether the text consists of the digits 0 to 9 alone."""
    return text.isascii() and text.isdigit()


def some(names: Sequence[str], most: int = 3) -> str:
    """Lists the first few names for a message, as in "a, b, c and 4 more"."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed
