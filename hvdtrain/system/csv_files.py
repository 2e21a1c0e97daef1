"""Writes CSV files that a spreadsheet opens safely, without running any cell as a formula."""

import codecs
import contextlib
import csv
import io
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from hvdtrain.system import files


def _inert(cell: Any) -> Any:
    """Puts an apostrophe before a cell that begins like a formula, which a spreadsheet would otherwise run."""
    is_risky = isinstance(cell, str) and re.match(r"[\t\r]|\s*[=+\-@]", cell)
    return f"'{cell}" if is_risky else cell


def original_text(cell: str) -> str:
    """Undoes what `writing_csv` does to a cell that looks like a formula, and to bytes of a name that are no text."""
    if cell.startswith("'") and _inert(cell[1:]) == cell:
        cell = cell[1:]
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda byte: chr(int(byte[1], 16)), cell) if "\\u" in cell else cell


@contextlib.contextmanager
def writing_csv(
    folder: Path, open_table: Callable[[], contextlib.AbstractContextManager[BinaryIO]]
) -> Iterator[Callable[[Sequence[Any]], None]]:
    """Yields a function that adds a CSV row. Rows go to a temporary file in `folder` until the block ends."""
    with tempfile.TemporaryFile(dir=folder) as body:
        line, is_ascii = io.StringIO(), True
        # Quoted, so that a spreadsheet that splits at semicolons or tabs finds no formula inside a name.
        writer = csv.writer(line, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)

        def add(row: Sequence[Any]) -> None:
            nonlocal is_ascii
            line.truncate(line.seek(0))
            writer.writerow(map(_inert, row))
            is_ascii &= line.getvalue().isascii()
            body.write(line.getvalue().encode(errors="backslashreplace"))

        yield add
        with open_table() as file:
            # Excel needs the mark to read UTF-8. Other readers may trip over it, so it is there only when needed.
            file.write(b"" if is_ascii else codecs.BOM_UTF8)
            body.seek(0)
            shutil.copyfileobj(body, file)


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    with writing_csv(path.parent, lambda: files.replacing(path)) as add:
        for row in rows:
            add(row)
