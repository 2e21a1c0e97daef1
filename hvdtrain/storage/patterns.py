"""Which objects an address means: all below a folder, one file, or those that a pattern names."""

import fnmatch
import glob
import itertools
import json
import mimetypes
import os
import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from braceexpand import braceexpand

from hvdtrain.errors import InputError, did_you_mean
from hvdtrain.storage.store import Object, Store
from hvdtrain.system import limits
from hvdtrain.system.terminal import note
from hvdtrain.system.text import is_visible, some

COUNT_FILES = ("_info.json", "info.json", "sizes.json")
PACK_MANIFEST = "hvdtrain-pack.json"
_PATTERN = re.compile(r"\{[^{}]*(\.\.|,)[^{}]*\}|[*?]")
_REQUESTS_AT_ONCE = 32
_FEW_UNREADABLE, _SHARE_OF_UNREADABLE = 10, 0.01  # past both, they are no strays


class Found(NamedTuple):
    folder: str  # the key that all lie below
    objects: list[Object]
    file: str = ""  # its name, if the address is of one


def is_pattern(text: str) -> bool:
    return bool(_PATTERN.search(text))


def fixed_folder(pattern: str) -> str:
    return posixpath.dirname(re.split(r"[{*?]", pattern)[0])


def _expanded(pattern: str, given: str) -> list[str]:
    try:
        names = list(itertools.islice(braceexpand(pattern), limits.PATTERN_NAMES + 1))
    except ValueError:
        raise InputError(f"{given} has a brace without its partner. Write it as in train-{{000..127}}.tar.") from None
    if len(names) > limits.PATTERN_NAMES:
        raise InputError(f"{given} names more files than the limit of {limits.PATTERN_NAMES:,}. Name their folder.")
    return list(dict.fromkeys(names))


def _require_all(absent: list[str], given: str) -> None:
    if absent:
        names = some([posixpath.basename(name) for name in absent])
        raise InputError(f"{given} names files that do not exist: {names}. Check the numbers, and their leading zeros.")


def on_disk(pattern: str, flag: str) -> list[str]:
    names = _expanded(pattern, f"{flag} {pattern}")
    found = {name: glob.glob(name.replace("[", "[[]")) for name in names}
    _require_all([name for name in names if not any(map(os.path.exists, found[name]))], f"{flag} {pattern}")
    return sorted(set(itertools.chain(*found.values())))


def _listed(store: Store, folder: str) -> dict[str, Object]:
    objects = {}
    for one in store.list(folder):
        objects[one.key] = one
        if len(objects) > limits.OBJECTS:
            raise InputError(
                f"{store.address(folder)} holds more objects than the limit of {limits.OBJECTS:,}. Put them in shards."
            )
    unreadable = [objects.pop(key) for key in list(objects) if not store.can_read(key)]
    if lost := [ascii(one.key) for one in unreadable if one.size and _may_hold_images(one.key)]:
        problem = (
            f"{store.address(folder)} has {len(lost):,} objects whose keys cannot be read, since they have an empty "
            f"part, a part of dots or a control character: {some(lost)}."
        )
        if len(lost) > max(_FEW_UNREADABLE, _SHARE_OF_UNREADABLE * len(objects)) or not objects:
            raise InputError(f"{problem} Rename them.")
        note(f"{problem} They are left out until you rename them.")
    return objects


def _may_hold_images(key: str) -> bool:
    name = key.strip().lower()
    return name.endswith((".tar", ".parquet", ".webp")) or (mimetypes.guess_type(name)[0] or "").startswith("image/")


def _existing(store: Store, keys: list[str]) -> dict[str, Object]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "index") as pool:
        return {one.key: one for one in pool.map(store.stat, keys) if one}


def _beside(store: Store, key: str) -> Object | None:
    """A file that nobody has named. A web server may answer for one that it lacks with any refusal."""
    try:
        return store.stat(key)
    except InputError:
        return None


def _matching(store: Store, pattern: str, given: str) -> Found:
    folder, names = fixed_folder(pattern), _expanded(pattern, given)
    counts = [posixpath.join(folder, name) for name in COUNT_FILES]
    if store.can_list:
        objects = _listed(store, folder)
    elif "*" in pattern:
        raise InputError(f"{given} has a *, but a web server cannot be listed. Write it as in train-{{000..127}}.tar.")
    else:
        objects = _existing(store, names) | {key: one for key in counts if (one := _beside(store, key))}
    found = {
        name: fnmatch.filter(objects, name.replace("[", "[[]")) if is_pattern(name) else [name] * (name in objects)
        for name in names
    }
    _require_all([name for name in names if not found[name]], given)
    return Found(folder, [objects[key] for key in {*itertools.chain(*found.values()), *counts} if key in objects])


def _described(store: Store, folder: str, given: str) -> list[Object]:
    """A web server's folder, by the files in it that name the others."""

    def described_by(name: str) -> dict | None:
        one = _beside(store, posixpath.join(folder, name))
        return json.loads(store.read(one, 0, limits.CLASS_FILE_BYTES)) if one else None

    try:
        if manifest := described_by(PACK_MANIFEST):
            names = [PACK_MANIFEST]
            for split, fingerprint in manifest["splits"].items():  # which begins with the number of images
                shards = range(-(-int(fingerprint.split()[0]) // 1000))
                names += [f"{split}.index.safetensors", *(f"{split}-{number:06}.tar" for number in shards)]
        elif info := described_by(COUNT_FILES[0]):
            names = [COUNT_FILES[0], *(name for split in info["splits"].values() for name in split["filenames"])]
        else:
            names = []
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError):
        names = []
    if not names:
        raise InputError(
            f"{given} is no file and no pack, and a web server cannot be listed. "
            "Name its shards, as in train-{000..127}.tar."
        )
    objects = _existing(store, keys := [posixpath.join(folder, name) for name in names])
    _require_all([key for key in keys if key not in objects], given)
    return list(objects.values())


def _nothing(store: Store, key: str, given: str) -> InputError:
    parent, name = posixpath.split(key)
    nearby = itertools.islice(store.list(parent), 1000 * bool(key))
    names = {one.key.removeprefix(parent).lstrip("/").partition("/")[0] for one in nearby}
    hint = did_you_mean(name, names, lambda other: store.address(posixpath.join(parent, other)))
    return InputError(f"{given} holds nothing.{hint or ' Check the address.'}")


def _is_wanted(name: str, size: int) -> bool:
    """Consoles make an empty object for a folder."""
    return all(part and is_visible(part) for part in name.split("/")) and bool(size or "." in posixpath.basename(name))


def find(store: Store, key: str, flag: str) -> Found:
    given = f"{flag} {store.address(key)}"
    if is_pattern(key):
        found = _matching(store, key, given)
    elif "." in posixpath.basename(key) and (one := store.stat(key)) and one.size:
        return Found(posixpath.dirname(key), [one], posixpath.basename(key))
    else:
        found = Found(key, list(_listed(store, key).values()) if store.can_list else _described(store, key, given))
    start = len(found.folder) + bool(found.folder)
    wanted = [one for one in found.objects if _is_wanted(one.key[start:], one.size)]
    if not wanted:
        raise _nothing(store, key, given)
    return found._replace(objects=sorted(wanted))
