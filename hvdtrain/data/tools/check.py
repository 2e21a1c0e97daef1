"""`hvdtrain check-data`: decodes every image, and reports what would hurt a run."""

import contextlib
import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.data.formats.groups import NO_GROUP
from hvdtrain.data.images import ImageSplit, ImageWork
from hvdtrain.data.loading.loader import Loader
from hvdtrain.data.shapes import OBLONG, is_oblong
from hvdtrain.data.split import Data
from hvdtrain.data.targets.regression import Regression
from hvdtrain.data.tools.list_duplicates import Pair
from hvdtrain.data.unreadable import MOST_NAMED, by_fault
from hvdtrain.errors import InputError
from hvdtrain.plan import randomness
from hvdtrain.plan.steps import BatchRequest, validation_requests
from hvdtrain.system import heartbeat
from hvdtrain.system.outputs import Output
from hvdtrain.system.terminal import progress, say, say_lines
from hvdtrain.system.text import printable, quoted, some

_IMBALANCED = 3  # times as many images in the largest class as in the smallest
_COLUMNS, _ROWS, _TILE, _CAPTION = 8, 6, 144, 16


class _Seen(NamedTuple):
    digest: bytes = b""  # of the pixels, so that a renamed or re-tagged copy is found too
    shape: tuple[int, int] = (0, 0)
    is_turned: bool = False
    problem: str = ""


class _Inspector(ImageWork):
    def load(self, request: BatchRequest) -> list[_Seen]:
        return [self._inspect(index) for index in request.indices.tolist()]

    def _inspect(self, index: int) -> _Seen:
        try:
            pixels = self.split.read(index)[0].pixels()
            is_turned = self.split.source.is_turned(self.split.row(index))
        except Unreadable as reason:
            return _Seen(problem=f"{self.split.name(index)}: {reason}")
        digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).digest()[:12]
        return _Seen(digest, pixels.shape[:2], is_turned)


@heartbeat.doing("working", "checking the data")
def check(data: Data[ImageSplit], sheet: Path, processes: int, near_duplicates: list[Pair] | None = None) -> list[str]:
    """Decodes every image and prints what it has found. Returns the name and the reason of each unreadable image."""
    splits, output = data.splits, Output(sheet, "--sheet", "a contact sheet", _is_sheet)
    image_files = (split.name(index) for split in splits.values() for index in range(len(split)))
    output.require_free(image_files if sheet.exists() else ())
    inspectors = {name: _Inspector(split) for name, split in splits.items()}
    seen: dict[str, list[_Seen]] = {name: [] for name in splits}
    with contextlib.closing(Loader(list(inspectors.values()), processes)) as loader:
        for name, inspector in inspectors.items():
            with progress(f"Reading the {name} images", len(inspector.split)) as show:
                for found in loader.stream(inspector, validation_requests(len(inspector.split), 64, 0, 1)):
                    seen[name] += found
                    show(len(seen[name]))
    if not any(isinstance(split.encoding, Regression) for split in splits.values()):
        say_lines(_class_map(splits, data.classes))
    for name, split in splits.items():
        say_lines(_counts(name, split, seen[name], data.classes))
    unreadable = [image.problem for images in seen.values() for image in images if image.problem]
    _list_unreadable(unreadable)
    leaked, contradictory = _duplicates(splits, seen)
    _list("validation images that are also training images", leaked)
    _list("identical training images with different labels", contradictory)
    if near_duplicates is not None:
        _list_near_duplicates(near_duplicates)
    _draw_sheet(next(iter(splits.values())), data.classes, output)
    say(f"Samples as the model sees them: {quoted(sheet)}")
    return unreadable


def _list_unreadable(problems: list[str]) -> None:
    lines = problems
    if len(problems) > MOST_NAMED:
        lines = [*map(str, by_fault(problems)), "For a table of them all: --unreadable FILE.csv"]
    say_lines([f"unreadable images: {len(problems):,}", *(f"  {line}" for line in lines)])


def _list_near_duplicates(pairs: list[Pair]) -> None:
    """Prints the pairs that join two splits, which raise a score, and then the others."""
    between = [f"{pair.file} ~ {pair.other}" for pair in pairs if pair.joins_splits]
    within = [f"{pair.file} ~ {pair.other}" for pair in pairs if not pair.joins_splits]
    _list("pairs of near-duplicates in different splits", between)
    _list("pairs of near-duplicates within a split", within)


def _class_map(splits: dict[str, ImageSplit], classes: list[str]) -> list[str]:
    counts = [split.class_counts(len(classes))[: len(classes)] for split in splits.values()]
    rows = [("index", *splits, "class"), *zip(range(len(classes)), *counts, classes, strict=True)]
    return [
        "".join(f"{cell:>{width}}  " for cell, width in zip(row[:-1], (5, 10, 10, 10), strict=False)) + row[-1]
        for row in rows
    ]


def _of_classes(name: str, split: ImageSplit, classes: list[str]) -> list[str]:
    counts = split.class_counts(len(classes))[: len(classes)]
    present = np.flatnonzero(counts)
    least, most = min(present, key=counts.__getitem__, default=0), counts.argmax()
    sizes = f"from {counts[least]:,} ({classes[least]}) to {counts[most]:,} ({classes[most]}) a class"
    if counts[least] == counts[most]:
        sizes = f"{counts[most]:,} in each"
    lines = [f"{name}: {len(split):,} images in {len(present):,} classes, {sizes}"]
    if counts[most] >= _IMBALANCED * counts[least] > 0:
        lines.append(f"  imbalanced: the largest class has {counts[most] / counts[least]:.1f} times the smallest")
    if absent := [classes[index] for index in np.flatnonzero(counts == 0)]:
        lines.append(f"  no images of: {some(absent)}")
    return lines


