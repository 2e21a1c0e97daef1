"""Finds the images in Parquet files, from their footers and their small columns. docs/remote.md has the rules."""

import contextlib
import json
import os
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from hvdtrain.data.formats import label_lists, shard_index
from hvdtrain.data.formats.listing import Listing, composed
from hvdtrain.errors import HvdtrainError, InputError, extra, one_line
from hvdtrain.storage import remote_tree
from hvdtrain.system import heartbeat, limits
from hvdtrain.system.text import some

SUFFIX = ".parquet"
ROW_BITS = 32  # an image's offset is its row group, and below these bits its row in that
_IMAGE_TITLES = ("image", "img", "jpg", "jpeg", "png", "imagebytes", "pixelvalues", "photo", "content", "bytes")
_LABEL_TITLES = ("label", "labels", "finelabel", "class", "cls", "target", "classid", "classname", "category", "y")


class _Images(NamedTuple):
    content: str  # a column, or a field of one
    names: str | None


def is_parquet(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


@contextlib.contextmanager
def reading(path: str, content: Any, footer: Any = None) -> Iterator[Any]:
    """Takes the file opened, and its `metadata` if that has been read before."""
    parquet = extra("pyarrow.parquet", "parquet", "Reading Parquet")
    import pyarrow

    try:
        with heartbeat.reading(path), content:
            yield parquet.ParquetFile(content, metadata=footer, pre_buffer=False)
    except (HvdtrainError, MemoryError):
        raise
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is cut short or is no Parquet file ({one_line(error)}). Download it again.") from None


def _features(schema: Any) -> dict[str, dict[str, Any]]:
    """What the `datasets` library says of each column."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        inner = {name: x[0] if isinstance(x, list) else x.get("feature", x) for name, x in features.items()}  # of lists
        return {name: feature for name, feature in inner.items() if isinstance(feature, dict)}
    except (TypeError, LookupError, ValueError, AttributeError):
        return {}


def _title(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _by_title(columns: list[str], titles: tuple[str, ...]) -> str | None:
    return next((column for wanted in titles for column in columns if _title(column) == wanted), None)


def _image_columns(schema: Any) -> dict[str, _Images]:
    from pyarrow import types

    def is_bytes(kind: Any) -> bool:
        return bool(types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind))

    found, features = {}, _features(schema)
    for column in schema:
        fields = {field.name: field.type for field in column.type} if types.is_struct(column.type) else {}
        if features.get(column.name, {}).get("_type") in ("Audio", "Video", "Pdf"):
            continue
        if "bytes" in fields and is_bytes(fields["bytes"]):
            found[column.name] = _Images(f"{column.name}.bytes", f"{column.name}.path" if "path" in fields else None)
        elif is_bytes(column.type):
            found[column.name] = _Images(column.name, _by_title(schema.names, ("path", "filename", "file", "key")))
    return found


def _images(schema: Any, path: str) -> _Images:
    columns = _image_columns(schema)
    if chosen := next(iter(columns)) if len(columns) == 1 else _by_title(list(columns), _IMAGE_TITLES):
        return columns[chosen]
    if columns:
        raise InputError(f"{path} has several columns of images: {some(list(columns))}. Call the right one `image`.")
    raise InputError(
        f"{path} has no column of images among {some(schema.names, 6)}. It needs the files' bytes, as datasets.Image "
        "stores them. If it only labels images that lie beside it, save it as CSV."
    )


def _label_column(schema: Any, asked: str | None, path: str) -> tuple[str | None, list[str]]:
    """And the other columns that could be it."""
    from pyarrow import types

    def is_label(kind: Any) -> bool:
        kinds = types.is_integer, types.is_string, types.is_large_string, types.is_boolean, types.is_dictionary
        return any(is_kind(kind) for is_kind in kinds)

    def is_list(kind: Any) -> bool:
        kinds = types.is_list, types.is_large_list, types.is_fixed_size_list
        return any(is_kind(kind) for is_kind in kinds) and (is_label(x := kind.value_type) or types.is_floating(x))

    usable = [column.name for column in schema if is_label(column.type)]
    lists = [column.name for column in schema if is_list(column.type)]
    if asked:
        by_number = schema.names[int(asked) - 1 : int(asked)] if asked.isdecimal() else []
        named = [name for name in schema.names if name == asked] or [_by_title(schema.names, (_title(asked),))]
        if (chosen := (by_number or named)[0]) not in usable + lists:
            raise InputError(
                f"--label-column {asked} is not one of {path}'s columns of labels: {some(usable + lists, 8)}."
            )
        return chosen, []
    declared = [name for name in usable if _features(schema).get(name, {}).get("_type") == "ClassLabel"]
    chosen = declared[0] if len(declared) == 1 else _by_title(declared or usable, _LABEL_TITLES)
    if not chosen and declared:
        raise InputError(f"{path} has several columns of classes: {some(declared)}. Choose one with --label-column.")
    of_classes = (name for name in lists if _features(schema).get(name, {}).get("_type") == "ClassLabel")
    chosen = chosen or _by_title(lists, (*_LABEL_TITLES, "tags")) or next(of_classes, None)
    titled = [name for name in schema.names if _title(name) in _LABEL_TITLES]
    return chosen, [name for name in declared or titled if name != chosen]


def is_shard(path: str) -> bool:
    """Whether it holds images, unlike a table that describes some."""
    try:
        with reading(path, remote_tree.opened(path)) as file:
            return bool(_image_columns(file.schema_arrow))
    except (InputError, OSError):
        return False


def column(file: Any, group: int, name: str) -> Any:
    """Of one row group, as chunks. The name may be of a field in a column."""
    values = file.read_row_group(group, [name], use_threads=False)
    return values.column(0) if values.column_names == [name] else values.flatten().column(0)


def _require_one_split(file: Any, path: str) -> None:
    """Its rows would be pooled, and validation images trained on."""
    if name := _by_title(file.schema_arrow.names, ("split", "set", "subset", "partition")):
        values = {str(value).lower() for value in file.read([name], use_threads=False).column(0).to_pylist()}
        if len(values) > 1 and any(value.startswith(("train", "val", "test")) for value in values):
            raise InputError(
                f"{path} mixes the splits {some(sorted(values))} in its column {name}. Write each to a file of "
                "its own, such as train.parquet and validation.parquet."
            )


def _survey(path: str, asked: str | None, wants_labels: bool) -> dict[str, Any]:
    try:
        content = remote_tree.opened(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    with reading(path, content) as file:
        images = _images(schema := file.schema_arrow, path)
        label, others = _label_column(schema, asked, path) if wants_labels else (None, [])
        if file.metadata.num_rows > limits.PARQUET_ROWS:
            raise InputError(f"{path} has more rows than the limit of {limits.PARQUET_ROWS:,}. Split it.")
        if wants_labels:
            _require_one_split(file, path)
        groups = []
        for number in range(file.num_row_groups):
            about = file.metadata.row_group(number)
            chunks = map(about.column, range(about.num_columns))
            size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema == images.content)
            if size > limits.ROW_GROUP_BYTES:
                raise InputError(
                    f"{path} has a row group of {limits.shown(size)}, and the limit is "
                    f"{limits.shown(limits.ROW_GROUP_BYTES)}. Write it again with a smaller row_group_size."
                )
            names, labels = (
                column(file, number, name).to_pylist() if name else [None] * about.num_rows
                for name in (images.names, label)
            )
            groups.append({"size": size, "names": [name and str(name) for name in names], "labels": labels})
        classes = _features(schema).get(label or "", {}).get("names") or []
    return {"content": images.content, "label": label, "others": others, "classes": classes, "groups": groups}


def _label(value: object, classes: list[str], path: str) -> str | None:
    """The hub marks a row without a label with -1."""
    if isinstance(value, list):
        return label_lists.joined(filter(None, (_label(one, classes, path) for one in value)))
    if value is None or (classes and value == -1):
        return None
    if not classes:
        return composed(str(value).strip()) or None
    if not (isinstance(value, int) and 0 <= value < len(classes)):
        raise InputError(f"{path} has the label {value}, but names only {len(classes)} classes. Write it again.")
    return classes[value]


def scan(root: str, archives: list[str], label_column: str | None, *, wants_labels: bool) -> Listing:
    listing = Listing(root, archives=archives, numbers="unsure")
    paths = [os.path.join(root, name) for name in archives]
    for path in paths:
        listing.watch(path)
    read = partial(_survey, asked=label_column, wants_labels=wants_labels)
    wanted = [shard_index.Survey(read, path, read.keywords) for path in paths]
    first: tuple[str, str] | None = None  # of the files with labels, and its column
    for number, (path, found) in enumerate(zip(paths, shard_index.results(wanted), strict=True)):
        classes, row = [composed(str(name)) for name in found["classes"]], 0
        if listing.classes and classes != listing.classes and any(x not in (None, -1) for x in _all_labels(found)):
            raise InputError(f"{path} names other classes than {paths[0]}, or in another order. Write them alike.")
        label = found["label"]
        first = first or (label and (path, label))
        if label and first and _title(first[1]) != _title(label):
            raise InputError(
                f"{path} has its labels in the column {label}, and {first[0]} in {first[1]}. "
                "Write them alike, or give --label-column."
            )
        listing.classes = listing.classes or classes
        listing.columns.append(found["content"])
        if classes:
            listing.numbers = "positions"
        if len(set(classes)) < len(classes):  # a name would not say which of them is meant
            classes = list(map(str, range(len(classes))))
        if found["others"] and not number:
            others = some(found["others"])
            listing.notices.append(f"The labels are the column {found['label']}, not {others}. See --label-column.")
        for place, group in enumerate(found["groups"]):
            rows = range(len(group["names"]))
            listing.names += [name or f"row {row + at}" for at, name in zip(rows, group["names"], strict=True)]
            listing.labels += [_label(value, classes, path) for value in group["labels"]]
            listing.stretches += [(number, place << ROW_BITS | at, group["size"]) for at in rows]
            row += len(rows)
    if not listing.classes and set(listing.labels) == {"-1"}:  # beside 0 or 1, it may be a class
        listing.labels = [None] * len(listing.labels)
    return listing


def _all_labels(found: dict[str, Any]) -> Iterator[object]:
    return (label for group in found["groups"] for label in group["labels"])
