"""The columns of a manifest, and the file of notes beside it that holds what those cannot say."""

import json
import posixpath
import re
from typing import NamedTuple

from hvdtrain.data.formats import label_lists, numeric_labels
from hvdtrain.data.formats.listing import Listing, SplitName
from hvdtrain.data.formats.vocabulary import NONE, title
from hvdtrain.data.tables import cells, documents, number_columns, reader, split_column
from hvdtrain.data.tables.columns import ColumnFlags
from hvdtrain.data.tables.reader import Table
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree
from hvdtrain.system import limits
from hvdtrain.system.address import is_address
from hvdtrain.system.csv_files import original_text
from hvdtrain.system.text import composed, is_number, quoted, some

COLUMNS = ("file", "label", "split", "group")
FORMAT_VERSION = 1
_MOST_ROWS_ABOVE = 10


class Notes(NamedTuple):
    """What a manifest needs beside its columns, if its classes are not simply its labels in sorted order."""

    classes: tuple[str, ...] = ()  # in order. If a name repeats, the labels are places in this list
    unused: tuple[str, ...] = ()  # classes that keep their place although they have no images
    multi_label: bool = False
    regression: bool = False  # then `classes` names the numbers in each label

    @property
    def labels_are_places(self) -> bool:
        return len(set(self.classes)) < len(self.classes)

    def as_json(self) -> str:
        entries = {name: value for name, value in self._asdict().items() if value or name != "regression"}
        return json.dumps({"format_version": FORMAT_VERSION, **entries}, indent=1) + "\n"


def notes_name(manifest_name: str) -> str:
    return f"{posixpath.splitext(manifest_name)[0]}.classes.json"


def read_notes(manifest: Tree) -> Notes:
    file = manifest.parent / notes_name(manifest.name)
    if not file.is_file():
        return Notes()
    try:
        found = json.loads(reader.text_of(file, "The file", limits.CLASS_FILE_BYTES))
        version, classes, unused = found["format_version"], found["classes"], found["unused"]
        notes = Notes(tuple(map(str, classes)), tuple(map(str, unused)), bool(found["multi_label"]))
        notes = notes._replace(regression=bool(found.get("regression")))
    except (json.JSONDecodeError, KeyError, TypeError, RecursionError):
        raise InputError(f"{file} is not as check-data wrote it. Write the manifest again, or delete it.") from None
    if version != FORMAT_VERSION:
        raise InputError(f"{file} has format_version {version}, which is too new. Upgrade hvdtrain.")
    return notes


def label_cell(classes: list[str], *, multi_label: bool) -> str:
    """Returns how an image's classes are written: with a | between them, or as a JSON list if a name has a bar."""
    is_unclear = any("|" in name or name.startswith("[") for name in classes)
    return json.dumps(classes, ensure_ascii=False) if multi_label and is_unclear else "|".join(classes)


def read(file: Tree, flags: ColumnFlags, notes: Notes) -> Listing:
    """Returns the rows in their order, with each image's whole path or address as its name."""
    listing = Listing(file.parent, tables=[str(file)], numbers="positions" if notes.labels_are_places else "names")
    listing.watched.add(file)
    table = _table(file)
    listing.names = _paths(table)
    targets: list[str] = []
    if flags.regression:
        listing.labels, targets = _numbers(table, flags, notes)
    else:
        listing.labels = _labels(table, flags, notes)
    listing.splits = _splits(table, flags)
    listing.groups = _groups(table, flags)
    kept = _without_repeats(listing, table)
    if file.exclude:
        kept = [row for row in kept if not file.parent.excludes_anywhere(_below(file.parent, listing.names[row]))]
    if not kept:
        raise InputError(f"{file} lists no images, or none that --exclude leaves. Add a line for each.")
    if len(kept) < len(listing.names):
        listing.keep(kept)
    listing.classes = targets if flags.regression else _classes(listing, notes)
    return listing


def _below(folder: Tree, path: str) -> str:
    return path.removeprefix(str(folder)).lstrip("/")


def _table(file: Tree) -> Table:
    text = reader.text_of(file, "--data", limits.LABEL_FILE_BYTES, composes=False)
    if documents.is_json(file):
        table = documents.label_table(file, text, lambda _: False)
    else:
        table = reader.parse(file, text)
        headers = (row for row, own in enumerate(table.rows[:_MOST_ROWS_ABOVE]) if "file" in map(title, own))
        if (row := next(headers, None)) is not None:
            table = table.below(row + 1, table.rows[row])
    if _column(table, "file") is None:
        raise InputError(
            f"--data {file} is no manifest, since it has no column called `file`. For another label file, give "
            f"--data DIR --train-labels {quoted(file)}"
        )
    for row, own in enumerate(table.rows if table.width > len(table.header) else ()):
        if any(own[len(table.header) :]):
            raise InputError(
                f"{table.where(row)} has more cells than the header. Put quotes around a cell with a comma."
            )
    return table


def _column(table: Table, name: str) -> int | None:
    if name.strip() in table.header:
        return table.header.index(name.strip())
    titles = [heading.casefold() for heading in table.header]
    if name.strip().casefold() in titles:
        return titles.index(name.strip().casefold())
    return int(name) - 1 if is_number(name) and 0 < int(name) <= len(titles) else None


