"""A pack: WebDataset shards, an index for each split, and a description that is written last."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from hvdtrain import format_version
from hvdtrain.data.discovery.layout import Candidate, Layout, Pixels
from hvdtrain.data.formats import archives
from hvdtrain.data.formats.index import Index
from hvdtrain.data.formats.listing import SPLITS
from hvdtrain.data.formats.source import Source
from hvdtrain.errors import InputError
from hvdtrain.storage.patterns import PACK_MANIFEST
from hvdtrain.system import limits

UNFINISHED = ".packing"


def index_name(split: str) -> str:
    return f"{split}.index.safetensors"


def recognise(candidate: Candidate) -> Layout | None:
    root = candidate.tree
    if PACK_MANIFEST not in candidate.files:
        if (root / UNFINISHED).is_folder():
            raise InputError(f"{root} is an unfinished pack. Run the same `hvdtrain pack` command again to finish it.")
        return None
    try:
        content = Path((root / PACK_MANIFEST).on_disk(limits.CLASS_FILE_BYTES)).read_bytes()
        return _layout(candidate, json.loads(content))
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(f"{root / PACK_MANIFEST} cannot be read. Copy the pack again.") from None


def _layout(candidate: Candidate, about: dict[str, Any]) -> Layout:
    root, version = candidate.tree, about["format_version"]
    if version not in range(1, format_version.NEWEST + 1):
        raise InputError(f"{root} is a pack of format_version {version}, which is too new. Upgrade hvdtrain.")
    train, val, test = (partial(_open, candidate, split) if split in about["splits"] else None for split in SPLITS)
    if train and about.get("overlap") and not candidate.settings.val_dir:
        train = partial(_overlapping, train, f"The source of the pack {root} had this fault. {about['overlap']}")
    pixels = Pixels(
        stored_as="jpeg pack" if about["quality"] else "other",
        packed_side=about["size"],
        keeps_originals=bool(about.get("originals")),
        bands={name: dict(about.get("input", {})).get(name) for name in ("bands", "stored_bands", "pixel_range")},
        pixel_range=tuple(about["pixel_range"]) if about.get("pixel_range") else None,
    )
    settings = {}
    if about.get("multi_label"):
        settings["multi_label"] = True
    if about.get("regression"):
        settings["regression"] = True
    if not about.get("exif_rotate"):
        settings["exif_rotate"] = False
    return Layout(f"a pack in {root}", train, val, test, classes=about["classes"], pixels=pixels, settings=settings)


def _overlapping(opener: Callable[[], Source], problem: str) -> Source:
    """The images of a pack have new names, so only its description shows that its splits share some."""
    source = opener()
    source.unexplained = [problem]
    return source


def _open(candidate: Candidate, split: str) -> Source:
    root = candidate.tree
    file = root / index_name(split)
    try:
        index = Index(Path(file.on_disk()))
    except (OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read ({error}). Copy the pack again.") from None
    for name, size in zip(index.about["archives"], index.about["archive_sizes"], strict=True):
        if not (root / name).is_file() or (root / name).size() != size:
            raise InputError(f"{root / name} is missing, or is not the {size:,} bytes that were packed. Copy it again.")
    return archives.source_of(root, index, candidate.storage)
