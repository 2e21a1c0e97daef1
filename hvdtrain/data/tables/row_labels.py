"""Reads the label of each row of a table, from one column or from several."""

from typing import NamedTuple

from hvdtrain.data.formats import label_lists
from hvdtrain.data.formats.listing import SYNSET
from hvdtrain.data.tables import cells, number_columns
from hvdtrain.data.tables.columns import ColumnFlags, Columns
from hvdtrain.data.tables.reader import SPACES
from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.system.text import some


class UnclearLabels(InputError):
    """It is not known which column holds the labels."""


class RowLabels(NamedTuple):
    of_rows: list[str | None]  # None where the cell is blank
    columns: list[int]
    classes: list[str]  # in order, if the table fixes that


def read(columns: Columns, flags: ColumnFlags) -> RowLabels | None:
    """Returns None for a table that only lists images."""
    table, titled = columns.table, columns.titled_label()
    if flags.regression and columns.others:
        return _from_number_columns(columns)
    if titled is not None:
        return _from_column(columns, titled, flags)
    if columns.has_empty_label_column and not (flags.label_column or columns.one_hot()):
        raise UnclearLabels(f"{table.file} names images, but has no labels. Put each one's label beside its name.")
    if not columns.others:
        return None
    if flags.label_column:
        raise _no_such_column(columns, flags.label_column)
    if columns.one_hot():
        return _from_one_hot(columns, flags)
    if flags.multi_label and len(columns.tags()) > 1:
        return _from_tag_columns(columns)
    untitled = columns.untitled_label()
    if len(untitled) == 1:
        return _from_column(columns, untitled[0], flags)
    if untitled:
        return RowLabels(list(map(" ".join, zip(*map(table.column, untitled), strict=True))), untitled, [])
    if not columns.label_candidates():
        return None
    raise UnclearLabels(_several_candidates(columns))


def _no_such_column(columns: Columns, asked: str) -> UnclearLabels:
    names = list(map(columns.table.column_name, columns.others))
    hint = did_you_mean(asked, names) or f" It has {some(names, 9)}."
    if "," in asked and all(columns.called(name) is not None for name in asked.split(",")):
        hint = " To learn several columns of numbers, add --regression."
    return UnclearLabels(f"--label-column: {columns.table.file} has no column {asked}.{hint}")


def _from_number_columns(columns: Columns) -> RowLabels | None:
    """Takes the columns that were named, or the one that is called `label` or `target`, or the only one there is."""
    chosen = []
    for name in columns.asked_labels():
        if (column := columns.called(name)) is None:
            raise _no_such_column(columns, name)
        chosen.append(column)
    if not chosen:
        titled = list(filter(columns.table.heading, columns.label_candidates()))
        chosen = columns.titled_labels()[:1] or titled or columns.label_candidates()
        if len(chosen) > 1:
            raise UnclearLabels(f"{_several_candidates(columns)} For several targets, put commas between them.")
    if not chosen:
        return None
    found = number_columns.read(columns.table, chosen)
    return RowLabels(found.of_rows, chosen, found.names)


def _several_candidates(columns: Columns) -> str:
    table = columns.table
    candidates = [f"{table.column_name(c)} (such as {table.column(c)[0]!r})" for c in columns.label_candidates()]
    message = (
        f"{table.file} has {len(candidates)} columns that could be the label: {some(candidates, 9)}. "
        "Name the right one with --label-column, by its title or its number."
    )
    if table.separator == SPACES:
        message += " If the words are one label, put a comma or a tab after each image's name."
    return message


def _from_column(columns: Columns, column: int, flags: ColumnFlags) -> RowLabels:
    table = columns.table
    if column in columns.also_naming_images:
        raise UnclearLabels(
            f"In {table.file}, two columns could be the images' names. Add a header that calls one `label`."
        )
    values = table.column(column)
    if table.width > len(table.header) > column:
        if column == len(table.header) - 1 and (flags.multi_label or table.separator == SPACES):
            between = SPACES if table.separator == SPACES else ","  # the cell's own separators lack quotes
            values = [between.join(filter(None, row[column:])) for row in table.rows]
        else:
            _require_no_further_cells(columns, column)
    if flags.multi_label:  # the tags are told apart later, when those of all splits are known
        blanks = cells.blanks(values)
        return RowLabels([None if value in blanks else value for value in values], [column], table.class_order)
    labels = cells.labels(values)
    return RowLabels(list(map(labels.__getitem__, values)), [column], table.class_order)


def _require_no_further_cells(columns: Columns, label_column: int) -> None:
    table = columns.table
    for row, own in enumerate(table.rows):
        if any(own[len(table.header) :]) and not SYNSET.match(own[label_column]):
            raise InputError(
                f"{table.where(row)} has more cells than the header. "
                "Put quotes around a label with a separator in it. For several labels, add --multi-label."
            )


def _from_one_hot(columns: Columns, flags: ColumnFlags) -> RowLabels:
    table, one_hot = columns.table, columns.one_hot()
    names = cells.labels(map(table.heading, one_hot))
    classes = [names[heading] or heading for heading in map(table.heading, one_hot)]
    yeses = {cell for column in one_hot for cell in table.counts(column) if cells.is_yes(cell)}
    labels: list[str | None] = []
    for row, marks in enumerate(zip(*map(table.column, one_hot), strict=True)):
        marked = [name for name, cell in zip(classes, marks, strict=True) if cell in yeses]
        if len(marked) > 1 and not flags.multi_label:
            raise InputError(
                f"{table.where(row)}: {table.column(columns.name)[row]} has several labels ({some(marked)}), "
                "but an image has one class. Add --multi-label, or train on one column with --label-column NAME."
            )
        labels.append(None if not marked else label_lists.joined(marked) if flags.multi_label else marked[0])
    return RowLabels(labels, one_hot, classes)


def _from_tag_columns(columns: Columns) -> RowLabels:
    table, tags = columns.table, columns.tags()
    blanks = cells.blanks(cell for column in tags for cell in table.counts(column))
    rows = zip(*map(table.column, tags), strict=True)
    return RowLabels([label_lists.joined(tag for tag in row if tag not in blanks) for row in rows], tags, [])
