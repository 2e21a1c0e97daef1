"""A split of labelled images. The loaders crop them into batches, which are normalised on the device."""

import dataclasses
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from hvdtrain.data.augmentation.distortion import Distortion
from hvdtrain.data.augmentation.transforms import Transform
from hvdtrain.data.decoding.decode import Decoding, Picture, Pixels, as_image, is_picture
from hvdtrain.data.decoding.files import Unreadable
from hvdtrain.data.decoding.sizes import Size, sides
from hvdtrain.data.formats.source import Reader, Source
from hvdtrain.data.split import Batch, Loadable, Split
from hvdtrain.data.targets.base import ClassTargets, Targets
from hvdtrain.errors import InputError
from hvdtrain.plan import randomness
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.storage.cache import Cache, Piece
from hvdtrain.system.text import printable

_SAMPLED_FOR_FINGERPRINT = 8


@dataclass(eq=False)
class ImageSplit(Split):
    """The images of a `Source`, or some of them, with their targets and the transform that crops them."""

    source: Source
    encoding: Targets
    transform: Transform
    statistics: tuple[tuple[float, ...], tuple[float, ...]]  # each channel's mean, and its standard deviation
    is_training: bool
    skips: bool = True  # whether an unreadable image is left out, instead of being an error
    decoding: Decoding = Decoding()  # noqa: RUF009 (a tuple)
    rows: NDArray[np.int32] | None = None  # the source's images that belong to this split, if not all do
    sizes: Sequence[Size] = ()  # the crop's size in each epoch, if it grows
    distortion: Distortion | None = None
    alternates_flips: bool = False

    def __len__(self) -> int:
        return len(self.source if self.rows is None else self.rows)

    def row(self, index: int) -> int:
        return index if self.rows is None else int(self.rows[index])

    def name(self, index: int) -> str:
        return self.source.name(self.row(index))

    def unique_name(self, index: int) -> str:
        return self._renamed.get(self.row(index)) or self.name(index)

    @functools.cached_property
    def _renamed(self) -> dict[int, str]:
        """The images whose names need a number. Only those in archives can, and streamed ones are not all known."""
        if not self.source.archive_names() or len(self.source.known_labels()) < len(self.source):
            return {}
        both = enumerate(zip(self.source.names(), self.source.unique_names(), strict=True))
        return {row: unique for row, (name, unique) in both if name != unique}

    def keys(self) -> list[bytes]:
        names, seen = [], Counter[bytes]()
        for name in self.source.relative_names():
            seen[name] += 1
            names.append(b"%s#%d" % (name, seen[name]))
        return [b"%s:%d" % (names[row], self.source.file_size(row)) for row in map(self.row, range(len(self)))]

    def read(self, index: int) -> tuple[Picture, int]:
        return next(self.readers(BatchRequest(np.array([index]))))()

    def readers(self, request: BatchRequest) -> Iterator[Reader]:
        """Returns one function for each requested image, which opens it and returns it with its target's code."""

        def with_class(read: Reader) -> tuple[Picture, int]:
            picture, label = read()
            return picture, int(self.encoding.code_of_label[label])

        rows = [self.row(index) for index in request.indices.tolist()]
        return (functools.partial(with_class, read) for read in self.source.readers(rows, self.decoding))

    @property
    def cache(self) -> Cache | None:
        return self.source.cache

    def pieces(self, request: BatchRequest) -> Iterable[Piece]:
        return self.source.pieces([self.row(index) for index in request.indices.tolist()])

    def shard_sizes(self) -> NDArray[np.int64] | None:
        """Counts the images of this split in each shard that holds any, or returns None if there are no shards."""
        if (shards := self.source.shards()) is None:
            return None
        sizes = (
            shards.sizes if self.rows is None else np.diff(np.searchsorted(self.rows, np.cumsum([0, *shards.sizes])))
        )
        return sizes[sizes > 0]

    def targets(self) -> NDArray[np.int64]:
        labels = self.source.labels()
        return self.encoding.code_of_label[labels if self.rows is None else labels[self.rows]]

    def class_counts(self, classes: int) -> NDArray[np.int64]:
        return self.encoding.class_counts(self.targets(), classes)

    def strata(self) -> NDArray[np.int64]:
        assert isinstance(self.encoding, ClassTargets)
        return self.encoding.strata(self.targets())

    def batch_targets(self, targets: list[int]) -> Tensor:
        return self.encoding.batch(targets)

    def target_notices(self, classes: Sequence[str]) -> list[str]:
        """Warns of targets in this split that may surprise the user, such as images without any label."""
        return self.encoding.notices(self.targets, classes, training=self.is_training)

    def thumbnail(self, index: int, side: int) -> Image.Image:
        (image := self.shown(self.source.picture(self.row(index), self.decoding).pixels())).thumbnail((side, side))
        return image

    def shown(self, pixels: Pixels) -> Image.Image:
        """Returns pixels as a person can look at them. Bands are normalised, and averaged into up to three colours."""
        if is_picture(pixels):
            return as_image(pixels)
        mean, deviation = np.array(self.statistics)
        normalised = (pixels / (255 if pixels.dtype == np.uint8 else 1) - mean) / deviation
        groups = np.array_split(normalised, 3 if len(mean) > 2 else 1, axis=2)
        return as_image((128 + 51 * np.dstack([group.mean(2) for group in groups])).clip(0, 255).astype(np.uint8))

    def skip(self, index: int, reason: Unreadable) -> str:
        """Returns a line that names an unreadable image and the reason, or raises if this split may not skip images."""
        if not self.skips:
            raise InputError(
                f"The validation image {printable(self.name(index))} cannot be read: {reason}. "
                "Replace it, or leave such images out with --skip-unreadable."
            ) from None
        return f"{self.name(index)}: {reason}"

    def transform_for(self, request: BatchRequest) -> Any:
        transform: Any = self.transform
        return dataclasses.replace(transform, size=self.sizes[request.epoch]) if self.sizes else transform

    def draws(self, request: BatchRequest) -> list[list[float]]:
        """Returns the random numbers from which the transform chooses each image's crop and flips.

        With alternating flips (Jordan, arXiv 2404.00498), an image's last number changes between the lower and the
        upper half of its range from each epoch to the next.
        """
        assert request.seeds is not None
        draws = randomness.uniforms(request.seeds, self.transform.draws)
        if self.alternates_flips:
            begins_upper = randomness.uniforms(request.indices.astype(np.uint64), 1)[:, 0] < 0.5
            draws[:, -1] = draws[:, -1] % 0.5 + 0.5 * ((begins_upper + request.epoch) % 2)
        return draws.tolist()

    def load(self, request: BatchRequest) -> Batch:
        count, transform = len(request.indices), self.transform_for(request)
        seeds = np.zeros(count, np.uint64) if request.seeds is None else request.seeds
        shape = (count, *sides(transform.size), len(self.statistics[0]))
        pixels = np.empty(shape, np.uint8 if self.decoding.is_8_bit else np.float32)
        all_draws = self.draws(request._replace(seeds=seeds))

        def prepare(picture: Picture, place: int, done: int) -> None:
            transform(picture, all_draws[place], pixels[done])
            if self.distortion:
                self.distortion(pixels[done], int(seeds[place]))

        return self.batch_of(request, pixels, *self.read_each(request, prepare))

    def read_each(
        self, request: BatchRequest, prepare: Callable[[Picture, int, int], None]
    ) -> tuple[list[int], dict[int, str]]:
        """Calls `prepare` with each readable image, its place in the request, and the number of those before it.

        Returns their targets, and by their places what is wrong with the other images.
        """
        targets: list[int] = []
        skipped: dict[int, str] = {}
        for place, (read, index) in enumerate(zip(self.readers(request), request.indices.tolist(), strict=True)):
            try:
                picture, target = read()
                prepare(picture, place, len(targets))
                targets.append(target)
            except Unreadable as reason:
                skipped[place] = self.skip(index, reason)
        return targets, skipped

    def batch_of(self, request: BatchRequest, pixels: Pixels, targets: list[int], skipped: dict[int, str]) -> Batch:
        """Makes a batch of the first images in `pixels`, one for each target."""
        size = len(targets)
        inputs = torch.from_numpy(pixels[:size])
        if self.is_training and size == 1 and skipped:  # BatchNorm needs two images, and a copy changes no mean
            inputs, targets = inputs.repeat(2, 1, 1, 1), targets * 2
        rows = np.delete(request.indices, list(skipped)) if skipped else request.indices
        return Batch(inputs, self.batch_targets(targets), size, tuple(skipped.values()), tuple(skipped), rows=rows)

    def fingerprint(self) -> str:
        # No validation image's content is in it, since replacing a damaged one must not stop a resume.
        sampled = range(0, len(self), -(-len(self) // _SAMPLED_FOR_FINGERPRINT)) if self.is_training else ()
        digest = hashlib.sha256(self.source.digest([self.row(index) for index in sampled]))
        digest.update(self.encoding.fingerprint())
        return f"{len(self)} images, {digest.hexdigest()[:12]}"

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        """Copies a batch to the device and normalises it there. The result is channels_last."""
        batch = super().to_device(batch, device)
        mean, deviation = _statistics_of_row(self.statistics, batch.inputs.shape[2], device)
        inputs = batch.inputs
        centred = inputs.float().div_(255).sub_(mean) if inputs.dtype == torch.uint8 else inputs - mean
        return batch._replace(inputs=centred.div_(deviation).permute(0, 3, 1, 2))


@functools.cache
def _statistics_of_row(statistics: tuple[tuple[float, ...], ...], width: int, device: torch.device) -> Tensor:
    """Repeats the channels' means and deviations along a row of pixels, so that a CPU can vectorise normalising."""
    return torch.tensor([[values] * width for values in statistics], device=device)


@dataclass(eq=False)
class ImageWork(Loadable):
    """The base of tasks that use the loaders on a split's images without making batches, such as packing."""

    split: ImageSplit

    @property
    def cache(self) -> Cache | None:
        return self.split.cache

    def pieces(self, request: BatchRequest) -> Iterable[Piece]:
        return self.split.pieces(request)
