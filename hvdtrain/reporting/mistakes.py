"""Stores the images that a validation got wrong: all of them in a table, and the worst as thumbnails and heat maps."""

import base64
import contextlib
import io
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from hvdtrain.data.targets.findings import Mistake
from hvdtrain.system import files, heartbeat
from hvdtrain.system.csv_files import write_csv

TABLE, WORST = "mistakes.csv", "mistakes.json"
THUMBNAILS, _SIDE = 24, 160


class Images(Protocol):
    def unique_name(self, index: int) -> str: ...

    def thumbnail(self, index: int, side: int) -> Any: ...


@heartbeat.doing("working", "writing the mistakes")
def write(folder: Path, wrong: Sequence[Mistake], images: Images, classes: Sequence[str]) -> None:
    def rows(some: Sequence[Mistake]) -> Iterator[tuple[str, str, str, float]]:
        for row, truths, answers, confidence in some:
            truth, answer = ("|".join(classes[n] if n < len(classes) else str(n) for n in x) for x in (truths, answers))
            yield images.unique_name(row), truth, answer, round(confidence, 6)

    header = ("file", "class", "answer", "confidence")
    write_csv(folder / TABLE, itertools.chain([header], rows(wrong)))
    worst = [
        dict(zip(header, cells, strict=True)) | {"thumbnail": thumbnail(images, one.row)}
        for one, cells in zip(wrong, rows(wrong[:THUMBNAILS]), strict=False)
    ]
    files.write_text(folder / WORST, json.dumps({"format_version": 1, "count": len(wrong), "worst": worst}))


def thumbnail(images: Images, row: int) -> str:
    """Returns a small JPEG of an image in base64, or an empty string if that fails, which must not end a run."""
    with contextlib.suppress(Exception):
        if image := images.thumbnail(row, _SIDE):
            return _as_text(image)
    return ""


def _as_text(image: Any) -> str:
    image.info.clear()
    image.save(content := io.BytesIO(), "JPEG", quality=80)
    return base64.b64encode(content.getvalue()).decode()


def add_heat_maps(folder: Path, pictures: Mapping[str, Any]) -> None:
    """Stores each picture beside the thumbnail of the mistake whose file it is named after."""
    content = json.loads((folder / WORST).read_bytes())
    for one in content["worst"]:
        if picture := pictures.get(one["file"]):
            picture.thumbnail((_SIDE, _SIDE))
            one["heatmap"] = _as_text(picture)
    files.write_text(folder / WORST, json.dumps(content))


def read(folder: Path) -> tuple[int, list[dict[str, Any]]]:
    """Returns how many images the stored validation got wrong, and the worst of them with their thumbnails."""
    content = json.loads((folder / WORST).read_bytes())
    texts = ("file", "class", "answer", "thumbnail")
    worst: list[dict[str, Any]] = []
    for one in content["worst"]:
        confidence = None if one["confidence"] is None else float(one["confidence"])  # a number has none
        others = {"confidence": confidence, "heatmap": str(one.get("heatmap", ""))}
        worst.append({key: str(one[key]) for key in texts} | others)
    return int(content["count"]), worst
