"""Finds the images in Parquet files, from their footers and their small columns."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from hvdtrain.data.formats import label_lists, numeric_labels, parquet_columns, shard_index
from hvdtrain.data.formats.listing import Listing
from hvdtrain.data.formats.parquet_columns import ImageColumn, by_title, title
from hvdtrain.data.formats.sample_labels import WITHHELD, Fields
from hvdtrain.data.formats.shard_index import ShardScan
from hvdtrain.errors import HvdtrainError, InputError, extra, one_line
from hvdtrain.storage.tree import Tree
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.text import composed, some

SUFFIX = ".parquet"
ROW_BITS = 32  # an image's offset in the index is its row group, shifted by this, plus its row in that group


def is_parquet(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


@contextlib.contextmanager
def reading(file: Tree, footer: Any = None) -> Iterator[Any]:
    """Opens a Parquet file, and turns pyarrow's errors into a message. `footer` is its `metadata`, if that is known."""
    parquet = extra("pyarrow.parquet", "parquet", "Reading Parquet")
    import pyarrow

    try:
        content = file.open()
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    try:
        with heartbeat.reading(str(file)), content:
            yield parquet.ParquetFile(content, metadata=footer, pre_buffer=False)
    except (HvdtrainError, MemoryError):
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{file} is cut short or is no Parquet file ({one_line(error)}). Download it again.") from None


def is_shard(file: Tree) -> bool:
    """Returns whether a Parquet file holds images, unlike a table that only describes some."""
    try:
        with reading(file) as table:
            return bool(parquet_columns.image_columns(table.schema_arrow))
    except InputError:
        return False


def column(table: Any, row_group: int, name: str) -> Any:
    """Reads one column of one row group, as a chunked array. The name may be `column.field`."""
    values = table.read_row_group(row_group, [name], use_threads=False)
    return values.column(0) if values.column_names == [name] else values.flatten().column(0)


def scans(files: Sequence[Tree], fields: Fields | None) -> list[ShardScan]:
    """Returns the tasks that list the Parquet files. Without `fields`, they leave the labels unread."""
    return [ShardScan(file, partial(_contents, fields=fields), ("parquet", fields)) for file in files]


def _contents(file: Tree, fields: Fields | None) -> dict[str, Any]:
    with reading(file) as table:
        schema = table.schema_arrow
        images = parquet_columns.image_column(schema, file)
        if table.metadata.num_rows > limits.PARQUET_ROWS:
            raise InputError(f"{file} has more rows than the limit of {limits.PARQUET_ROWS:,}. Split it.")
        label, rivals, targets, groups = None, list[str](), list[str](), []
        if fields is not None:
            if fields.regression:
                targets = parquet_columns.number_columns(schema, fields.label, file)
            else:
                label, rivals = parquet_columns.label_column(schema, fields.label, file)
            groups = [name for name in schema.names if name not in (label, *targets) and fields.is_group(name)]
            _require_one_split(table, file)
        row_groups = [_row_group(table, number, images, label, groups, file) for number in range(table.num_row_groups)]
        if targets:
            for number, row_group in enumerate(row_groups):
                row_group["labels"] = _numbers(table, number, targets)
        classes = parquet_columns.features(schema).get(label or "", {}).get("names") or []
    if table.metadata.num_rows and all(len(group["empty"]) == len(group["names"]) for group in row_groups):
        raise InputError(
            f"{file} has no bytes in its column of images, as when it holds only their paths. Give the folder of the "
            "images as --data, or write the file again with the images embedded."
        )
    about_labels = {"label": label, "rivals": rivals, "classes": classes, "targets": targets}
    return {"images": images.content, "row_groups": row_groups} | about_labels


def _numbers(table: Any, row_group: int, targets: list[str]) -> list[list[str] | None]:
    """Returns the texts of each row's targets, or None for a row that has none of them."""
    rows = zip(*(column(table, row_group, name).to_pylist() for name in targets), strict=True)
    return [None if all(x is None for x in row) else label_lists.parts(numeric_labels.label(row)) for row in rows]


def _row_group(
    table: Any, number: int, images: ImageColumn, label: str | None, groups: list[str], file: Tree
) -> dict[str, Any]:
    about = table.metadata.row_group(number)
    chunks = [chunk for chunk in map(about.column, range(about.num_columns)) if chunk.path_in_schema == images.content]
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    if size > limits.ROW_GROUP_BYTES:
        raise InputError(
            f"{file} has a row group of {limits.shown(size)}, and the limit is "
            f"{limits.shown(limits.ROW_GROUP_BYTES)}. Write it again with a smaller row_group_size."
        )

    def values(name: str | None) -> list[Any]:
        return column(table, number, name).to_pylist() if name else [None] * about.num_rows

    def texts(name: str | None) -> list[str | None]:
        return [None if value is None else str(value) for value in values(name)]

    # Which rows lack their image shows in a `status` column, as img2dataset writes it, without reading the images.
    nulls = sum(chunk.statistics.null_count or 0 for chunk in chunks if chunk.statistics)
    empty = list(range(nulls)) if nulls == about.num_rows else []
    if "status" in table.schema_arrow.names and "error_message" in table.schema_arrow.names:
        empty = [row for row, status in enumerate(values("status")) if status != "success"]
    group_values = {name: texts(name) for name in groups}
    return {"size": size, "names": texts(images.names), "labels": values(label), "groups": group_values, "empty": empty}


