"""A data set of the Hugging Face Hub whose README.md names each split's files under `configs`.

Without that, the splits go by the shards' names, as in `named_splits.py`.
"""

import contextlib
import dataclasses
import fnmatch
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from hvdtrain.data.discovery import shard_names
from hvdtrain.data.discovery.layout import Candidate, Layout
from hvdtrain.data.discovery.places import Place, place
from hvdtrain.data.formats import archives
from hvdtrain.data.formats.listing import SPLITS, SplitName, is_image
from hvdtrain.data.layouts import named_splits
from hvdtrain.data.tables import documents, reader
from hvdtrain.errors import InputError
from hvdtrain.storage.patterns import PACK_MANIFEST
from hvdtrain.storage.tree import Tree
from hvdtrain.system import limits
from hvdtrain.system.text import quoted, some

_FRONT_MATTER = re.compile(r"\A\s*---\n(.*?)\n---", re.DOTALL)


def recognise(candidate: Candidate) -> Layout | None:
    if "README.md" not in candidate.files or PACK_MANIFEST in candidate.files:
        return None
    card = _front_matter(candidate.tree / "README.md")
    configs = [x for x in _as_list(card.get("configs")) if isinstance(x, dict) and x.get("data_files")]
    if not configs or (candidate.settings.train_dir and candidate.settings.val_dir):
        return None
    config = _default(configs, candidate.tree)
    patterns = _patterns_by_split(config)
    names = {split: shard_names.of_split(list(patterns), split) for split in SPLITS}
    if len(patterns) == 1 and not any(names.values()):
        names["train"] = list(patterns)
    places: dict[SplitName, Place] = {}
    for split, own in names.items():
        if own and (found := _place_of(candidate, split, patterns[own[0]], _stated_size(card, config, own[0]))):
            places[split] = found
    if not places or any(len(own) > 1 for own in names.values()):
        return None  # the files are not here, or the general rules will ask which split is meant
    if names["train"] and "train" not in places and not all(split.archives for split in places.values()):
        return None
    layout = named_splits.with_splits(candidate, places.get("train"), places.get("val"), places.get("test"))
    unused = [name for name in patterns if not any(name in own for own in names.values())]
    absent = [own[0] for split, own in names.items() if own and split not in places]
    notices = [f"The splits {some(unused)} of {candidate.tree} are not used. --val-dir names one."] if unused else []
    if absent:
        notices.append(f"The README of {candidate.tree} names files of {some(absent)}, which are not here.")
    return dataclasses.replace(layout, notices=[*notices, *layout.notices])


def _front_matter(readme: Tree) -> dict[str, Any]:
    """A README that cannot be read is clutter, so it is no reason to refuse the data."""
    with contextlib.suppress(InputError):
        found = _FRONT_MATTER.match(reader.text_of(readme, "The README", limits.README_BYTES))
        card = documents.parse_yaml(readme, found[1]) if found and "configs:" in found[1] else None
        return card if isinstance(card, dict) else {}
    return {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _default(configs: list[dict[str, Any]], root: Tree) -> dict[str, Any]:
    """Returns the only configuration, or the one that is called or marked `default`, as `datasets` chooses it."""
    marked = [x for x in configs if x.get("config_name") == "default" or x.get("default") in ("true", "True")]
    if len(configs) == 1 or len(marked) == 1:
        return (marked or configs)[0]
    names = some([str(config.get("config_name")) for config in configs], 8)
    first = next(iter(_patterns_by_split(configs[0]).values()), [""])[0]
    folder = posixpath.dirname(re.split(r"[*?\[]", first)[0])
    remedy = f"--data {quoted(root / folder)}" if folder else f"--train-dir {quoted(root / first)}"
    raise InputError(f"{root} has the configurations {names}, and none is the default. Name one, as in {remedy}")


def _patterns_by_split(config: dict[str, Any]) -> dict[str, list[str]]:
    entries = config["data_files"]
    if isinstance(entries, dict):
        entries = [{"split": split, "path": paths} for split, paths in entries.items()]
    patterns: dict[str, list[str]] = {}
    for entry in _as_list(entries):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        folder = config["data_dir"] if isinstance(config.get("data_dir"), str) else ""
        own = [posixpath.normpath(posixpath.join(folder, path)) for path in _as_list(paths) if isinstance(path, str)]
        if isinstance(split, str) and own:
            patterns.setdefault(split, []).extend(own)
    return patterns


def _stated_size(card: dict[str, Any], config: dict[str, Any], split: str) -> int | None:
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        for info in _as_list(card.get("dataset_info")):
            if info.get("config_name", "default") == config.get("config_name", "default"):
                sizes = {one.get("name"): one.get("num_examples") for one in _as_list(info.get("splits"))}
                return int(sizes.get(split, ""))
    return None


def _place_of(candidate: Candidate, split: SplitName, patterns: list[str], stated_size: int | None) -> Place | None:
    root = candidate.tree
    whole_folder = re.fullmatch(r"([^*?\[]+)/\*\*?(/\*)?", patterns[0]) if len(patterns) == 1 else None
    if whole_folder and ".." not in whole_folder[1].split("/") and (root / whole_folder[1].strip("/")).holds(is_image):
        return place(candidate, root / whole_folder[1].strip("/"), split)
    paths = archives.among({path for pattern in patterns for path in _matching(root, "", pattern.split("/"))})
    if not paths or not archives.is_shard(root / paths[0]):
        return None
    folder = posixpath.commonpath(list(map(posixpath.dirname, paths)))
    names = tuple(path.removeprefix(folder).lstrip("/") for path in paths)
    found = place(candidate, root / folder, split)
    return dataclasses.replace(found, archives=names, above=(), is_named_by_file=True, stated_size=stated_size)


def _matching(root: Tree, folder: str, parts: list[str]) -> Iterator[str]:
    """Yields the files below `folder` that the parts of a glob match. A glob cannot lead outside `root`."""
    if folder.count("/") > limits.NESTING or not (root / folder).is_folder():
        return
    contents, (part, *rest) = (root / folder).list(), parts
    if part == "**":
        yield from _matching(root, folder, rest or ["*"])
        for name in contents.folders:
            yield from _matching(root, f"{folder}{name}/", parts)
    elif rest:
        for name in fnmatch.filter(contents.folders, part):
            yield from _matching(root, f"{folder}{name}/", rest)
    else:
        yield from (folder + name for name in fnmatch.filter(contents.files, part))
