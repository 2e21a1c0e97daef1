"""CSV files in which text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hvdtrain.system import files


def _inert(cell: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula."""
    is_risky = isinstance(cell, str) and re.match(r"[\t\r]|\s*[=+\-@]", cell)
    return f"'{cell}" if is_risky else cell


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    table = io.StringIO()
    # Quoted, so that a spreadsheet that splits at semicolons or tabs finds no formula inside a name.
    csv.writer(table, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in rows)
    # Excel needs the mark to read UTF-8. Other readers may trip over it, so it is there only when needed.
    files.write_text(path, table.getvalue() if table.getvalue().isascii() else "\ufeff" + table.getvalue())
