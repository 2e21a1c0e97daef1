"""The flags of `hvdtrain train --dry-run`, which checks and times a run without training it."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from hvdtrain.cli.parsing import Parser, whole_number
from hvdtrain.cluster import launcher
from hvdtrain.config import TrainConfig
from hvdtrain.errors import InputError
from hvdtrain.system import limits

_OF_A_FORECAST = ("workers_per_host", "bandwidth", "calibration")
_workers = whole_number(1, limits.FORECAST_WORKERS)


def add_flags(parser: Parser, words: Sequence[str]) -> None:
    """Adds the dry run's flags to the parser.

    Other scripts call their loaders --workers. So it stands for --forecast-workers only in a dry run, and only if the
    command line is not such a script's and has no --forecast-workers.
    """
    flags = {word.partition("=")[0] for word in words}
    is_shown = not flags.isdisjoint({"--help-all", "--dry-run"})

    def add(flag: str, text: str, **more: Any) -> None:
        parser.add_argument(flag, help=text if is_shown else argparse.SUPPRESS, **more)

    parser.add_argument("--dry-run", action="store_true", help="check and time the run; with --workers N, on N workers")
    if is_shown and "--forecast-workers" not in flags:
        add("--workers", "with --dry-run: forecast the run on so many workers", metavar="N")
    add("--forecast-workers", "the same, also where --workers means a script's loaders", type=_workers, metavar="N")
    add("--workers-per-host", "how many share a host like this one (its GPUs, or cores)", type=_workers, metavar="N")
    add("--bandwidth", "of their network, such as 25Gbit/s (100 for GPUs, else 10)", type=_bandwidth, metavar="RATE")
    add("--calibration", "what `hvdtrain calibrate` wrote on their cluster", metavar="FILE")


def _bandwidth(text: str) -> float:
    """Parses a network speed such as "25Gbit/s" into bytes per second. A bare number is in Gbit/s."""
    typed = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(?:([MGT])(bits?|b|bytes?|)(?:/s|ps|E)?)?", text.strip(), re.IGNORECASE)
    is_unclear = typed and typed[3] == "b" and typed[2].islower() and not text.endswith("ps")  # gb/s may be bytes
    if not typed or is_unclear or not 0 < float(typed[1]) < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} should be a rate such as 25Gbit/s or 3GB/s")
    unit = typed[3] or ""
    per_byte = 1 if unit == "B" or unit.lower().startswith("byte") else 8
    return float(typed[1]) * 1000 ** (2 + "MGT".index((typed[2] or "G").upper())) / per_byte


def settle_flags(options: dict[str, Any]) -> None:
    """Puts the forecast's number of workers under "workers", and refuses a forecast's flags where there is none."""
    try:
        typed = options.get("workers")
        options["workers"] = options["forecast_workers"] if typed is None else _workers(typed)
    except argparse.ArgumentTypeError as error:
        raise InputError(f"--workers: {error}. See hvdtrain train --help.") from None
    if options["workers"] and not options["dry_run"]:
        raise InputError("--forecast-workers is for a forecast. Add --dry-run.")
    if options["workers"] and launcher.size() > 1:
        raise InputError(
            "--dry-run --workers N is a forecast from one process, so run it without a launcher. "
            "For the loading processes, use --loader-workers."
        )
    for name in _OF_A_FORECAST:
        if options[name] is not None and not options["workers"]:
            remedy = "--forecast-workers N" if options["dry_run"] else "--dry-run --workers N"
            raise InputError(f"--{name.replace('_', '-')} is for a forecast. Add {remedy}.")


def run(config: TrainConfig, options: dict[str, Any]) -> None:
    from hvdtrain.forecast import calibration
    from hvdtrain.forecast.dry_run import dry_run
    from hvdtrain.forecast.estimate import Target

    known = None if options["calibration"] is None else calibration.read(options["calibration"])
    dry_run(config, Target(options["workers"], options["workers_per_host"], options["bandwidth"], known))