def _require_one_split(table: Any, file: Tree) -> None:
    """Refuses a file with a split column, whose validation rows would otherwise be trained on."""
    if name := by_title(table.schema_arrow.names, ("split", "set", "subset", "partition")):
        values = {str(value).lower() for value in table.read([name], use_threads=False).column(0).to_pylist()}
        if len(values) > 1 and any(value.startswith(("train", "val", "test")) for value in values):
            raise InputError(
                f"{file} mixes the splits {some(sorted(values))} in its column {name}. Write each to a file of "
                "its own, such as train.parquet and validation.parquet."
            )


def scan(root: Tree, archives: Sequence[str], fields: Fields | None) -> Listing:
    listing = Listing(root, archives=list(archives), numbers="unsure")
    files = [root / name for name in archives]
    for file in files:
        listing.watched.add(file)
    label_columns: dict[str, Tree] = {}  # each with the first file that has its labels there
    empty_rows: set[int] = set()
    targets: list[str] = []
    for number, (file, found) in enumerate(zip(files, shard_index.results(scans(files, fields)), strict=True)):
        classes = [composed(str(name)) for name in found["classes"]]
        has_labels = any(x not in (None, -1) for group in found["row_groups"] for x in group["labels"])
        if listing.classes and classes != listing.classes and has_labels:
            raise InputError(f"{file} names other classes than {files[0]}, or in another order. Write them alike.")
        targets = targets or found["targets"]
        if label := found["label"] or ",".join(found["targets"]):
            label_columns.setdefault(label, file)
            _require_one_label_column(label_columns)
        if classes:
            listing.classes, listing.numbers = listing.classes or classes, "positions"
        if found["rivals"] and number == 0:
            rivals = some(found["rivals"])
            listing.notices.append(f"The labels are the column {found['label']}, not {rivals}. See --label-column.")
        listing.image_columns.append(found["images"])
        empty_rows.update(_add_rows(listing, number, found["row_groups"], classes))
    if not listing.classes and set(listing.labels) == {WITHHELD}:  # beside 0 or 1, a -1 may be a class
        listing.labels = [None] * len(listing.labels)
    listing.classes = listing.classes or targets
    for values in listing.groups.values():
        values += [None] * (len(listing.names) - len(values))
    if empty_rows:
        listing.notices.append(f"{len(empty_rows):,} rows in {root} have no image, and are left out.")
        listing.keep([row for row in range(len(listing.names)) if row not in empty_rows])
    return listing


def _require_one_label_column(label_columns: dict[str, Tree]) -> None:
    (first, first_file), (last, last_file) = next(iter(label_columns.items())), next(reversed(label_columns.items()))
    if title(first) != title(last):
        raise InputError(
            f"{last_file} has its labels in the column {last}, and {first_file} in {first}. "
            "Write them alike, or give --label-column."
        )


def _add_rows(listing: Listing, archive: int, row_groups: list[dict[str, Any]], classes: list[str]) -> list[int]:
    """Adds one file's rows to the listing, and returns those among them that have no image."""
    file, first_row, empty_rows = listing.root / listing.archives[archive], len(listing.names), []
    if len(set(classes)) < len(classes):  # a name would not say which of the classes is meant
        classes = list(map(str, range(len(classes))))
    for place, row_group in enumerate(row_groups):
        start = len(listing.names)
        empty_rows += [start + row for row in row_group["empty"]]
        for name, values in row_group["groups"].items():
            so_far = listing.groups.setdefault(name, [])
            so_far += [None] * (start - len(so_far)) + values
        listing.names += [name or f"row {row}" for row, name in enumerate(row_group["names"], start - first_row)]
        listing.labels += [_label(value, classes, file) for value in row_group["labels"]]
        rows = range(len(row_group["names"]))
        listing.ranges += [(archive, place << ROW_BITS | row, row_group["size"]) for row in rows]
    return empty_rows


def _label(value: object, classes: list[str], file: Tree) -> str | None:
    if isinstance(value, list):
        return label_lists.joined(filter(None, (_label(one, classes, file) for one in value)))
    if value is None or (classes and value == -1):  # as the hub marks a row without a label
        return None
    if not classes:
        return composed(str(value).strip()) or None
    if not (isinstance(value, int) and 0 <= value < len(classes)):
        raise InputError(f"{file} has the label {value}, but names only {len(classes)} classes. Write it again.")
    return classes[value]
