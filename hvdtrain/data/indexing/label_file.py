"""Label files as people save them: CSV, TSV or `name label` text, with or without a header or a title.

Nothing is guessed from how a line looks. The images' real names decide the separator and the column.
"""

import csv
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

from hvdtrain.data.indexing.listing import SYNSET, composed, is_image
from hvdtrain.errors import InputError
from hvdtrain.system.files import read_text

Row = tuple[int, list[str]]  # a line's number, and its cells

_LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "synset", "wnid", "classid", "labelid")
_SAMPLE_LINES = 200
_MOST_LINES_ABOVE = 10


class _Names:
    """Finds an image from its path, a longer path, its bare name, or that name without its extension."""

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {composed(name): row for row, name in enumerate(names)}
        self._loose: dict[str, int] = {}  # -1 where several images answer to a name
        for name, row in self._exact.items():
            path = name.lower()
            base = posixpath.basename(path)
            for key in {path, base, path.rpartition(".")[0], base.rpartition(".")[0]}:
                self._loose[key] = -1 if key in self._loose else row

    def find(self, cell: str) -> int | None:
        path = cell.replace("\\", "/")
        row = self._exact.get(path, self._loose.get(path.lower()))
        # Only whole paths end a longer one: cat/1.jpg is not dog/1.jpg.
        while row is None and "/" in path:
            path = path.partition("/")[2]
            row = self._exact.get(path)
        return row


def _delimited(delimiter: str) -> Callable[[list[str]], Iterator[list[str]]]:
    # Line by line, so that a stray quote cannot swallow the rows after it.
    return lambda lines: (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines)


_SPLITTERS: list[Callable[[list[str]], Iterator[list[str]]]] = [
    *map(_delimited, "\t,;|"),
    lambda lines: (line.split(None, 1) for line in lines),
    lambda lines: (line.rsplit(None, 1) for line in lines),
]


def _rows(lines: list[str], split: Callable[[list[str]], Iterator[list[str]]]) -> list[Row]:
    rows = ((number, [cell.strip() for cell in cells]) for number, cells in enumerate(split(lines), 1))
    return [(number, cells) for number, cells in rows if any(cells)]


def _title(cell: str) -> str:
    return re.sub(r"[^a-z]", "", cell.lower())


def _name_columns(lines: list[str], names: _Names) -> tuple[int, list[int]]:
    """The separator under which most lines name an image, and the columns that do so equally well."""
    scores = {}
    for choice, split in enumerate(_SPLITTERS):
        rows = [cells for _, cells in _rows(lines, split) if len(cells) > 1]
        for column in range(max(map(len, rows), default=0)):
            cells = [row[column] for row in rows if len(row) > column]
            found = {names.find(cell) for cell in cells} - {None}
            # Numbers can be names, labels, or pandas's row numbers under an empty title.
            is_other = (column == 0 and not cells[0] and len(rows[0]) > 2) or any(
                _title(cell) in _LABEL_HEADERS and names.find(cell) is None for cell in cells[:_MOST_LINES_ABOVE]
            )
            if found and not is_other:
                scores[choice, column] = len(found) + sum(map(is_image, cells))
    best = [key for key, score in scores.items() if score == max(scores.values())]
    return (best[0][0], [column for choice, column in best if choice == best[0][0]]) if best else (0, [])


def _label_column(path: str, header: list[str], rows: list[Row], name_column: int) -> int:
    width = max(len(cells) for _, cells in rows)
    filled = [c for c in range(width) if c != name_column and any(c < len(cells) and cells[c] for _, cells in rows)]
    if not filled:
        raise InputError(f"{path} names images, but has no labels. Put each one's label beside its name.")
    titles = {_title(title): column for column, title in enumerate(header) if column in filled}
    if named := [titles[title] for title in _LABEL_HEADERS if title in titles]:
        return named[0]
    if len(filled) > 1 and len(header) == width and not header[0]:
        filled = [column for column in filled if column]
    synsets = [c for c in filled if c < len(rows[0][1]) and SYNSET.match(rows[0][1][c])]
    if len(filled) == 1 or len(synsets) == 1:
        return (synsets or filled)[0]
    raise InputError(
        f"{path} has {len(filled)} columns that could be the label. "
        "Give it a header line in which the right one is called `label`."
    )


def _plain(label: str) -> str:
    if synset := SYNSET.match(label):  # Kaggle's solution files follow it with boxes
        return synset[0]
    return whole[1] if (whole := re.fullmatch(r"(\d+)[.,]0+", label)) else " ".join(label.split())


def _whatever_the_spelling(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().lstrip("0").rstrip(".")


def read(path: str, flag: str, images: Sequence[str], where: str) -> dict[int, str]:
    """The label of each image that the file lists, by the image's place in `images`."""
    lines = ["" if line.lstrip().startswith("#") else line for line in composed(read_text(path, flag)).split("\n")]
    names = _Names(images)
    try:
        choice, name_columns = _name_columns([line for line in lines if line.strip()][:_SAMPLE_LINES], names)
        rows = _rows(lines, _SPLITTERS[choice])
    except csv.Error as error:
        raise InputError(f"{flag} {path} is not a table ({error}). It needs a name and a label on each line.") from None
    if not name_columns:
        raise InputError(
            f"{flag} {path} names none of the images in {where}, such as {images[0]}. "
            "It needs an image's name and its label on each line."
        )

    name_column = name_columns[0]

    def cell(row: Row, column: int) -> str:
        return row[1][column] if column < len(row[1]) else ""

    first = next(place for place, row in enumerate(rows) if names.find(cell(row, name_column)) is not None)
    above, header = rows[:first], rows[first - 1][1] if first else []
    rows = [row for row in rows[first:] if row[1] != header]  # files that were joined repeat their header
    label_column = _label_column(path, header, rows, name_column)
    if label_column in name_columns:
        raise InputError(f"In {path}, two columns could be the images' names. Add a header that calls one `label`.")
    seen = {cell(row, label_column) for row in rows}
    # A line above the first known image is a title or a header, unless it looks like the others.
    rows[:0] = [
        row
        for row in above
        if len(above) > _MOST_LINES_ABOVE or is_image(cell(row, name_column)) or cell(row, label_column) in seen - {""}
    ]

    labels: dict[int, str] = {}
    spellings: dict[str, str] = {}
    for row in rows:
        name, label, line = cell(row, name_column), _plain(cell(row, label_column)), f"{path}, line {row[0]}"
        image = names.find(name)
        if image is None:
            raise InputError(f"{line}: there is no image {name!r} in {where}. Correct or remove the line.")
        if len(header) > label_column and any(row[1][len(header) :]) and not SYNSET.match(label):
            raise InputError(
                f"{line} has more cells than the header. Put quotes around a label with a separator in it."
            )
        if image < 0:
            raise InputError(f"{line}: several images in {where} are called {name!r}. Give its path from there.")
        if label.lower() in ("", "nan", "n/a", "#n/a", "null"):
            raise InputError(f"{line}: {name} has no label. Give it one, or remove the line.")
        if labels.setdefault(image, label) != label:
            raise InputError(f"{line}: {name} is labelled {label!r}, but earlier {labels[image]!r}. Keep one label.")
        if (other := spellings.setdefault(_whatever_the_spelling(label), label)) != label:
            raise InputError(f"{line}: the label {label!r} was spelt {other!r} before. Use one spelling.")
        labels[image] = other
    return labels
