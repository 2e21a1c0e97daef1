"""The `hvdtrain pack` command, which writes a data set as shards that are quick to load."""

from collections.abc import Sequence
from pathlib import Path

from hvdtrain.cli.parsing import DATA_SETTINGS, Parser, whole_number
from hvdtrain.config.schema import given, layered, part
from hvdtrain.errors import InputError
from hvdtrain.system.address import require_local

_SETTINGS = (*DATA_SETTINGS, "stored_bands", "bands", "max_unreadable", "skip_unreadable")


def main(words: Sequence[str]) -> int:
    parser = Parser("pack", "If it is stopped, the same command goes on from the last whole shard.")
    parser.usage = "%(prog)s SRC DST [options]"
    parser.add_argument("source", metavar="SRC", help="anything that --data takes")
    parser.add_argument("destination", metavar="DST", type=Path, help="a new folder")
    text = "the short side of training images; the others are kept as they are (256)"
    parser.add_argument("--size", type=whole_number(1, 65_500), default=256, metavar="PX", help=text)
    encoding = parser.add_mutually_exclusive_group()
    encoding.add_argument("--quality", type=whole_number(1, 100), default=90, metavar="N", help="of the JPEGs (90)")
    encoding.add_argument("--raw", action="store_true", help="store pixels: faster to load, about 9 times as large")
    config, options = parser.parse_settings(words, _SETTINGS)
    from hvdtrain.cli.data_tools import opened
    from hvdtrain.data.discovery.layout import DataSettings
    from hvdtrain.data.layouts.detect import detect
    from hvdtrain.data.tools.pack import pack
    from hvdtrain.storage.access import Storage

    require_local(options["destination"], "The pack's folder")
    if options["destination"].resolve().is_relative_to(Path(options["source"]).resolve()):
        raise InputError(f"{options['destination']} is inside {options['source']}. Pack into a folder beside it.")
    config = layered(
        [given(config), {"data": options["source"], "image_size": 1, "small_images": False, "resize_mode": "crop"}]
    )
    storage = Storage(config.cache_size)
    if detect(part(config, DataSettings), storage).pixels.array_shape:
        raise InputError(f"{config.data} is small and is read into memory, so a pack would gain nothing.")
    size, quality = options["size"], None if options["raw"] else options["quality"]
    with opened(config, storage, may_overlap=True) as (data, processes):
        pack(data, options["destination"], size, quality, processes=processes, max_unreadable=config.max_unreadable)
    return 0