def _of_numbers(name: str, split: ImageSplit, targets: list[str]) -> list[str]:
    lines = [f"{name}: {len(split):,} images"]
    for target, values in zip(targets, split.batch_targets(split.targets().tolist()).numpy().T, strict=True):
        lines.append(
            f"  {target}: {values.min():.10g} to {values.max():.10g}, median {np.median(values):.10g}, "
            f"mean {values.mean():.10g}, deviation {values.std():.4g}"
        )
    return lines


def _counts(name: str, split: ImageSplit, seen: list[_Seen], classes: list[str]) -> list[str]:
    lines = (_of_numbers if isinstance(split.encoding, Regression) else _of_classes)(name, split, classes)
    if shapes := [image.shape for image in seen if not image.problem]:
        sides = list(map(min, shapes))
        lines.append(f"  short side: {min(sides):,} to {max(sides):,} px, median {np.median(sides):,.0f}")
        lines.append(_aspect_ratios(shapes))
    if groups := split.source.groups():
        own = groups.of_images if split.rows is None else groups.of_images[split.rows]
        lines.append(f"  groups: {len(np.unique(own[own != NO_GROUP])):,}, by {groups.column}")
    if turned := sum(image.is_turned for image in seen):
        treatment = "applied" if split.decoding.rotate else "ignored without --exif-rotate"
        lines.append(f"  images with an EXIF rotation, which is {treatment}: {turned:,}")
    return lines


def _aspect_ratios(shapes: list[tuple[int, int]]) -> str:
    ratios = [width / height for height, width in shapes]
    line = f"  width / height: {min(ratios):.2f} to {max(ratios):.2f}, median {np.median(ratios):.2f}"
    if oblong := sum(map(is_oblong, shapes)):
        line += f"; {oblong:,} are at least {OBLONG} times as long as wide"
    return line


def _duplicates(splits: dict[str, ImageSplit], seen: dict[str, list[_Seen]]) -> tuple[list[str], list[str]]:
    if not (train := splits.get("training")):
        return [], []
    first: dict[bytes, int] = {}
    targets, values_of, contradictory = train.targets(), train.encoding.values_of, []
    for index, image in enumerate(seen["training"]):
        earlier = first.setdefault(image.digest, index) if image.digest else index
        if earlier != index and values_of(targets[earlier]) != values_of(targets[index]):
            contradictory.append(f"{train.name(index)} = {train.name(earlier)}")
    leaked = [
        f"{splits['validation'].name(index)} = {train.name(first[image.digest])}"
        for index, image in enumerate(seen.get("validation", ()))
        if image.digest in first
    ]
    return leaked, contradictory


def _list(title: str, lines: list[str]) -> None:
    more = [f"and {len(lines) - MOST_NAMED:,} more"] if len(lines) > MOST_NAMED else []
    say_lines([f"{title}: {len(lines):,}", *(f"  {line}" for line in lines[:MOST_NAMED] + more)])


def _draw_sheet(split: ImageSplit, classes: list[str], output: Output) -> None:
    rows = randomness.permutation(0, len(split))[: _COLUMNS * _ROWS]
    batches = [
        split.load(BatchRequest(rows[n : n + 1], randomness.sequence(0, range(n, n + 1)))) for n in range(len(rows))
    ]
    values = map(split.encoding.values_of, split.targets()[rows])
    labels = (", ".join(split.encoding.spelt(own, classes)) for own in values)
    tiles = [(batch.inputs[0].numpy(), label) for batch, label in zip(batches, labels, strict=True) if batch.size]
    sheet = Image.new("RGB", (_COLUMNS * (_TILE + 2), max(1, -(-len(tiles) // _COLUMNS)) * (_TILE + _CAPTION)), "white")
    for place, (pixels, label) in enumerate(tiles):
        tile = Image.new("RGB", (_TILE, _TILE + _CAPTION), "white")
        image = ImageOps.contain(split.shown(pixels), (_TILE, _TILE))
        tile.paste(image, (0, _TILE - image.height))
        ImageDraw.Draw(tile).text((2, _TILE + 1), printable(label), "black")
        sheet.paste(tile, (1 + place % _COLUMNS * (_TILE + 2), place // _COLUMNS * (_TILE + _CAPTION)))
    try:
        with output.writing() as file:
            sheet.save(file, Image.registered_extensions()[output.path.suffix.lower()])
    except KeyError:  # Pillow reads more formats than it writes
        raise InputError(f"Cannot write a contact sheet as {output.path}. Give --sheet FILE.png.") from None


def _is_sheet(path: Path) -> bool:
    """Recognises a sheet by its size, and by the white lines between its columns."""
    with Image.open(path) as image:
        rows, rest = divmod(image.height, _TILE + _CAPTION)
        if image.width != _COLUMNS * (_TILE + 2) or rest or rows > _ROWS:
            return False
        return bool(np.asarray(image.convert("L"))[:, :: _TILE + 2].mean() > 220)  # JPEG blurs them
