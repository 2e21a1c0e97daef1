"""The `hvdtrain check-data` command, which shows how a data set is read and looks for faults in it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hvdtrain.cli.parsing import DATA_SETTINGS, Parser, settings_of
from hvdtrain.config.inputs import input_paths
from hvdtrain.config.schema import TrainConfig, given, layered
from hvdtrain.errors import InputError
from hvdtrain.system.address import require_local
from hvdtrain.system.files import is_same
from hvdtrain.system.terminal import say

_SETTINGS = ("test_dir", *DATA_SETTINGS, "near_duplicates", "recipe", "image_size")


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
    of_the_run = [name for name in settings_of("train") if name not in ("data", *_SETTINGS)]
    config, options = parser.parse_settings(words, _SETTINGS, unlisted=of_the_run)
    from PIL import Image

    from hvdtrain.cli.data_tools import opened
    from hvdtrain.data.tools import list_duplicates, write_manifest
    from hvdtrain.data.tools.check import check
    from hvdtrain.storage.access import Storage

    require_local(sheet := options["sheet"], "--sheet")
    if not (sheet.parent.is_dir() and sheet.suffix.lower() in Image.registered_extensions()):  # ahead of the long read
        raise InputError(f"Cannot write the contact sheet {sheet}. Give --sheet FILE.png, in a folder that exists.")
    if manifest := options["manifest"]:
        if manifest.suffix.lower() != ".csv":
            raise InputError(f"--manifest {manifest} should end in .csv.")
        write_manifest.output(manifest).require_free(input_paths(config))
    if table := options["duplicates"]:
        _require_usable(table, manifest, config)
        list_duplicates.output(table).require_free(input_paths(config))
    config = layered([given(config), {"data": options["folder"], "skip_unreadable": True}])
    with opened(config, Storage(config.cache_size)) as (data, processes):
        if manifest:
            say(f"Wrote {' and '.join(map(str, write_manifest.write(data, manifest, config.data)))}")
        pairs = None if config.near_duplicates is False else list_duplicates.find(data)
        if table:
            list_duplicates.write(pairs or [], data, table)
            say(f"Wrote {table}")
        return 1 if check(data, sheet, processes, pairs) else 0


def _require_usable(table: Path, manifest: Path | None, config: TrainConfig) -> None:
    require_local(table, "--duplicates")
    if table.suffix.lower() != ".csv":
        raise InputError(f"--duplicates {table} should end in .csv.")
    if manifest and is_same(manifest, table):
        raise InputError(f"--duplicates and --manifest both name {table}. Give each its own file.")
    if config.near_duplicates is False:
        raise InputError("--duplicates lists what --no-near-duplicates rules out. Leave out one of them.")
