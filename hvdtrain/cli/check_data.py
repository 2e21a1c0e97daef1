"""The `hvdtrain check-data` command, which shows how a data set is read and looks for faults in it."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hvdtrain.cli.parsing import DATA_SETTINGS, Parser, settings_of
from hvdtrain.config.inputs import input_paths
from hvdtrain.config.schema import given, layered
from hvdtrain.errors import InputError
from hvdtrain.system.address import require_local
from hvdtrain.system.terminal import say

_SETTINGS = ("test_dir", *DATA_SETTINGS, "recipe", "image_size")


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
    of_the_run = [name for name in settings_of("train") if name not in ("data", *_SETTINGS)]
    config, options = parser.parse_settings(words, _SETTINGS, unlisted=of_the_run)
    from PIL import Image

    from hvdtrain.cli.data_tools import opened
    from hvdtrain.data.tools import write_manifest
    from hvdtrain.data.tools.check import check
    from hvdtrain.storage.access import Storage

    require_local(sheet := options["sheet"], "--sheet")
    if not (sheet.parent.is_dir() and sheet.suffix.lower() in Image.registered_extensions()):  # ahead of the long read
        raise InputError(f"Cannot write the contact sheet {sheet}. Give --sheet FILE.png, in a folder that exists.")
    if manifest := options["manifest"]:
        if manifest.suffix.lower() != ".csv":
            raise InputError(f"--manifest {manifest} should end in .csv.")
        write_manifest.output(manifest).require_free(input_paths(config))
    config = layered([given(config), {"data": options["folder"], "skip_unreadable": True}])
    with opened(config, Storage(config.cache_size)) as (data, processes):
        if manifest:
            say(f"Wrote {' and '.join(map(str, write_manifest.write(data, manifest, config.data)))}")
        return 1 if check(data, sheet, processes) else 0
