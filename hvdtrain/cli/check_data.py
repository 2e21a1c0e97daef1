"""hvdtrain check-data"""

from collections.abc import Sequence
from pathlib import Path

from hvdtrain.cli.parsing import Parser
from hvdtrain.config.schema import given, layered

_SETTINGS = (
    *("data", "train_dir", "val_dir", "train_labels", "val_labels", "classes", "hold_out", "exif_rotate"),
    *("image_size", "min_crop_area", "loader_workers"),
)


def main(words: Sequence[str]) -> int:
    parser = Parser("check-data", "Exits with 1 if an image is unreadable.")
    parser.add_argument("folder", nargs="?", metavar="PATH", help="the same as --data")
    sheet = Path("contact-sheet.png")
    parser.add_argument("--sheet", type=Path, default=sheet, metavar="FILE", help=f"augmented samples ({sheet})")
    config, options = parser.parse_settings(words, _SETTINGS)
    from hvdtrain.cli.data_tools import open_and_describe
    from hvdtrain.data.tools.check import check

    data, processes = open_and_describe(layered([given(config), {"data": options["folder"], "skip_unreadable": True}]))
    return 1 if check(data, options["sheet"], processes) else 0