def _required(table: Table, name: str) -> int:
    column = _column(table, name)
    if column is None:
        raise InputError(f"{table.file} has no column {name}. It has {some(table.header, 9)}.")
    return column


def _paths(table: Table) -> list[str]:
    folder, paths = table.file.parent, []
    store = str(folder).removesuffix(folder.path).rstrip("/")  # empty on a disk
    for row, cell in enumerate(table.column(_required(table, "file"))):
        path = original_text(cell)
        if not path:
            raise InputError(f"{table.where(row)} names no file. Correct or remove the line.")
        if not (path.startswith("/") or is_address(path) or re.fullmatch(r"[\w-]+:(train|test):\d+", path)):
            path = store + posixpath.normpath(posixpath.join("/", folder.path, path.replace("\\", "/")))
        paths.append(path)
    return paths


def _labels(table: Table, flags: ColumnFlags, notes: Notes) -> list[str | None]:
    column = _required(table, flags.label_column or "label")
    label_of = {cell: composed(original_text(cell)) for cell in table.counts(column)}
    if "" in label_of and not flags.multi_label:
        row = table.column(column).index("")
        raise InputError(f"{table.where(row)} has no label. Give it one, or remove the line.")
    if notes.multi_label:
        label_of = {cell: label_lists.joined(_tags(label)) for cell, label in label_of.items()}
    elif flags.multi_label:
        label_of[""] = label_lists.joined(())
    names = dict.fromkeys(name for label in label_of.values() for name in label_lists.parts(label))
    spellings = cells.two_spellings(dict.fromkeys([*notes.classes, *names]))
    if spellings and not set(spellings) <= set(notes.classes):
        raise InputError(
            f"In {table.file}, the label {spellings[1]!r} is also spelt {spellings[0]!r}. Use one spelling."
        )
    return list(map(label_of.__getitem__, table.column(column)))


def _numbers(table: Table, flags: ColumnFlags, notes: Notes) -> number_columns.NumberColumns:
    """Reads the columns that --label-column names, or else `label`, whose numbers the notes may name."""
    asked = numeric_labels.asked_columns(flags.label_column or "label", [*table.header, *notes.classes])
    are_in_label = notes.regression and all(_column(table, name) is None and not is_number(name) for name in asked)
    columns = [_required(table, name) for name in (["label"] if are_in_label else asked)]
    found = number_columns.read(table, columns)
    if None in found.of_rows:
        where = table.where(found.of_rows.index(None))
        raise InputError(f"{where} has no value. Give it a number, or remove the line.")
    has_noted_names = notes.regression and columns == [_column(table, "label")]
    return found._replace(names=list(notes.classes)) if has_noted_names else found


def _tags(label: str) -> list[str]:
    if label.startswith('["') and label.endswith('"]'):
        try:
            return list(map(str, json.loads(label)))
        except ValueError:
            pass
    return [tag.strip() for tag in label.split("|") if tag.strip()]


def _splits(table: Table, flags: ColumnFlags) -> list[SplitName]:
    name, _, value = (flags.val_split or "").partition("=")
    if value:
        return split_column.with_value(table, _required(table, name), value).of_rows()
    column = _column(table, "split")
    if name == NONE or (column is not None and not any(table.counts(column))):
        return []
    if column is None:
        used = (_column(table, "file"), _column(table, flags.label_column or "label"))
        others = [other for other in range(len(table.header)) if other not in used]
        found = split_column.find(table, others, has_others=True, may_be_several=False)
    else:
        found = split_column.by_names(table, column)
    splits = found.of_rows() if found else []
    return splits if set(splits) != {"train"} else []


def _groups(table: Table, flags: ColumnFlags) -> dict[str, list[str | None]]:
    if flags.group_column:
        columns = [] if flags.group_column.lower() == NONE else [_required(table, flags.group_column)]
    else:
        columns = [c for c, name in enumerate(table.header) if title(name) == "group" or flags.fields.is_group(name)]
    columns = [c for c in columns if any(table.counts(c)) and c != _column(table, flags.label_column or "label")]
    return {table.heading(column): cells.group_names(map(original_text, table.column(column))) for column in columns}


def _without_repeats(listing: Listing, table: Table) -> list[int]:
    """Returns the first row of each image, and refuses an image whose rows differ."""
    first_rows: dict[str, int] = {}
    for row, name in enumerate(listing.names):
        first = first_rows.setdefault(name, row)
        if first == row:
            continue
        if listing.labels[first] != listing.labels[row] or (
            listing.splits and listing.splits[first] != listing.splits[row]
        ):
            raise InputError(
                f"{table.where(row)} gives {name} another label or split than line {table.lines[first]}. Keep one."
            )
    return list(first_rows.values())


def _classes(listing: Listing, notes: Notes) -> list[str]:
    """Follows the notes' order. A class that was edited out of the manifest goes, and a new one comes last."""
    if not notes.classes or notes.labels_are_places:
        return list(notes.classes)
    used = {name for label in set(listing.labels) for name in label_lists.parts(label or "")}
    kept = [name for name in notes.classes if name in used or name in notes.unused]
    return kept + sorted(used.difference(kept))
