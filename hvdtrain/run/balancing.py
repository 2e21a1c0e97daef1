"""Works out the class weights that --class-weights asks for, and warns of classes that are very uneven."""

import numpy as np

from hvdtrain.config import TrainConfig
from hvdtrain.data.classes import named
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.split import Data
from hvdtrain.data.tables import weight_file
from hvdtrain.data.targets.forms import class_form, target_form
from hvdtrain.errors import InputError
from hvdtrain.system.notices import Notices
from hvdtrain.system.text import some

BALANCED = "balanced"
_VERY_UNEVEN = 10  # times as many images in the largest class as in the smallest


def class_weights(config: TrainConfig, data: Data, notices: Notices) -> list[float] | None:
    """Returns each class's weight in the training loss, or None if the classes are not to be weighed."""
    assert data.train
    if not (config.class_weights or config.sampling == BALANCED):
        _note_uneven_classes(config, data, notices)
        return None
    counts = data.train.class_counts(len(data.classes))
    classes = data.classes or list(map(str, range(len(counts))))
    if len(counts) > len(classes):
        raise InputError(f"The targets reach {len(counts) - 1}, but there are {len(classes)} classes. Set num_classes.")
    empty = named([name for name, count in zip(classes, counts, strict=True) if not count])
    if empty and BALANCED in (config.class_weights, config.sampling):
        flag = "--sampling" if config.sampling == BALANCED else "--class-weights"
        raise InputError(
            f"{flag} balanced needs a training image of every class, and there is none of {some(empty)}. "
            "Add some, or take the class out of the class list."
        )
    if config.class_weights == BALANCED:
        return class_form(config).balanced_weights(counts, len(data.train)).tolist()
    if not config.class_weights:
        return None
    given = weight_file.read(config.class_weights, classes)
    weights = [given.get(index, 1.0) for index in range(len(classes))]
    if not np.dot(weights, counts):
        raise InputError(f"--class-weights {config.class_weights} gives every image the weight 0. Raise one.")
    unlisted = named([name for index, name in enumerate(classes) if index not in given])
    if unlisted:
        notices.add(f"--class-weights does not list {some(unlisted)}, which weigh 1.")
    return weights


def _note_uneven_classes(config: TrainConfig, data: Data, notices: Notices) -> None:
    """Suggests balancing if one class has far more images than another. It reads no shard just to count them."""
    train = data.train
    if not isinstance(train, ImageSplit) or len(train.source.known_labels()) < len(train.source):
        return
    counts = train.class_counts(len(data.classes))
    smallest, largest = np.where(counts > 0, counts, counts.max()).argmin(), counts.argmax()
    if counts[largest] < _VERY_UNEVEN * counts[smallest]:
        return
    metric = target_form(config).metric_for_uneven_classes
    best = f", with --best-metric {metric}" if metric else ""
    notices.add(
        f"The classes are very uneven: {data.classes[largest]} has {counts[largest]:,} training images, and "
        f"{data.classes[smallest]} {counts[smallest]:,}. Try --class-weights balanced or --sampling balanced{best}."
    )
