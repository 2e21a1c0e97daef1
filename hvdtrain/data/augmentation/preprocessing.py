"""The settings that say how an image becomes a model's input. Checkpoints and exports store them."""

from typing import NamedTuple, Self

from hvdtrain.data.augmentation.transforms import CentreCrop, Fill, Transform, WholeImage
from hvdtrain.data.decoding.bands import Bands, Format
from hvdtrain.data.decoding.decode import Decoding
from hvdtrain.data.decoding.sizes import Size
from hvdtrain.errors import InputError


class Channels(NamedTuple):
    """What a model's input channels are: grey or RGB, or else bands as the images store them."""

    channels: int
    bands: tuple[int, ...] = ()
    stored_bands: str | None = None

    @property
    def has_bands(self) -> bool:
        return bool(self.bands or self.stored_bands) or self.channels not in (1, 3)

    def places_of(self, other: "Channels") -> list[int] | None:
        """Returns where the other's channels lie among these, if it has only picked anew from the same bands."""
        ours, theirs = (list(x.bands or range(1, x.channels + 1)) for x in (self, other))
        is_picked = self.stored_bands and self.stored_bands == other.stored_bands and set(theirs) <= set(ours)
        return [ours.index(band) for band in theirs] if is_picked and theirs != ours else None


class Preprocessing(NamedTuple):
    """How an image is decoded, resized and normalised for a model."""

    image_size: Size
    resize_size: int
    squash: bool
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    exif_rotate: bool
    pixel_range: tuple[float, ...] | None
    resize_mode: str | None = None
    channels: int | None = None
    bands: tuple[int, ...] = ()
    stored_bands: str | None = None

    @property
    def keeps_whole(self) -> bool:
        return self.resize_mode in ("pad", "squash")

    @property
    def channel_count(self) -> int:
        return self.channels or len(self.bands) or 3

    @property
    def input_channels(self) -> Channels:
        return Channels(self.channel_count, self.bands, self.stored_bands)

    @property
    def has_bands(self) -> bool:
        return self.input_channels.has_bands

    @property
    def is_8_bit(self) -> bool:
        return self.decoding.is_8_bit

    @property
    def decoding(self) -> Decoding:
        if not self.has_bands:
            return Decoding(self.exif_rotate, self.pixel_range, grey=self.channel_count == 1)
        stored = Format.parse(self.stored_bands) if self.stored_bands else None
        fill = self.mean if len(self.mean) == self.channel_count else None
        return Decoding(self.exif_rotate, self.pixel_range, bands=Bands(self.channel_count, self.bands, stored, fill))

    @property
    def mean_pixel(self) -> Fill:
        """The decoded values that are normalised to 0, with which images are padded and erased."""
        return tuple(min(255, max(0, round(255 * x))) for x in self.mean) if self.is_8_bit else self.mean

    def validation_transform(self) -> Transform:
        if not self.keeps_whole:
            return CentreCrop(self.image_size, self.resize_size, self.interpolation, self.squash)
        return WholeImage(self.image_size, self.interpolation, self.mean_pixel if self.resize_mode == "pad" else None)

    def per_channel(self) -> Self:
        """Returns the same settings with a mean and a deviation for each channel, where one number stands for all."""
        return self._replace(mean=self._for_each("mean", self.mean), std=self._for_each("std", self.std))

    def _for_each(self, name: str, values: tuple[float, ...]) -> tuple[float, ...]:
        count = self.channel_count
        if len(values) != count and len(set(values)) > 1:
            raise InputError(
                f"--{name} has {len(values)} numbers, but the images have {count} channel{'s' * (count > 1)}. "
                "Give one number, or one for each."
            )
        return values if len(values) == count else values[:1] * count
