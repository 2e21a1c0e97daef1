"""Implements `hvdtrain.load`, which opens a trained model for predicting. It needs no Horovod and no launcher."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from hvdtrain.config.schema import layered, part
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.decoding.arrays import with_bands_last
from hvdtrain.data.decoding.decode import Decoding, Picture, picture_of, picture_of_array, picture_of_file
from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.data.decoding.sizes import Size, short_side, shown, sides
from hvdtrain.data.formats.source import require_modest
from hvdtrain.data.targets.base import Answer, Targets
from hvdtrain.data.targets.forms import target_form
from hvdtrain.data.targets.scale import TargetScale
from hvdtrain.errors import InputError
from hvdtrain.models import catalogue, factory, state_dicts, weights
from hvdtrain.models.modes import evaluating
from hvdtrain.models.outputs import logits
from hvdtrain.models.own_units import InOwnUnits
from hvdtrain.redaction.output import redacting
from hvdtrain.run import defaults
from hvdtrain.system.address import public

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray
_BATCH = 32


@dataclass(frozen=True)
class Prediction:
    """What a classifier says about one image."""

    label: str  # the likeliest class
    confidence: float  # its probability
    labels: tuple[str, ...]  # of a multi-label model, all with a probability above a half. Or else that one


@dataclass(frozen=True)
class Estimate:
    """What a regression model says about one image, in the targets' own units."""

    values: dict[str, float]  # by the targets' names

    @property
    def value(self) -> float:
        """The answer of a model with one target."""
        if len(self.values) > 1:
            raise InputError(f"The model has the targets {', '.join(self.values)}. Pick one from .values.")
        return next(iter(self.values.values()))


@dataclass(frozen=True)
class Transform:
    """Turns a path, a PIL image or an array into the model's input as validation does: channels x height x width."""

    _of_model: Preprocessing
    _unknown: tuple[str, ...] = ()  # settings that neither the file nor the caller has stated

    def __call__(self, image: ImageLike) -> Tensor:
        if self._unknown:
            raise InputError(
                "This model was trained with transforms of its own, so its preprocessing is unknown. "
                f"Pass {', '.join(f'{name}=' for name in self._unknown)} to load(), "
                "or call the classifier's .model on what your own transform returns."
            )
        of_model = self._of_model
        try:
            picture = _picture(image, of_model.decoding)
            is_8_bit = picture.pixels().dtype == np.uint8 if of_model.has_bands else True
            pixels = np.empty(
                (*sides(of_model.image_size), of_model.channel_count), np.uint8 if is_8_bit else np.float32
            )
            of_model.validation_transform()(picture, (), pixels)
        except (Unreadable, OSError) as reason:
            why, name = getattr(reason, "strerror", None) or reason, "array" if isinstance(image, np.ndarray) else image
            raise InputError(f"The image {name} cannot be read: {why}. Give an image file, or a PIL image.") from None
        values = torch.from_numpy(pixels) / (255 if is_8_bit else 1)
        return ((values - torch.tensor(of_model.mean)) / torch.tensor(of_model.std)).permute(2, 0, 1)


def _picture(image: ImageLike, decoding: Decoding) -> Picture:
    if isinstance(image, Image.Image):
        return picture_of(image, decoding)
    if isinstance(image, np.ndarray) and image.dtype.kind in "biuf":
        return picture_of_array(with_bands_last(image), decoding)
    if not isinstance(image, str | os.PathLike):
        raise InputError(f"An image should be a path, a PIL image or an array, not a {type(image).__name__}.")
    if not (path := Path(image).expanduser()).is_file():
        raise Unreadable("it is not a file" if path.exists() else "it does not exist")
    require_modest(path.stat().st_size)
    return picture_of_file(path.read_bytes(), decoding)


