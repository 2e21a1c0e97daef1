"""The `hvdtrain check-data` command, which shows how a data set is read and looks for faults in it."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

from hvdtrain.cli.parsing import DATA_SETTINGS, Parser, settings_of
from hvdtrain.config.inputs import input_paths
from hvdtrain.config.schema import TrainConfig, given, layered
from hvdtrain.errors import InputError
from hvdtrain.system.address import require_local
from hvdtrain.system.files import is_same
from hvdtrain.system.terminal import say
from hvdtrain.system.text import quoted

_SETTINGS = ("test_dir", *DATA_SETTINGS, "near_duplicates", "recipe", "image_size")
_TABLES = ("manifest", "duplicates", "unreadable")


def main(words: Sequence[str]) -> int:
    parser = Parser("check-data", "It takes the other flags of a run too. Exits with 1 if an image is unreadable.")
    parser.usage = "%(prog)s PATH [options]"
    either = parser.add_mutually_exclusive_group()
    either.add_argument("folder", nargs="?", metavar="PATH", help="anything that training's --data takes")
    either.add_argument("--data", default=argparse.SUPPRESS, metavar="PATH", help="the same as PATH")
    sheet = Path("contact-sheet.png")
    parser.add_argument("--sheet", type=Path, default=sheet, metavar="FILE", help=f"augmented samples ({sheet})")
    text = "write each image's file, label, split and group to a CSV file, which --data takes back"
    parser.add_argument("--manifest", type=Path, metavar="FILE", help=text)
    text = "write each pair of near-duplicates to a CSV file, as `file` and `other`"
    parser.add_argument("--duplicates", type=Path, metavar="FILE", help=text)
    text = "write each unreadable image to a CSV file, as `file` and `reason`"
    parser.add_argument("--unreadable", type=Path, metavar="FILE", help=text)
    of_the_run = [name for name in settings_of("train") if name not in ("data", *_SETTINGS)]
    config, options = parser.parse_settings(words, _SETTINGS, unlisted=of_the_run)
    from PIL import Image

    from hvdtrain.cli.data_tools import opened
    from hvdtrain.data.tools import list_duplicates, write_manifest
    from hvdtrain.data.tools.check import check
    from hvdtrain.data.tools.result_tables import DUPLICATES, UNREADABLE
    from hvdtrain.data.unreadable import name_and_reason
    from hvdtrain.storage.access import Storage

    require_local(sheet := options["sheet"], "--sheet")
    if not (sheet.parent.is_dir() and sheet.suffix.lower() in Image.registered_extensions()):  # ahead of the long read
        raise InputError(f"Cannot write the contact sheet {sheet}. Give --sheet FILE.png, in a folder that exists.")
    manifest, duplicates, unreadable = (options[name] for name in _TABLES)
    _require_usable({f"--{name}": options[name] for name in _TABLES if options[name]}, config)
    outputs = ((manifest, write_manifest.output), (duplicates, DUPLICATES.output), (unreadable, UNREADABLE.output))
    for table, output in outputs:
        if table:
            output(table).require_free(input_paths(config))
    config = layered([given(config), {"data": options["folder"], "skip_unreadable": True}])
    with opened(config, Storage(config.cache_size)) as (data, processes):
        if manifest:
            say(f"Wrote {' and '.join(map(quoted, write_manifest.write(data, manifest, config.data)))}")
        pairs = None if config.near_duplicates is False else list_duplicates.find(data)
        if duplicates:
            DUPLICATES.write(((pair.file, pair.other) for pair in pairs or ()), data, duplicates)
            say(f"Wrote {quoted(duplicates)}")
        problems = check(data, sheet, processes, pairs)
        if unreadable:
            UNREADABLE.write(map(name_and_reason, problems), data, unreadable)
            say(f"Wrote {quoted(unreadable)}")
        return 1 if problems else 0


def _require_usable(tables: dict[str, Path], config: TrainConfig) -> None:
    """Checks the files that the tables are to be written to, which are given by their flags."""
    for flag, table in tables.items():
        require_local(table, flag)
        if table.suffix.lower() != ".csv":
            raise InputError(f"{flag} {table} should end in .csv.")
    for first, second in itertools.combinations(tables, 2):
        if is_same(tables[first], tables[second]):
            raise InputError(f"{second} and {first} both name {tables[second]}. Give each its own file.")
    if "--duplicates" in tables and config.near_duplicates is False:
        raise InputError("--duplicates lists what --no-near-duplicates rules out. Leave out one of them.")
