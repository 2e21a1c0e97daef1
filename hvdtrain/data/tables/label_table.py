"""Reads a label file, and finds in it the column that names the images, the header, and the first row."""

from collections.abc import Sequence
from typing import NamedTuple

from hvdtrain.data.formats.listing import is_image
from hvdtrain.data.formats.vocabulary import LABEL_TITLES, title
from hvdtrain.data.tables import documents, reader
from hvdtrain.data.tables.image_names import ImageNames
from hvdtrain.data.tables.reader import Table
from hvdtrain.storage.tree import Tree
from hvdtrain.system import limits

_SAMPLED_ROWS = 200
_MOST_ROWS_ABOVE = 10  # a title and a header
_NAME_TITLE_ENDINGS = ("name", "file", "path", "id", "image")


class LabelTable(NamedTuple):
    table: Table  # without its title and header rows
    name_columns: list[int]  # usually one; several if they name the images equally well


def read(file: Tree, flag: str, images: ImageNames, titles: Sequence[str] = ()) -> LabelTable | None:
    """Returns None if the file names none of the images. `titles` stand in for a header that the file lacks."""
    text = reader.text_of(file, flag, limits.LABEL_FILE_BYTES)
    parse = documents.label_table if documents.is_json(file) else reader.parse
    table = parse(file, text, images.knows)
    del text
    columns = _name_columns(table, images)
    if not columns:
        return None
    if table.header:
        return LabelTable(table, columns)
    names = table.column(columns[0])
    start = _first_row(table, next(row for row, name in enumerate(names) if images.knows(name)), columns[0])
    above = table.rows[:start]  # a row of units may lie between the header and the first image
    headers = [cells for cells in above if len(cells) > 1 and any(title(cell) in LABEL_TITLES for cell in cells)]
    table = table.below(start, (headers or above or [list(titles)])[-1])
    commented_out = {row for row, cells in enumerate(table.rows) if cells[0].startswith("#")}
    commented_out = {row for row in commented_out if not images.knows(table.column(columns[0])[row])}
    if commented_out:
        table = table.only([row for row in range(len(table.rows)) if row not in commented_out], table.header)
    return LabelTable(table, columns)


def _name_columns(table: Table, images: ImageNames) -> list[int]:
    """Returns the columns that name the most images. A name with its extension counts twice."""
    # The sample has the top and some of the rest, since a file for all splits may begin with another folder's images.
    rows = table.rows
    sample = rows[:_SAMPLED_ROWS] + rows[_SAMPLED_ROWS :: 1 + len(rows) // _SAMPLED_ROWS]
    sample = [table.header, *sample] if table.header else sample
    named = {}
    for column in range(max(map(len, sample), default=0)):
        cells = [row[column] for row in sample if len(row) > column]
        found = set(map(images.find, set(cells))) - {None}
        # Images may be called 1.jpg and 2.jpg, so a column of labels or of row numbers can seem to name them.
        is_row_numbers = column == 0 and not cells[0] and len(sample[0]) > 2  # pandas gives them no title
        is_labels = any(title(cell) in LABEL_TITLES and not images.knows(cell) for cell in cells[:_MOST_ROWS_ABOVE])
        if found and not (is_row_numbers or is_labels):
            named[column] = len(found) + sum(map(is_image, cells))
    return [column for column, count in named.items() if count == max(named.values())]


def _first_row(table: Table, first_known: int, name_column: int) -> int:
    """Returns where the rows begin. Above the first known image may be a title, a header and missing images' rows."""
    below = table.rows[first_known : first_known + _SAMPLED_ROWS]
    values = {(column, cell) for row in below for column, cell in enumerate(row) if cell and column != name_column}
    for place, cells in enumerate(table.rows[:first_known]):
        name = table.column(name_column)[place]
        is_header = any(title(cell) in LABEL_TITLES for cell in cells)
        is_header |= len(cells) > 2 and title(name).endswith(_NAME_TITLE_ENDINGS)
        if is_image(name) or (values.intersection(enumerate(cells)) and not is_header):
            return place
    return first_known if first_known <= _MOST_ROWS_ABOVE else 1
