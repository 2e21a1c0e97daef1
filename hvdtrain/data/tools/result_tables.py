"""The CSV tables that `check-data --duplicates` and `check-data --unreadable` write."""

import codecs
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hvdtrain.data.images import ImageSplit
from hvdtrain.data.split import Data
from hvdtrain.system import files
from hvdtrain.system.csv_files import writing_csv
from hvdtrain.system.outputs import Output, beginning


class ResultTable(NamedTuple):
    """One kind of table. It replaces only an earlier table with the same header."""

    flag: str
    kind: str  # for messages
    header: tuple[str, ...]

    def output(self, path: Path) -> Output:
        return Output(path, self.flag, self.kind, self._has_our_header, is_often_edited=True)

    def _has_our_header(self, path: Path) -> bool:
        line = ",".join(f'"{title}"' for title in self.header) + "\n"
        return beginning(path).removeprefix(codecs.BOM_UTF8).startswith(line.encode())

    def write(self, rows: Iterable[Sequence[str]], data: Data[ImageSplit], path: Path) -> None:
        """Writes the header and the rows, unless the path is one of the data's own label files."""
        output = self.output(path)
        output.require_free(name for split in data.splits.values() for name in split.source.tables)
        with files.writing(path, self.flag), writing_csv(output.target.parent, output.writing) as add:
            add(self.header)
            for row in rows:
                add(row)


DUPLICATES = ResultTable("--duplicates", "a table of near-duplicates", ("file", "other"))
UNREADABLE = ResultTable("--unreadable", "a table of unreadable images", ("file", "reason"))
