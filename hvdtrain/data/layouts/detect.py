"""Works out what the data flags point at. It looks only at the top folders, and indexes nothing."""

import dataclasses
from pathlib import Path

from hvdtrain.data.discovery.layout import Candidate, DataSettings, Layout
from hvdtrain.data.discovery.places import Place, place, require_images
from hvdtrain.data.formats.listing import SPLITS
from hvdtrain.data.layouts import archive, demo, idx, kaggle, named_splits, one_folder, pack, torchvision_sets
from hvdtrain.errors import InputError
from hvdtrain.storage import remote_tree
from hvdtrain.system import heartbeat

# The first to recognise the data has it. Those after `archive` see only folders, and the last takes any.
SOURCES = (torchvision_sets, archive, pack, kaggle, idx, named_splits, one_folder)


def _recognised(data: str, settings: DataSettings, above: tuple[Path, ...] = ()) -> Layout:
    candidate = Candidate(data, settings, above)
    found = next(filter(None, (source.recognise(candidate) for source in SOURCES)))
    return _recognised(str(found), settings, (candidate.path, *above)) if isinstance(found, Path) else found


@heartbeat.doing("working", "opening the data")
def detect(settings: DataSettings) -> Layout:
    with remote_tree.naming_addresses():
        return _detect(settings.with_paths())


def _detect(settings: DataSettings) -> Layout:
    if settings.is_demo:
        if settings.train_labels or settings.val_labels:
            raise InputError("A label file was given, but no images. Add --data DIR.")
        return dataclasses.replace(_recognised(str(demo.folder()), settings), brings=demo.DEFAULTS)
    layout = _recognised(settings.data, settings) if settings.data else Layout("")
    descriptions = [layout.description]
    for split, path in zip(SPLITS, (settings.train_dir, settings.val_dir, settings.test_dir), strict=True):
        if path:
            require_images(path, f"--{split}-dir")
            layout = dataclasses.replace(layout, **{split: place(Path(path).absolute(), split, settings)})  # type: ignore[arg-type]
            descriptions.append(path)
    for split, labels in (("train", settings.train_labels), ("val", settings.val_labels)):
        if labels and not isinstance(getattr(layout, split), Place):
            raise InputError(f"--{split}-labels has no images to label. Name their folder with --{split}-dir.")
    description = " and ".join(filter(None, descriptions))
    return dataclasses.replace(
        layout, description=description, may_lack_val=layout.may_lack_val and not settings.val_dir
    )
