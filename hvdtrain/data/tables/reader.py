"""Label files as people save them, as rows of cells: CSV, TSV, text or JSON, with or without a header or a title.

Nothing is guessed from how a line looks. The images' real names decide the separator and the column.
"""

import csv
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hvdtrain.data.formats.listing import composed, is_image
from hvdtrain.data.tables import documents
from hvdtrain.data.tables.image_names import Names
from hvdtrain.data.tables.vocabulary import split_named, title
from hvdtrain.errors import InputError
from hvdtrain.storage import remote_tree
from hvdtrain.system import limits
from hvdtrain.system.files import read_text

LABEL_TITLES = (
    *("label", "labels", "class", "classname", "category", "target", "synset", "wnid", "classid", "labelid"),
    *("labelname", "categoryname", "categoryid", "classindex", "classlabel"),
)
_BROKEN_ROW = re.compile(
    r'(?m)^(?:[^"\n]++|"[^"\n]*+")*+(?<=[,;\t])"(?:(?:[^"\n]|"")*+\n){1,20}(?:[^"\n]|"")*+"(?:[,;\t].*)?$'
)
_LABEL_CELL = re.compile(rf"(?i)[,;\t] *({'|'.join(LABEL_TITLES)}) *([,;\t]|$)")
_SAMPLED_LINES = 200
_MOST_LINES_ABOVE = 10

Splitter = Callable[[list[str]], Iterator[list[str]]]


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table(NamedTuple):
    path: str
    header: list[str]  # or none
    rows: list[Row]
    name_columns: list[int]  # that name the images equally well


def _delimited(delimiter: str) -> Splitter:
    # Line by line, so that a stray quote cannot swallow the rows after it.
    return lambda lines: (
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if '"' in line else line.split(delimiter)
        for line in lines
    )


def _name_first(lines: list[str]) -> Iterator[list[str]]:
    return _more_columns([line.split(None, 1) for line in lines], rest=1)


def _name_with_spaces(lines: list[str]) -> Iterator[list[str]]:
    return (line.rsplit(None, 1) for line in lines)


def _name_last(lines: list[str]) -> Iterator[list[str]]:
    return _more_columns([line.rsplit(None, 1) for line in lines], rest=0)


