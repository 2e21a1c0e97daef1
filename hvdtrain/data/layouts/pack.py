"""Reads a pack: WebDataset shards, an index for each split, and a manifest that is written last."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from hvdtrain.data.discovery.layout import Candidate, Layout
from hvdtrain.data.formats.index import Index
from hvdtrain.data.formats.source import Source
from hvdtrain.data.formats.stored import indexed
from hvdtrain.data.split import Storage
from hvdtrain.errors import InputError
from hvdtrain.storage import remote_tree
from hvdtrain.storage.patterns import PACK_MANIFEST as MANIFEST

FORMAT_VERSION = 1
UNFINISHED = ".packing"


def index_path(root: Path, split: str) -> Path:
    return root / f"{split}.index.safetensors"


def recognise(candidate: Candidate) -> Layout | None:
    root = candidate.path
    if not (root / MANIFEST).exists():
        if (root / UNFINISHED).exists():
            raise InputError(f"{root} is an unfinished pack. Run the same `hvdtrain pack` command again to finish it.")
        return None
    try:
        return _layout(root, json.loads(Path(remote_tree.local(root / MANIFEST)).read_bytes()))
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        raise InputError(f"{root / MANIFEST} cannot be read. Copy the pack again.") from None


def _layout(root: Path, found: dict[str, Any]) -> Layout:
    if (version := found["format_version"]) not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{root} is a pack of format_version {version}, which is too new. Upgrade hvdtrain.")
    splits: dict[str, Any] = {split: partial(_open, root, split) for split in found["splits"]}
    kind: Storage = "jpeg pack" if found["quality"] else "other"
    about = {"classes": found["classes"], "packed_side": found["size"], "pixel_range": found.get("pixel_range")}
    about["keeps_originals"] = bool(found.get("originals"))
    about["brings"] = {"multi_label": True} if found.get("multi_label") else {}
    if not found.get("exif_rotate"):
        about["brings"]["exif_rotate"] = False
    return Layout(f"a pack in {root}", **splits, **about, stored_as=kind)


def _open(root: Path, split: str) -> Source:
    try:
        index = Index(Path(remote_tree.local(index_path(root, split))))
    except (OSError, ValueError) as error:
        raise InputError(f"{index_path(root, split)} cannot be read ({error}). Copy the pack again.") from None
    for name, size in zip(index.about["archives"], index.about["archive_sizes"], strict=True):
        if not (root / name).is_file() or remote_tree.size(root / name) != size:
            raise InputError(f"{root / name} is missing, or is not the {size:,} bytes that were packed. Copy it again.")
    return indexed(str(root), index)
