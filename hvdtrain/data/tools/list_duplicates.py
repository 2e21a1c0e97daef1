"""`check-data`'s search for near-duplicates, and the table that --duplicates writes."""

import codecs
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hvdtrain.data.duplicates.search import search
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.manifest import Part
from hvdtrain.data.split import Data
from hvdtrain.system import files
from hvdtrain.system.csv_files import writing_csv
from hvdtrain.system.outputs import Output, beginning

_FLAG = "--duplicates"
_HEADER = b'"file","other"\n'


class Pair(NamedTuple):
    """Two near-duplicates. If they are in different splits, `file` is the one that is scored."""

    file: str
    other: str
    joins_splits: bool


def output(path: Path) -> Output:
    return Output(path, _FLAG, "a table of near-duplicates", _has_our_header, is_often_edited=True)


def _has_our_header(path: Path) -> bool:
    return beginning(path).removeprefix(codecs.BOM_UTF8).startswith(_HEADER)


def find(data: Data[ImageSplit]) -> list[Pair]:
    """Returns the pairs within and between all splits, the closest first. Images are named as in a manifest."""
    parts = {title: Part(split.source, split.rows) for title, split in data.splits.items()}
    pairs = np.sort(search(list(parts.values())).within(*parts.values()))
    names, titles = list[str](), list[str]()
    for title, part in parts.items():
        of_source = list(part.source.unique_names())
        names += [of_source[row] for row in part.all_rows.tolist()]
        titles += [title] * len(part.all_rows)
    return [Pair(names[later], names[first], titles[later] != titles[first]) for first, later in pairs.tolist()]


def write(pairs: list[Pair], data: Data[ImageSplit], path: Path) -> None:
    table = output(path)
    table.require_free(name for split in data.splits.values() for name in split.source.tables)
    with files.writing(path, _FLAG), writing_csv(table.target.parent, table.writing) as add:
        add(["file", "other"])
        for pair in pairs:
            add([pair.file, pair.other])
