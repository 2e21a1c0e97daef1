"""Breaks a line of output to a screen's width, between words, and never inside what a user may want to paste."""

import re

from rich.cells import cell_len

# A word of a command line may have quoted parts. It leaves out the punctuation of the sentence around it.
_END = r"(?=[.,;:)]*(?: |$))"
_WORD = rf"""(?:\$'(?:[^'\\]|\\.)*'|'[^']*'|"[^"]*"|[^ ])+?{_END}"""
_PROGRAMS = r"pip install|python3? -m|sudo|apt-get|dnf|conda install|horovodrun -np"
_OUR_COMMANDS = r"hvdtrain(?= \S+ [-A-Z]| install-horovod| check-data| doctor)"
_KEPT_WHOLE = (
    r"`[^`]*`",
    rf"(?:{_PROGRAMS}|{_OUR_COMMANDS})(?: {_WORD})+",
    # A flag keeps its value, and all that follows up to the next ordinary word.
    rf"--\w[\w-]* {_WORD}(?: (?![a-z]+{_END}|\(){_WORD})*",
    r"""\$'(?:[^'\\]|\\.)*'|(?:'[^']*'|"[^"]*")+(?!\w)""",
    # A path goes on after a space if the next word looks like the rest of one, as in "/my photos/cat 1.jpg".
    r"[^ ]*/(?:[^ ]*[^ .,;:] (?=[^ /(-][^ ]*(?:/|\.[A-Za-z]\w{1,3}\b)))+",
)
_UNIT = re.compile(rf"( *)(\(?(?:{'|'.join(_KEPT_WHOLE)})[^ ]*|[^ ]+)")
_AFTER_LABEL = re.compile(r" +|.*?  +")
_USUAL_INDENT = 2


def wrapped(line: str, width: int, indent: int | None = None) -> list[str]:
    """Returns the line in pieces of at most `width` columns. A command or a path that is longer gets its own piece.

    Two spaces set off a field, such as "top-1 90.00% (9 of 10)", which is broken only if it fits on no line. The later
    pieces are indented by `indent`, or else so that they begin under the text that follows the line's label.
    """
    if cell_len(line) <= width:
        return [line]
    margin = " " * (_indent_of(line, width) if indent is None else indent)
    pieces = [""]
    for spaces, unit in _units(line, width - len(margin)):
        has_only_its_label = cell_len(pieces[-1] + spaces) <= len(margin) or not pieces[-1]
        if has_only_its_label or cell_len(pieces[-1] + spaces + unit) <= width:
            pieces[-1] += spaces + unit
        elif cell_len(margin + unit) > width:
            pieces.append(unit)
        else:
            pieces.append(margin + unit)
    return pieces


def _indent_of(line: str, width: int) -> int:
    label = _AFTER_LABEL.match(line)
    return label.end() if label and label.end() <= width // 3 else _USUAL_INDENT


def _units(line: str, room: int) -> list[tuple[str, str]]:
    """Cuts a line into the parts that stay together, each with the spaces before it."""
    fields: list[list[tuple[str, str]]] = []
    for spaces, unit in _UNIT.findall(line):
        if len(spaces) != 1 or not fields:
            fields.append([])
        fields[-1].append((spaces, unit))
    units = []
    for field in fields:
        whole = " ".join(unit for _, unit in field)
        units += [(field[0][0], whole)] if cell_len(whole) <= room else field
    return units
