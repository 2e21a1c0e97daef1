"""Runs the user's `transform` and `val_transform` on hvdtrain's own images, in place of our crops and augmentation.

A result of 8 bits is normalised by the run's mean and deviation. A result of floats is the model's input as it is.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image

from hvdtrain.data.decoding.decode import Picture, Pixels, as_image, as_pixels, is_picture
from hvdtrain.data.decoding.sizes import shown, sides, size_of
from hvdtrain.data.images import ImageSplit
from hvdtrain.data.own.generators import Generators
from hvdtrain.data.own.seeded import SeededSplit, seed_sample
from hvdtrain.data.split import Batch, Data
from hvdtrain.errors import InputError
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.system import heartbeat, seeding

UserTransform = Callable[..., Any]


class TransformedImages(SeededSplit, ImageSplit):
    def __init__(self, split: ImageSplit, function: UserTransform, title: str) -> None:
        super().__init__(**vars(split))
        self._function, self.title = function, title
        self._is_albumentations = any(kind.__module__.startswith("albumentations.") for kind in type(function).__mro__)

    @property
    def owners(self) -> tuple[Any, ...]:
        return (self._function,)

    def _load(self, request: BatchRequest, generators: Generators) -> Batch:
        results: list[Pixels] = []

        def prepare(picture: Picture, place: int, _done: int) -> None:
            pixels = np.array(picture.pixels())  # a copy, which the transform may change
            seed_sample(request, place, generators)
            with heartbeat.reading(f"{self.title} for image {request.indices[place]}"):
                results.append(self._as_pixels(self._applied(pixels)))
            if (results[-1].shape, results[-1].dtype) != (results[0].shape, results[0].dtype):
                raise InputError(
                    f"{self.title} returns {_described(results[0])} for one image and {_described(results[-1])} for "
                    "another. End it with a Resize or a crop to one size."
                )

        targets, skipped = self.read_each(request, prepare)
        pixels = np.stack(results) if results else np.empty((0, 1, 1, 1), np.float32)
        return self.batch_of(request, pixels, targets, skipped)

    def _applied(self, pixels: Pixels) -> Any:
        if self._is_albumentations:
            return self._function(image=pixels)["image"]
        return self._function(as_image(pixels) if is_picture(pixels) else torch.from_numpy(pixels).permute(2, 0, 1))

    def _as_pixels(self, result: Any) -> Pixels:
        """Brings a PIL image, a tensor with its channels first, or an array with its channels last to the last form."""
        if isinstance(result, Image.Image) and result.mode in ("L", "RGB"):
            return as_pixels(result)
        if isinstance(result, torch.Tensor) and result.ndim in (2, 3):
            tensor = result.detach().as_subclass(torch.Tensor).cpu()
            tensor = tensor.float() if tensor.is_floating_point() else tensor
            result = (tensor.permute(1, 2, 0) if tensor.ndim == 3 else tensor).numpy()
        is_image = isinstance(result, np.ndarray) and result.ndim in (2, 3)
        if is_image and (result.dtype == np.uint8 or result.dtype.kind == "f"):
            return np.array(np.atleast_3d(result), np.uint8 if result.dtype == np.uint8 else np.float32, order="C")
        raise InputError(
            f"{self.title} returns a {type(result).__name__} {getattr(result, 'shape', '')}. Make it return one image: "
            "a PIL image, or a tensor or an array of uint8 or floats."
        )

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        if batch.inputs.dtype == torch.uint8:
            return super().to_device(batch, device)
        batch = super(ImageSplit, self).to_device(batch, device)
        return batch._replace(inputs=batch.inputs.permute(0, 3, 1, 2))

    def example(self) -> Pixels | None:
        """Returns what the transform makes of the first readable image that is tried."""
        with seeding.preserved():
            return next((batch.inputs[0].numpy() for batch in map(self.load, self.probes()) if batch.size), None)


def _described(pixels: Pixels) -> str:
    return f"{pixels.shape[2]} channels of {pixels.shape[0]}x{pixels.shape[1]} px in {pixels.dtype}"


def applied(
    data: Data[ImageSplit], transform: UserTransform | None, val_transform: UserTransform | None, *, has_own_model: bool
) -> Data[ImageSplit]:
    """Returns the data with the user's transforms, and refuses those that would show the model two kinds of input."""

    def own(split: ImageSplit | None, function: UserTransform | None, title: str) -> ImageSplit | None:
        return TransformedImages(split, function, title) if split and function is not None else split

    train, val = own(data.train, transform, "transform"), own(data.val, val_transform, "val_transform")
    test = own(data.test, val_transform, "val_transform")
    assert data.preprocessing
    channels, size = data.preprocessing.channel_count, data.preprocessing.image_size
    results = {x.title: x.example() for x in (train, val or test) if isinstance(x, TransformedImages)}
    examples = {title: result for title, result in results.items() if result is not None}
    for title, example in examples.items():
        if example.shape[2] != channels and (example.dtype == np.uint8 or not has_own_model):
            raise InputError(
                f"{title} returns {_described(example)}, but the run has {channels} channels. Set channels or bands, "
                "and keep their number. A tensor has its channels first, and an array has them last."
            )
    in_floats = [title for title, example in examples.items() if example.dtype != np.uint8]
    if len(in_floats) == 1 and train and (val or test):
        other = "val_transform" if in_floats == ["transform"] else "transform"
        raise InputError(
            f"{in_floats[0]} returns floats, which go to the model as they are, so the other images would be "
            f"normalised differently. Pass a {other} that normalises them in the same way."
        )
    trained = examples.get("transform")
    if trained is not None and val_transform is None and (val or test) and trained.shape[:2] != sides(size):
        raise InputError(
            f"transform returns {_described(trained)}, but validation would be at {shown(size)} px. "
            f"Set image_size={size_of(*trained.shape[:2])}, or pass a val_transform."
        )
    return dataclasses.replace(data, train=train, val=val, test=test)
