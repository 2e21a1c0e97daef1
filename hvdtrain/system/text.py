"""Small helpers for the names of files and classes, and for the messages that list them."""

import os
import re
import shlex
import unicodedata
from collections.abc import Sequence

from hvdtrain.redaction.text import redacted

_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
# Control characters, Unicode's line breaks, the marks that reverse the direction of text, and bytes that are no text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey or hide, as Python does: a line break becomes `\\n`."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def quoted(value: object) -> str:
    """Returns a path or another value as one word of a shell command. Most values need no quotes, and get none."""
    text = redacted(str(value))
    if not _UNPRINTABLE.search(text):
        return shlex.quote(text)

    def as_bytes(found: re.Match[str]) -> str:
        is_raw_byte = "\udc80" <= found[0] <= "\udcff"
        content = found[0].encode(errors="surrogateescape" if is_raw_byte else "surrogatepass")
        return "".join(f"\\x{byte:02x}" for byte in content)

    # Within $'...', bash and zsh turn escapes back into the characters.
    escaped = text.replace("\\", "\\\\").replace("'", "\\'")
    return f"$'{_UNPRINTABLE.sub(as_bytes, escaped)}'"


def some(names: Sequence[str], most: int = 3) -> str:
    """Lists the first few names for a message, as in "a, b, c and 4 more"."""
    listed = printable(", ".join(names[:most]))
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed
