"""Writes a pack: WebDataset shards with an index. It goes on where it was stopped.

Training images are resized once. Validation and test images stay the files that they were, so that any model scores on
the pack as on the originals. Every image keeps its EXIF orientation, which the run then applies or ignores.
"""

import contextlib
import io
import json
import shutil
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from hvdtrain import format_version
from hvdtrain.data import shapes, shuffling
from hvdtrain.data.augmentation.transforms import covering
from hvdtrain.data.decoding import decode
from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.data.decoding.orientation import AS_STORED
from hvdtrain.data.formats import index, label_lists
from hvdtrain.data.formats.groups import NO_GROUP
from hvdtrain.data.formats.listing import Listing
from hvdtrain.data.formats.source import Reader
from hvdtrain.data.images import ImageSplit, ImageWork
from hvdtrain.data.layouts import pack as pack_format
from hvdtrain.data.loading.loader import Loader
from hvdtrain.data.split import Data, most_unreadable
from hvdtrain.data.unreadable import by_fault
from hvdtrain.errors import InputError
from hvdtrain.plan import randomness
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.storage.folder_lease import FolderLease
from hvdtrain.storage.patterns import PACK_MANIFEST
from hvdtrain.storage.tree import local
from hvdtrain.system import files, heartbeat
from hvdtrain.system.terminal import progress, say, say_lines
from hvdtrain.system.text import quoted

SHARD_IMAGES = 1000
_CHUNK = 50  # images that a loader encodes at a time; it divides a shard


class _Sample(NamedTuple):
    place_in_split: int
    name: str
    values: list[Any]  # class indices, or the numbers of --regression
    content: bytes
    extension: str


@dataclass(eq=False)
class _Encoder(ImageWork):
    size: int | None  # None for the original files
    quality: int | None  # None for raw pixels

    def load(self, request: BatchRequest) -> list[_Sample | str]:
        return list(map(self._encode, request.indices.tolist(), self.split.readers(request)))

    def _encode(self, index: int, read: Reader) -> _Sample | str:
        try:
            picture, target = read()
            assert picture.file  # data without files is not packed
            content = self._content(picture.file, picture)
            extension = decode.usual_extension(content)
        except Unreadable as reason:
            return self.split.skip(index, reason)
        values = self.split.encoding.values_of(target)
        return _Sample(index, Path(self.split.name(index)).name, values, content, extension)

    def _content(self, file: bytes, picture: decode.Picture) -> bytes:
        if self.size is None:
            picture.pixels()  # which finds a damaged file
            return file
        image = picture.image()
        if min(image.size) > self.size:
            image = image.resize(covering(image.size, self.size, self.size), Image.Resampling.BILINEAR)
        elif self.quality is not None and max(image.size) <= shapes.LONGEST_SMALL_SIDE:
            return file  # JPEG would blur it, and save nothing
        orientation = decode.orientation_of(file)
        if self.quality is None or max(image.size) > 65_500:  # JPEG's limit
            return decode.raw_file(image, orientation)
        image.info.clear()
        tags, content = Image.Exif(), io.BytesIO()
        tags[ExifTags.Base.Orientation] = orientation
        exif = b"" if orientation == AS_STORED else tags
        # With a restart marker after each block, training decodes only the blocks under its crop.
        image.save(content, "JPEG", quality=self.quality, optimize=True, exif=exif, restart_marker_blocks=1)
        return content.getvalue()


def _as_stored(split: ImageSplit) -> ImageSplit:
    return replace(split, decoding=split.decoding._replace(rotate=False))


@heartbeat.doing("working", "packing")
def pack(
    data: Data[ImageSplit], root: Path, size: int | None, quality: int | None, *, processes: int, max_unreadable: float
) -> None:
    splits = {name: split for name, split in (("train", data.train), ("val", data.val), ("test", data.test)) if split}
    assert data.preprocessing
    pixel_range = data.preprocessing.pixel_range
    if data.preprocessing.has_bands:  # JPEG cannot hold them, so the training images stay the files that they were too
        size = quality = pixel_range = None
    manifest: dict[str, Any] = {
        "classes": data.classes,
        "size": size,
        "quality": quality,
        "originals": True,
        "exif_rotate": any(split.decoding.rotate for split in splits.values()),
        "splits": {name: split.fingerprint() for name, split in splits.items()},
    } | ({"pixel_range": list(pixel_range)} if pixel_range else {})
    if data.preprocessing.has_bands:
        asked = data.preprocessing
        manifest["input"] = {"bands": [*asked.bands], "stored_bands": asked.stored_bands}
        manifest["input"]["pixel_range"] = asked.pixel_range and [*asked.pixel_range]
    if data.overlap:
        manifest["overlap"] = data.overlap
    for split in splits.values():
        manifest |= split.encoding.settings
    manifest = {"format_version": format_version.needed_for(manifest | manifest.get("input", {}))} | manifest
    work = root / pack_format.UNFINISHED
    if data.train:
        shuffling.read_in_any_order(data.train, "Packing shuffles the images")
    try:
        if _is_done(root, manifest):
            say(f"{root} is already packed.")
            return
        work.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(FolderLease(work, root)) as lease:
            try:
                lease.take(0)
            except InputError:
                raise InputError(f"Another `hvdtrain pack` is writing to {root}. Wait for it, or stop it.") from None
            _is_done(root, manifest)  # which refuses another pack that was begun since the first look
            for draft in root.glob(".*.partial"):  # of a pack that was killed
                draft.unlink()
            files.write_text(work / "plan.json", json.dumps(manifest))
            encoders = {
                name: _Encoder(_as_stored(split), size if name == "train" else None, quality)
                for name, split in splits.items()
            }
            with contextlib.closing(Loader(list(encoders.values()), processes)) as loader:
                for name, encoder in encoders.items():
                    allowed = most_unreadable(len(encoder.split), max_unreadable if name == "train" else 1)
                    _pack_split(root, name, encoder, loader, data.classes, allowed)
            files.sync(root)
            files.write_text(root / PACK_MANIFEST, json.dumps(manifest, indent=1) + "\n")
        shutil.rmtree(work, ignore_errors=True)
    except OSError as error:
        raise InputError(f"Cannot write to {root}: {error.strerror}. Mend that, and run the command again.") from None
    megabytes = sum(path.stat().st_size for path in root.glob("*.tar")) / 1e6
    say(f"Packed {megabytes:,.1f} MB. {'Score' if data.overlap else 'Train'} on it with --data {quoted(root)}")


def _is_done(root: Path, manifest: dict[str, Any]) -> bool:
    """Returns whether the folder holds this pack, whole. Refuses one that holds anything but a part of it."""
    for path in (root / PACK_MANIFEST, root / pack_format.UNFINISHED / "plan.json"):
        if path.exists():
            try:
                earlier = dict(json.loads(path.read_bytes()))
            except (ValueError, TypeError):
                raise InputError(f"{path} cannot be read. Delete {root}, or choose another folder.") from None
            # The version is named last, since a setting that differs usually explains it.
            compared = sorted(manifest | earlier, key=lambda key: key == "format_version")
            if other := [key for key in compared if earlier.get(key) != manifest.get(key)]:
                what = "source images" if other[0] == "splits" else other[0]
                raise InputError(
                    f"{root} holds a pack that differs in its {what}. Delete it, or choose another folder."
                )
            return path.name == PACK_MANIFEST
    if root.exists() and any(path.name != pack_format.UNFINISHED for path in root.iterdir()):
        raise InputError(f"{root} is not empty. Pack into a new folder.")
    return False


