"""Says which columns of a Parquet file hold the images, their names and their labels. docs/remote.md has the rules."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from hvdtrain.data.formats.numeric_labels import asked_columns, unasked_column
from hvdtrain.errors import InputError
from hvdtrain.storage.tree import Tree
from hvdtrain.system.text import some

_IMAGE_TITLES = ("image", "img", "jpg", "jpeg", "png", "imagebytes", "pixelvalues", "photo", "content", "bytes")
_LABEL_TITLES = ("label", "labels", "finelabel", "class", "cls", "target", "classid", "classname", "category", "y")


class ImageColumn(NamedTuple):
    content: str  # a column, or a field of one as `column.field`
    names: str | None


def features(schema: Any) -> dict[str, dict[str, Any]]:
    """Returns what the `datasets` library has noted about each column, or about the items of a column of lists."""
    try:
        noted = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        items = {name: x[0] if isinstance(x, list) else x.get("feature", x) for name, x in noted.items()}
        return {name: feature for name, feature in items.items() if isinstance(feature, dict)}
    except (TypeError, LookupError, ValueError, AttributeError):
        return {}


def title(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def by_title(columns: Sequence[str], titles: Sequence[str]) -> str | None:
    """Returns the column with the earliest of the titles, however it is spaced or capitalised."""
    return next((column for wanted in titles for column in columns if title(column) == wanted), None)


def image_columns(schema: Any) -> dict[str, ImageColumn]:
    """Returns the columns that hold the bytes of files, apart from those that are noted as audio, video or PDF."""
    from pyarrow import types

    def is_bytes(kind: Any) -> bool:
        return bool(types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind))

    found, noted = {}, features(schema)
    for column in schema:
        fields = {field.name: field.type for field in column.type} if types.is_struct(column.type) else {}
        if noted.get(column.name, {}).get("_type") in ("Audio", "Video", "Pdf"):
            continue
        if "bytes" in fields and is_bytes(fields["bytes"]):
            names = f"{column.name}.path" if "path" in fields else None
            found[column.name] = ImageColumn(f"{column.name}.bytes", names)
        elif is_bytes(column.type):
            found[column.name] = ImageColumn(column.name, by_title(schema.names, ("path", "filename", "file", "key")))
    return found


def image_column(schema: Any, file: Tree) -> ImageColumn:
    columns = image_columns(schema)
    chosen = next(iter(columns)) if len(columns) == 1 else by_title(list(columns), _IMAGE_TITLES)
    if chosen:
        return columns[chosen]
    if columns:
        raise InputError(f"{file} has several columns of images: {some(list(columns))}. Call the right one `image`.")
    raise InputError(
        f"{file} has no column of images among {some(schema.names, 6)}. It needs the files' bytes, as datasets.Image "
        "stores them. If it only labels images that lie beside it, save it as CSV."
    )


def label_column(schema: Any, asked: str | None, file: Tree) -> tuple[str | None, list[str]]:
    """Returns the column of the labels, if there is one, and the other columns that look like labels."""
    single = [column.name for column in schema if _holds_a_label(column.type)]
    lists = [column.name for column in schema if _holds_a_list_of_labels(column.type)]
    if asked:
        chosen = _asked_for(asked, schema.names)
        if chosen and chosen not in single + lists and _holds_numbers(schema.field(chosen).type):
            raise InputError(f"The column {chosen} of {file} holds measurements. To learn them, add --regression.")
        if chosen not in single + lists:
            raise InputError(
                f"--label-column {asked} is not one of {file}'s columns of labels: {some(single + lists, 8)}."
            )
        return chosen, []
    class_labels = [name for name, feature in features(schema).items() if feature.get("_type") == "ClassLabel"]
    declared = [name for name in single if name in class_labels]
    chosen = declared[0] if len(declared) == 1 else by_title(declared or single, _LABEL_TITLES)
    if not chosen and declared:
        raise InputError(f"{file} has several columns of classes: {some(declared)}. Choose one with --label-column.")
    chosen = chosen or by_title(lists, (*_LABEL_TITLES, "tags")) or next((x for x in lists if x in class_labels), None)
    titled = [name for name in schema.names if title(name) in _LABEL_TITLES]
    return chosen, [name for name in declared or titled if name != chosen]


def number_columns(schema: Any, asked: str | None, file: Tree) -> list[str]:
    """Returns the columns that --regression learns: those that were named, or the one called `label` or `target`."""
    noted = features(schema)
    usable = [x.name for x in schema if _holds_numbers(x.type) and noted.get(x.name, {}).get("_type") != "ClassLabel"]
    if not asked:
        return list(filter(None, [unasked_column(usable, str(file)) or by_title(usable, ["y"])]))
    chosen = []
    for name in asked_columns(asked, schema.names):
        column = _asked_for(name, schema.names)
        if column is None or column not in usable:
            raise InputError(f"--label-column {name} is not one of {file}'s columns of numbers: {some(usable, 8)}.")
        chosen.append(column)
    return chosen


def _holds_numbers(kind: Any) -> bool:
    """Returns whether a column has numbers, lists of them, or text that may spell them."""
    from pyarrow import types

    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        kind = kind.value_type
    tests = types.is_integer, types.is_floating, types.is_decimal, types.is_string, types.is_large_string
    return any(is_kind(kind) for is_kind in tests)


def _asked_for(asked: str, columns: list[str]) -> str | None:
    if asked.isdecimal() and 1 <= int(asked) <= len(columns):
        return columns[int(asked) - 1]
    return asked if asked in columns else by_title(columns, [title(asked)])


def _holds_a_label(kind: Any) -> bool:
    from pyarrow import types

    tests = types.is_integer, types.is_string, types.is_large_string, types.is_boolean, types.is_dictionary
    return any(is_kind(kind) for is_kind in tests)


def _holds_a_list_of_labels(kind: Any) -> bool:
    from pyarrow import types

    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return bool(is_list and (_holds_a_label(kind.value_type) or types.is_floating(kind.value_type)))
