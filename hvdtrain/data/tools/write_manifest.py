"""`check-data --manifest`: writes down how the data was read, as a file that --data takes back."""

import codecs
import heapq
import json
import os
from collections.abc import Iterator
from pathlib import Path

from hvdtrain.data.formats.groups import NO_GROUP
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.split import Data
from hvdtrain.data.tables import cells, manifest_table, tags
from hvdtrain.data.tables.manifest_table import COLUMNS, Notes
from hvdtrain.system import files, heartbeat
from hvdtrain.system.csv_files import writing_csv
from hvdtrain.system.outputs import Output, beginning
from hvdtrain.system.text import is_number

_FLAG = "--manifest"
_HEADER = ",".join(f'"{column}"' for column in COLUMNS).encode() + b"\n"


def output(path: Path) -> Output:
    return Output(path, _FLAG, "a manifest", _has_our_header, is_often_edited=True)


def _has_our_header(path: Path) -> bool:
    """A spreadsheet drops the quotes around the titles, so a manifest that was edited in one is not replaced."""
    return beginning(path).removeprefix(codecs.BOM_UTF8).startswith(_HEADER)


def _notes_output(manifest: Path) -> Output:
    def is_notes(path: Path) -> bool:
        return json.loads(path.read_bytes()).keys() | {"regression"} == {"format_version", *Notes._fields}

    return Output(manifest.with_name(manifest_table.notes_name(manifest.name)), _FLAG, "a manifest's notes", is_notes)


@heartbeat.doing("working", "writing the manifest")
def write(data: Data[ImageSplit], path: Path, data_folder: str | None) -> list[Path]:
    """Returns the files that it wrote: the manifest, and its notes if it needs any."""
    splits = {name: split for name, split in (("train", data.train), ("val", data.val), ("test", data.test)) if split}
    manifest, notes_output, notes = output(path), _notes_output(path), _notes(data)
    manifest.require_free(table for split in splits.values() for table in split.source.tables)
    needs_notes = notes_output.path.exists() or not _are_plain(notes)
    if needs_notes:
        notes_output.require_free()
    # A manifest that lies in the data's own folder has relative paths, so that the two can be moved together.
    is_inside = data_folder is not None and files.is_same(path.absolute().parent, data_folder)
    prefix = os.path.join(os.path.abspath(data_folder), "") if data_folder and is_inside else ""
    with files.writing(path, _FLAG), writing_csv(manifest.target.parent, manifest.writing) as add:
        add(COLUMNS)
        for source in dict.fromkeys(split.source for split in splits.values()):
            own = (_rows(name, split, notes) for name, split in splits.items() if split.source is source)
            for _, file, *rest in heapq.merge(*own):  # in the source's order, so that shards stay whole
                add([file.removeprefix(prefix), *rest])
                heartbeat.beat()
    if needs_notes:
        notes_output.write_text(notes.as_json())
    return [path, notes_output.path] if needs_notes else [path]


def _notes(data: Data[ImageSplit]) -> Notes:
    splits, count = list(data.splits.values()), len(data.classes)
    counts = splits[0].class_counts(count)
    unused = [name for index, name in enumerate(data.classes) if not counts[index]]
    return Notes(tuple(data.classes), tuple(unused), **splits[0].encoding.settings)


def _are_plain(notes: Notes) -> bool:
    """Returns whether the labels alone would give these same classes, in this order and without a question."""
    names = list(notes.classes)
    is_sorted = names == sorted(set(names), key=int if all(map(is_number, names)) else str)
    would_be_asked = cells.two_spellings(names) or tags.doubt(names, "")
    return is_sorted and not (notes.unused or notes.multi_label or notes.regression or would_be_asked)


def _rows(name: str, split: ImageSplit, notes: Notes) -> Iterator[tuple[int, str, str | float, str, str]]:
    """Yields each image's row in its source, and then its four cells."""
    names, groups = list(split.source.unique_names()), split.source.groups()
    spelling = list(map(str, range(len(notes.classes)))) if notes.labels_are_places else notes.classes
    labels: dict[int, str | float] = {}
    for index, code in enumerate(split.targets().tolist()):
        if code not in labels:
            values = split.encoding.values_of(code)
            cell = manifest_table.label_cell(split.encoding.spelt(values, spelling), multi_label=notes.multi_label)
            labels[code] = values[0] if notes.regression and len(values) == 1 else cell  # a number is not quoted
        row = split.row(index)
        group = groups.of_images[row] if groups else NO_GROUP
        yield row, names[row], labels[code], name, groups.names[group] if groups and group != NO_GROUP else ""