def _pack_split(root: Path, name: str, encoder: _Encoder, loader: Loader, classes: list[str], allowed: int) -> None:
    count = len(encoder.split)
    # Other tools read shards in sequence, and need the classes mixed.
    order = randomness.permutation(randomness.derive("pack"), count) if name == "train" else np.arange(count)
    shards = {
        root / f"{name}-{number:06}.tar": [
            BatchRequest(order[start : start + _CHUNK])
            for start in range(first, min(first + SHARD_IMAGES, count), _CHUNK)
        ]
        for number, first in enumerate(range(0, count, SHARD_IMAGES))
    }
    to_write = [shard for shard in shards if not (shard.exists() and _notes(shard).exists())]
    chunks = loader.stream(encoder, (chunk for shard in to_write for chunk in shards[shard]))
    listing, skipped = Listing(local(root), archives=[shard.name for shard in shards]), list[str]()
    indices: list[int] = []  # of the packed images in the split
    if len(set(classes)) < len(classes):  # a name would not say which of them is meant
        classes, listing.numbers = list(map(str, range(len(classes)))), "positions"
    with progress(f"Packing {name}", len(shards)) as show:
        for number, shard in enumerate(shards):
            if shard in to_write:
                samples = (sample for _ in shards[shard] for sample in next(chunks))
                _write_shard(shard, number, samples, has_lists=not encoder.split.encoding.has_one_class)
            notes = json.loads(_notes(shard).read_bytes())
            for image, target, offset, size in notes["images"]:
                labels = encoder.split.encoding.spelt(target if isinstance(target, list) else [target], classes)
                listing.names.append(image)
                listing.labels.append(labels[0] if encoder.split.encoding.has_one_class else label_lists.joined(labels))
                listing.ranges.append((number, offset, size))
            indices += notes.get("indices", ())
            skipped += notes["skipped"]
            if len(skipped) > allowed or len(skipped) == count:
                _notes(shard).unlink()
                _say_left_out(skipped)
                raise InputError(
                    f"{len(skipped):,} {name} images are unreadable. Repair them, or raise --max-unreadable."
                )
            show(number + 1)
    _say_left_out(skipped)
    if len(indices) == len(listing.names):  # a pack that an earlier release began has no indices in its notes
        listing.groups = _groups(encoder.split, indices)
    content = index.encode(listing, archive_sizes=[shard.stat().st_size for shard in shards])
    with files.replacing(root / pack_format.index_name(name)) as file:
        file.write(content)
    say(f"{name}: {len(listing.names):,} images in {len(shards):,} shard{'s' * (len(shards) > 1)}")


def _say_left_out(problems: list[str]) -> None:
    say_lines(f"Left out {fault}" for fault in by_fault(problems))


def _groups(split: ImageSplit, indices: list[int]) -> dict[str, list[str | None]]:
    """Returns the packed images' groups, so that a hold-out that is drawn from the pack keeps them together too."""
    groups = split.source.groups()
    if not groups:
        return {}
    codes = groups.of_images[[split.row(index) for index in indices]].tolist()
    return {groups.column: [None if code == NO_GROUP else groups.names[code] for code in codes]}


def _notes(shard: Path) -> Path:
    return shard.parent / pack_format.UNFINISHED / f"{shard.stem}.json"


def _write_shard(shard: Path, number: int, samples: Iterable[_Sample | str], *, has_lists: bool) -> None:
    images: list[tuple[str, list[Any], int, int]] = []
    indices, skipped = [], []
    with files.replacing(shard) as file, tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar:

        def add(name: str, content: bytes) -> int:
            member = tarfile.TarInfo(name)
            member.size, offset = len(content), tar.offset + tarfile.BLOCKSIZE
            tar.addfile(member, io.BytesIO(content))
            return offset

        for place, sample in enumerate(samples, number * SHARD_IMAGES):
            if isinstance(sample, str):
                skipped.append(sample)
                continue
            # Members are named by number, so nothing from the source can point outside where they are extracted.
            offset = add(f"{place:09}.{sample.extension}", sample.content)
            kind, label = ("json", sample.values) if has_lists else ("cls", sample.values[0])
            add(f"{place:09}.{kind}", json.dumps(label).encode())
            images.append((sample.name, sample.values, offset, len(sample.content)))
            indices.append(sample.place_in_split)
    files.write_text(_notes(shard), json.dumps({"images": images, "indices": indices, "skipped": skipped}))