@dataclass
class Classifier:
    """A trained model together with its class names and the preprocessing that it expects."""

    model: nn.Module
    classes: list[str]
    transform: Transform
    _form: type[Targets]

    def predict(self, images: ImageLike | Iterable[ImageLike]) -> list[Any]:
        """Returns a `Prediction` for each image, or an `Estimate` of numbers. It computes where the model is."""
        is_array_of_numbers = isinstance(images, np.ndarray) and images.dtype.kind in "biuf" and images.ndim < 4
        is_one = is_array_of_numbers or isinstance(images, str | os.PathLike | Image.Image)
        listed: Any = [images] if is_one else images
        waiting = iter(listed)
        some_weight, found = next(self.model.parameters()), []
        with torch.no_grad(), evaluating(self.model):
            while batch := list(map(self.transform, itertools.islice(waiting, _BATCH))):
                scores = logits(self.model(torch.stack(batch).to(some_weight)), len(self.classes))
                found += self._form.answers(scores, len(self.classes), 1)
        return list(map(self._in_words, found))

    def _in_words(self, answer: Answer) -> Prediction | Estimate:
        if answer.values:
            return Estimate(dict(zip(self.classes, answer.values, strict=True)))
        labels = tuple(self.classes[index] for index in answer.present)
        return Prediction(self.classes[answer.top[0]], answer.confidences[0], labels)


@redacting()
def load(
    path: str | os.PathLike[str],
    *,
    arch: str | None = None,
    model: nn.Module | None = None,
    ema: bool | None = None,
    device: str | torch.device = "cpu",
    image_size: Size | None = None,
    resize_mode: str | None = None,
    resize_size: int | None = None,
    squash: bool | None = None,
    interpolation: str | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
) -> Classifier:
    """Opens a run's folder, a checkpoint or a safetensors export.

    A `module:function` model is imported only if `arch` names it. A model that was handed to `Trainer` is given here
    as `model`, and receives the weights. The last seven arguments replace the file's preprocessing.
    """
    sizes = {"image_size": image_size, "resize_size": resize_size, "squash": squash, "resize_mode": resize_mode}
    preprocessing: dict[str, Any] = sizes | {"interpolation": interpolation, "mean": mean, "std": std}
    file = weights.file_of(public(os.path.expanduser(path)))
    tensors, origin = weights.read(file, ema, flag="The file")
    if not origin.classes:
        raise InputError(
            f"{file} does not name its classes and preprocessing. "
            "Add them: hvdtrain export --weights FILE --arch NAME --classes FILE --output model.safetensors"
        )
    config = layered([defaults.stated_by_weights(origin), preprocessing])
    unknown = tuple(name for name in origin.unknown_preprocessing if preprocessing.get(name) is None)
    of_model = part(config, Preprocessing)
    of_model = of_model if unknown else of_model.per_channel()
    if not unknown and not of_model.keeps_whole and of_model.resize_size < short_side(of_model.image_size):
        raise InputError(f"image_size is {shown(of_model.image_size)}, so pass a resize_size of at least that.")
    if model is None:
        if not arch and factory.is_factory(config.arch):
            raise InputError(
                f"{file} names the model {config.arch!r}, and importing that would run its code. "
                f"If you trust it, pass arch={config.arch!r}."
            )
        if not arch and ":" not in config.arch and config.arch not in catalogue.names():
            raise InputError(f"{file} holds the weights of your own {config.arch}. Build one, and pass it as model=.")
        assert config.image_size
        model = catalogue.build(
            arch or config.arch,
            len(origin.classes),
            config.image_size,
            0,
            channels=of_model.channel_count,
            model_kwargs=config.model_kwargs,
            has_blur_pool=config.blur_pool,
        )
    state_dicts.load_into(model.train(), tensors, file, classes=len(origin.classes), training=False)
    if scale := TargetScale.stored(origin.target_scale):
        model = InOwnUnits(model, scale)
    return Classifier(model.to(device).eval(), origin.classes, Transform(of_model, unknown), target_form(config))
