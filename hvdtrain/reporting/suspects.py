"""Stores the training images whose labels are most likely wrong: a table, and the worst as thumbnails."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hvdtrain.reporting.mistakes import THUMBNAILS, Images, thumbnail
from hvdtrain.system import files, heartbeat
from hvdtrain.system.csv_files import write_csv

TABLE, WORST = "suspect-labels.csv", "suspect-labels.json"
MOST_ROWS = 100_000
_HEADER = ("file", "class", "suggested", "score")


class Suspect(NamedTuple):
    row: int  # in the training split
    file: str
    label: str
    suggested: str
    score: float
    is_at_hand: bool  # whether the image can be read for a thumbnail without a large download


@heartbeat.doing("working", "writing the suspect labels")
def write(folder: Path, suspects: Sequence[Suspect], images: Images, doubted: int) -> None:
    """Writes the suspects, which have the worst first. `doubted` counts all images with a score above 0."""

    def cells(one: Suspect) -> tuple[str, str, str, float]:
        return one.file, one.label, one.suggested, round(one.score, 6)

    write_csv(folder / TABLE, itertools.chain([_HEADER], map(cells, suspects)))
    shown = [one for one in suspects[:THUMBNAILS] if one.score > 0]
    worst = [
        dict(zip(_HEADER, cells(one), strict=True))
        | {"thumbnail": thumbnail(images, one.row) if one.is_at_hand else ""}
        for one in shown
    ]
    files.write_text(folder / WORST, json.dumps({"format_version": 1, "count": doubted, "worst": worst}))


def read(folder: Path) -> list[dict[str, Any]]:
    """Returns the worst suspects with their thumbnails."""
    worst, texts = json.loads((folder / WORST).read_bytes())["worst"], ("file", "class", "suggested", "thumbnail")
    return [{key: str(one[key]) for key in texts} | {"score": float(one["score"])} for one in worst]
