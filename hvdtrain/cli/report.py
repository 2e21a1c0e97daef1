"""The `hvdtrain report` command, which draws one or more runs on an HTML page."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from hvdtrain.cli.parsing import Parser, require_alone
from hvdtrain.system.address import is_address, public
from hvdtrain.system.terminal import say_lines
from hvdtrain.system.text import quoted


def _copy_of_logs(address: str, folder: Path) -> Path:
    from hvdtrain.run.remote_logs import copy_of_logs  # only now, since a run on a disk needs no store

    return copy_of_logs(address, folder)


def main(words: Sequence[str]) -> int:
    parser = Parser("report", "It also works on a run that is still going.")
    parser.usage = "%(prog)s RUN... [options]"
    parser.add_argument("runs", nargs="+", type=public, metavar="RUN", help="a run's folder or address")
    text = "report.html, in the run's folder if there is one run"
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help=text)
    options = parser.parse(words)
    require_alone()
    from hvdtrain.reporting.page import write

    runs = options["runs"]
    path = options["output"] or Path(runs[0] if len(runs) == 1 and not is_address(runs[0]) else "", "report.html")
    with tempfile.TemporaryDirectory() as scratch:
        folders = [
            _copy_of_logs(run, Path(scratch, str(n))) if is_address(run) else Path(run) for n, run in enumerate(runs)
        ]
        lines = write(
            folders, path, {folder: run for folder, run in zip(folders, runs, strict=True) if is_address(run)}
        )
    say_lines([*lines, f"Wrote {quoted(path)}"])
    return 0
