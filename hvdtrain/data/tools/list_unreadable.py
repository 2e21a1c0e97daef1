"""The table of unreadable images that `check-data --unreadable` writes."""

import codecs
from pathlib import Path

from hvdtrain.data.images import ImageSplit
from hvdtrain.data.split import Data
from hvdtrain.data.unreadable import name_and_reason
from hvdtrain.system import files
from hvdtrain.system.csv_files import writing_csv
from hvdtrain.system.outputs import Output, beginning

_FLAG = "--unreadable"
_HEADER = b'"file","reason"\n'


def output(path: Path) -> Output:
    return Output(path, _FLAG, "a table of unreadable images", _has_our_header, is_often_edited=True)


def _has_our_header(path: Path) -> bool:
    return beginning(path).removeprefix(codecs.BOM_UTF8).startswith(_HEADER)


def write(problems: list[str], data: Data[ImageSplit], path: Path) -> None:
    table = output(path)
    table.require_free(name for split in data.splits.values() for name in split.source.tables)
    with files.writing(path, _FLAG), writing_csv(table.target.parent, table.writing) as add:
        add(["file", "reason"])
        for problem in problems:
            add(name_and_reason(problem))