def _more_columns(rows: list[list[str]], rest: int) -> Iterator[list[str]]:
    """What stands beside the name is one label, such as `great dane`, unless it holds a split or several numbers."""
    parts = [cells[rest].split() if len(cells) == 2 else [] for cells in rows]
    body = list(filter(None, parts))
    body = body[min(_MOST_LINES_ABOVE, len(body) // 3) :]  # below any title and header
    if min(map(len, body), default=0) < 2:
        return iter(rows)
    if len(set(map(len, body))) == 1 and all(sum(map(_is_numeric, words)) >= 2 for words in body):
        cut = parts
    elif _are_splits({words[-1] for words in body}):
        cut = [[" ".join(words[:-1]), *words[-1:]] for words in parts]
    elif _are_splits({words[0] for words in body}):
        cut = [[*words[:1], " ".join(words[1:])] for words in parts]
    else:
        return iter(rows)
    return (
        [*cells[:rest], *new, *cells[rest + 1 :]] if any(new) else cells for cells, new in zip(rows, cut, strict=True)
    )


def _is_numeric(word: str) -> bool:
    return word.lstrip("-").replace(".", "", 1).isdecimal()


def _are_splits(values: set[str]) -> bool:
    return len(values) > 1 and all(map(split_named, values))


_SPLITTERS: list[Splitter] = [*map(_delimited, "\t,;|"), _name_first, _name_last, _name_with_spaces]


def _whole(lines: list[str]) -> Iterator[list[str]]:
    return ([line.strip(' \t,;"')] for line in lines)


def _rows(lines: list[str], split: Splitter) -> list[Row]:
    rows = (Row(number, [cell.strip() for cell in cells]) for number, cells in enumerate(split(lines), 1))
    return [row for row in rows if any(row.cells)]


def _sample(rows: list) -> list:
    """The top, and some of the rest: a file for all splits may begin with another's images."""
    return rows[:_SAMPLED_LINES] + rows[_SAMPLED_LINES :: 1 + len(rows) // _SAMPLED_LINES]


def _name_columns(rows: list[Row], names: Names) -> tuple[int, list[int]]:
    """How well the best columns name the images, and those columns."""
    scores = {}
    for column in range(max((len(row.cells) for row in rows), default=0)):
        cells = [row.cells[column] for row in rows if len(row.cells) > column]
        found = {names.find(cell) for cell in cells} - {None}
        # Numbers can be names, labels, or pandas's row numbers under an empty title.
        is_other = (column == 0 and not cells[0] and len(rows[0].cells) > 2) or any(
            title(cell) in LABEL_TITLES and names.find(cell) is None for cell in cells[:_MOST_LINES_ABOVE]
        )
        if found and not is_other:
            scores[column] = len(found) + sum(map(is_image, cells))
    best = max(scores.values(), default=0)
    return best, [column for column, score in scores.items() if score == best]


def _rejoined(text: str) -> str:
    """A quoted cell may run over a few lines. Empty ones follow its row, so that later rows keep their numbers."""

    def as_one_line(row: re.Match[str]) -> str:
        return row[0].replace("\n", " ") + "\n" * row[0].count("\n")

    return _BROKEN_ROW.sub(as_one_line, text) if '"' in text else text


def _split_text(text: str, names: Names) -> tuple[list[Row], list[int]]:
    """By the separator under which most lines name an image."""
    lines = ["" if line.lstrip().startswith("#") else line for line in _rejoined(text).split("\n")]
    if text.startswith("#") and _LABEL_CELL.search(top := text.partition("\n")[0]):
        lines[0] = top.lstrip("# ")  # a header, as NumPy writes it
    if max(map(len, lines)) > limits.LINE_CHARACTERS:
        raise csv.Error(f"a line is longer than the limit of {limits.LINE_CHARACTERS:,} characters")
    sample = _sample([line for line in lines if line.strip()])
    trials = {split: [row for row in _rows(sample, split) if len(row.cells) > 1] for split in _SPLITTERS}
    scores = {split: _name_columns(rows, names) for split, rows in trials.items()}
    split = max(scores, key=lambda split: scores[split][0])
    # A list of names alone. Any line that ends in a name would pass for one, so that alone is no reason.
    alone = _name_columns([row for row in _rows(sample, _whole) if names.find(row.cells[0]) is not None], names)
    if alone[0] > scores[split][0]:
        return _rows(lines, _whole), alone[1]
    return (_rows(lines, split) if scores[split][0] else []), scores[split][1]


def read(path: str, flag: str, names: Names) -> Table | None:
    """None if it names none of the images."""
    text = composed(read_text(remote_tree.local(path, limits.LABEL_FILE_BYTES), flag, limits.LABEL_FILE_BYTES))
    if documents.is_json(path):
        for header, records in documents.readings(path, text):
            rows = [Row(line, [composed(cell).strip() for cell in cells]) for line, cells in records]
            if columns := _name_columns([Row(0, header), *_sample(rows)], names)[1]:
                return Table(path, header, rows, columns)
        return None
    try:
        rows, columns = _split_text(text, names)
    except csv.Error as error:
        raise InputError(f"{flag} {path} is not a table ({error}). It needs a name and a label on each line.") from None
    known = (place for place, row in enumerate(rows) if names.find(row.cell(columns[0])) is not None)
    if (first := next(known, None)) is None:
        return None
    start = _start(rows, first, columns[0])
    header = rows[start - 1].cells if start else []
    # Files that were joined repeat their header.
    return Table(path, header, [row for row in rows[start:] if row.cells != header], columns)


def has_header(path: str, header: list[str]) -> bool:
    """Whether a text file has a line of just those titles near its top. JSON's keys are taken on trust."""
    text = read_text(remote_tree.local(path, limits.LABEL_FILE_BYTES), "The label file", limits.LABEL_FILE_BYTES)
    wanted = title("".join(header))
    return documents.is_json(path) or any(title(line) == wanted for line in text.split("\n", _MOST_LINES_ABOVE)[:-1])


def _start(rows: list[Row], first: int, name_column: int) -> int:
    """Above the first known image stand a title and a header, and perhaps rows of images that are not here."""
    below = rows[first : first + _SAMPLED_LINES]
    values = {
        (column, cell) for row in below for column, cell in enumerate(row.cells) if cell and column != name_column
    }
    for place, row in enumerate(rows[:first]):
        is_titled = title(row.cell(name_column)).endswith(("name", "file", "path", "id", "image"))
        is_header = (is_titled and len(row.cells) > 2) or any(title(cell) in LABEL_TITLES for cell in row.cells)
        if is_image(row.cell(name_column)) or (values.intersection(enumerate(row.cells)) and not is_header):
            return place
    return first if first <= _MOST_LINES_ABOVE else 1
