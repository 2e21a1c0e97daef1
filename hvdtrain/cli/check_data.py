"""hvdtrain check-data"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from hvdtrain.cli.parsing import DATA_SETTINGS, Parser
from hvdtrain.config.schema import given, layered
from hvdtrain.errors import InputError
from hvdtrain.system.address import require_local

_SETTINGS = ("test_dir", *DATA_SETTINGS, "image_size", "min_crop_area")


def main(words: Sequence[str]) -> int:
    parser = Parser("check-data", "Exits with 1 if an image is unreadable.")
    parser.usage = "%(prog)s PATH [options]"
    either = parser.add_mutually_exclusive_group()
    either.add_argument("folder", nargs="?", metavar="PATH", help="anything that training's --data takes")
    either.add_argument("--data", default=argparse.SUPPRESS, metavar="PATH", help="the same as PATH")
    sheet = Path("contact-sheet.png")
    parser.add_argument("--sheet", type=Path, default=sheet, metavar="FILE", help=f"augmented samples ({sheet})")
    config, options = parser.parse_settings(words, _SETTINGS)
    from PIL import Image

    from hvdtrain.cli.data_tools import opened
    from hvdtrain.data.tools.check import check
    from hvdtrain.storage import remote_tree

    require_local(sheet := options["sheet"], "--sheet")
    if not (sheet.parent.is_dir() and sheet.suffix.lower() in Image.registered_extensions()):  # ahead of the long read
        raise InputError(f"Cannot write the contact sheet {sheet}. Give --sheet FILE.png, in a folder that exists.")
    remote_tree.begin(config.cache_size)
    with opened(layered([given(config), {"data": options["folder"], "skip_unreadable": True}])) as (data, processes):
        return 1 if check(data, sheet, processes) else 0
