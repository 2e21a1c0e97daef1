"""Decides a run's channels from a sample of its images: colour, grey or stored bands, and their mean and deviation."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from hvdtrain.data.augmentation.preprocessing import Channels, Preprocessing
from hvdtrain.data.classes import Known
from hvdtrain.data.decoding import bands, decode
from hvdtrain.data.decoding.bands import Format
from hvdtrain.data.decoding.files import OtherBands, Unreadable
from hvdtrain.data.formats.listing import ARRAYS, EXTENSIONS
from hvdtrain.data.formats.source import Source
from hvdtrain.data.manifest import Part
from hvdtrain.errors import InputError
from hvdtrain.plan import randomness
from hvdtrain.system import heartbeat
from hvdtrain.system.notices import Notices

_ANY_FILE, _TIFF_OR_ARRAY = (*EXTENSIONS, ARRAYS), (".tif", ".tiff", ARRAYS)
_FEW, _FOR_FORMAT, _FOR_STATISTICS, _MOST_BYTES = 4, 20, 256, 512 << 20
_STRAYS = 0.1  # the share of a sample that may be of another format, and is then unreadable
_MOST_VALUES = 4096  # of each image and channel, for the statistics
_FAR = 10  # standard deviations
_SWAMPED = 20  # times the spread of the middle 80% of a band's values
_ALPHA_AS_TRANSPARENCY = (
    "The alpha band of these images looks like data, such as infrared. It is taken for transparency, so the images "
    "fade to white. If it is data, pick the model's bands, as in --bands 1 2 3."
)


def _sample(part: Part, count: int, extensions: Sequence[str] = _ANY_FILE) -> Iterator[bytes]:
    rows = part.all_rows
    chosen = rows[randomness.permutation(randomness.derive("channels"), len(rows))[:count]]
    return itertools.islice(part.source.files(chosen.tolist(), extensions), count)


def with_channels(asked: Preprocessing, part: Part, known: Known, notices: Notices, *, training: bool) -> Preprocessing:
    """Fills in `channels` and `stored_bands`. A new run follows its images wherever RGB would lose something."""
    if known.is_resumed or asked.stored_bands:
        return counted(asked)
    is_open = training and asked.channels is None and not asked.bands
    if not asked.has_bands:
        may_follow = is_open or "channels" in known.stated
        if not may_follow and _are_more_than_pictures(part, (".png",)):  # TIFF files and arrays are refused next
            notices.add(_ALPHA_AS_TRANSPARENCY)
        if not (may_follow and _are_more_than_pictures(part, (*_TIFF_OR_ARRAY, ".png"))):
            is_grey = is_open and known.channels_of_weights == Channels(1) and _are_grey(part)
            return asked._replace(channels=1 if is_grey else asked.channel_count)
    found = _usual_format(part)
    if not asked.has_bands and asked.channels not in (None, found.bands):
        if found.bands in (2, 4):  # TIFF files and arrays are refused next, and only PNG files go on
            notices.add(_ALPHA_AS_TRANSPARENCY)
        return asked
    of_weights = known.channels_of_weights
    if is_open and of_weights and of_weights.stored_bands and Format.parse(of_weights.stored_bands).admits(found):
        asked = asked._replace(bands=of_weights.bands)
    return counted(asked._replace(stored_bands=str(found)))


def counted(asked: Preprocessing) -> Preprocessing:
    """Fills in the number of channels, and refuses one that the bands contradict."""
    stored = Format.parse(asked.stored_bands).bands if asked.stored_bands else None
    count = len(asked.bands) or stored or asked.channel_count
    if asked.bands and stored and max(asked.bands) > stored:
        raise InputError(f"--bands names band {max(asked.bands)}, but the images have {stored}. They count from 1.")
    if asked.bands and asked.channels not in (None, count):
        raise InputError(f"--bands names {count} bands, but the model has {asked.channels} channels. Name as many.")
    if asked.channels not in (None, count):
        raise InputError(
            f"The images have {count} bands, but the model has {asked.channels} channels. "
            "Pick that many with --bands, or leave out --channels."
        )
    return asked._replace(channels=count)


def _are_more_than_pictures(part: Part, extensions: Sequence[str]) -> bool:
    def count(images: int) -> int:
        return sum(map(decode.is_more_than_a_picture, _sample(part, images, extensions)))

    return bool(count(_FEW)) and 2 * count(_FOR_FORMAT) >= min(_FOR_FORMAT, len(part.all_rows))


def _are_grey(part: Part) -> bool:
    for content in _sample(part, _FOR_FORMAT):
        with contextlib.suppress(Unreadable):
            if np.ptp(decode.open_picture(content, rotate=False).pixels(), axis=2).any():
                return False
    return True


def _usual_format(part: Part) -> Format:
    formats, reason = Counter[Format](), "there are none"
    for content in _sample(part, _FOR_FORMAT):
        try:
            formats[Format.of(bands.stored(content).values)] += 1
        except Unreadable as error:
            reason = str(error)
    if not formats:
        raise InputError(f"No sampled image beside {part.source.name(0)} can be read: {reason}. Replace them.")
    usual = formats.most_common(1)[0][0]
    others = Counter({found: count for found, count in formats.items() if not usual.admits(found)})
    if others.total() > max(1, _STRAYS * formats.total()):
        other = others.most_common(1)[0][0]
        remedy = "Convert them to one format"
        if other.scale == usual.scale:
            remedy += f", or name bands that all have, as in --bands 1 --stored-bands {usual.dtype}"
        raise InputError(f"The images beside {part.source.name(0)} have the bands {usual} and {other}. {remedy}.")
    return usual


def require_fitting_bands(sources: Sequence[Source], preprocessing: Preprocessing) -> None:
    """Refuses a split most of whose images have other bands than the run reads. A few count as unreadable."""
    decoding = preprocessing.decoding
    for source in sources:
        reasons, count = [], min(_FEW, len(source))
        for content in _sample(Part(source), count, _ANY_FILE if preprocessing.has_bands else _TIFF_OR_ARRAY):
            try:
                decode.picture_of_file(content, decoding)
            except OtherBands as reason:
                reasons.append(reason)
            except Unreadable:
                continue
        if 2 * len(reasons) >= count:
            remedy = "Pick the bands with --bands, or train a model without --channels, which then takes all"
            if preprocessing.has_bands:
                remedy = "Give images like the run's, or state their format with --stored-bands and pick --bands"
            raise InputError(f"An image beside {source.name(0)} cannot be used: {reasons[0]}. {remedy}.")


def with_statistics(
    asked: Preprocessing, train: Part | None, known: Known, notices: Notices | None = None
) -> Preprocessing:
    """Fills in a mean and a deviation for each channel: the user's, the weights', or those of `train`, if given."""
    open_names = [name for name in ("mean", "std") if name not in known.stated]
    if known.is_resumed:
        return asked.per_channel()
    if not open_names or _statistics_hold(asked, known, is_new_run=train is not None):
        if train and asked.has_bands:
            measured = _measured(train, asked, Notices())
            if len(open_names) == 2:
                _require_near(asked.per_channel(), measured)
        return asked.per_channel()
    has_rgb_weights = known.channels_of_weights == Channels(3)
    is_grey_picture = asked.channel_count == 1 and not asked.has_bands
    if has_rgb_weights and (is_grey_picture or (train is None and _looks_like_a_picture(asked))):
        if asked.channel_count == 1:
            asked = asked._replace(**{name: (float(np.mean(getattr(asked, name))),) for name in open_names})  # type: ignore[arg-type]
        return asked.per_channel()
    if train is None:
        raise InputError(
            "The weights do not say how to normalise these bands, in this range. Leave out --bands and --pixel-range, "
            "or give --mean and --std too. RGB weights take three bands with a --pixel-range from black to white."
        )
    measured = _measured(train, asked, notices or Notices())
    return asked._replace(**{name: measured[name] for name in open_names}).per_channel()  # type: ignore[arg-type]


def _require_near(asked: Preprocessing, measured: dict[str, tuple[float, ...]]) -> None:
    """Refuses a mean and a deviation of the weights' that would put a band of the new images far from 0."""
    distances = abs(np.subtract(measured["mean"], asked.mean)) / np.maximum(asked.std, measured["std"])
    if distances.max() > _FAR:
        mean, std = _listed(measured["mean"]), _listed(measured["std"])
        raise InputError(
            f"The weights have learnt images with the means {_listed(asked.mean)}, and these have {mean}. "
            f"Bring them to the same units, or give --mean {mean} --std {std}"
        )


def _listed(values: tuple[float, ...]) -> str:
    return " ".join(f"{value:.6g}" for value in values)


def _looks_like_a_picture(asked: Preprocessing) -> bool:
    return asked.channel_count in (1, 3) and (asked.is_8_bit or bool(asked.pixel_range))


def _statistics_hold(asked: Preprocessing, known: Known, *, is_new_run: bool) -> bool:
    """Returns whether the mean and deviation at hand, which are the weights' or ImageNet's, are for these channels."""
    of_weights = known.channels_of_weights or Channels(3)
    has_new_scale = asked.has_bands and asked.pixel_range != known.range_of_weights
    if not is_new_run:
        # With --stored-bands, the user says where the same bands lie in other files.
        has_same_bands = of_weights.bands == asked.bands or "stored_bands" in known.stated
        is_alike = has_same_bands and not has_new_scale if of_weights.has_bands else not asked.has_bands
        return of_weights.channels == asked.channel_count and is_alike
    return of_weights == Channels(asked.channel_count, asked.bands, asked.stored_bands) and not has_new_scale


@heartbeat.doing("working", "measuring the channels")
def _measured(train: Part, preprocessing: Preprocessing, notices: Notices) -> dict[str, tuple[float, ...]]:
    decoding, samples, read = preprocessing.decoding, [], 0
    decoding = decoding._replace(bands=decoding.bands and decoding.bands._replace(fill=None))
    for number, content in enumerate(_sample(train, _FOR_STATISTICS)):
        with contextlib.suppress(Unreadable):
            pixels = decode.picture_of_file(content, decoding).pixels()
            flat = pixels.reshape(-1, pixels.shape[2])
            if len(flat) > _MOST_VALUES:
                flat = flat[np.random.default_rng(number).integers(len(flat), size=_MOST_VALUES)]
            samples.append(flat / np.float32(255) if flat.dtype == np.uint8 else flat)
            read += max(len(content), pixels.nbytes)
        if read > _MOST_BYTES and len(samples) >= _FOR_FORMAT:
            break
    if not samples:
        raise InputError(f"No sampled image beside {train.source.name(0)} can be read. `hvdtrain check-data` says why.")
    values, means, deviations = np.concatenate(samples), [], []
    if preprocessing.pixel_range and np.nanmin(values) == np.nanmax(values):
        raise InputError(
            "All sampled values lie outside --pixel-range {:g} {:g}. Give the range of these images.".format(
                *preprocessing.pixel_range
            )
        )
    for band, of_band in zip(preprocessing.bands or itertools.count(1), values.T, strict=False):
        present = of_band[~np.isnan(of_band)].astype(np.float64)
        mean, deviation = (present.mean(), present.std()) if len(present) else (0.0, 0.0)
        low, high = np.quantile(present, [0.1, 0.9]) if len(present) else (0.0, 0.0)
        if 0 < _SWAMPED * (high - low) < deviation:
            notices.add(
                f"Most values of band {band} lie from {low:g} to {high:g}, but some reach from {present.min():g} to "
                f"{present.max():g}. If those mark missing values, save them as NaN, or clip them with --pixel-range."
            )
        means.append(_rounded(mean))
        deviations.append(_rounded(deviation) if deviation > 1e-7 * abs(mean) else 1.0)  # a constant band stays at 0
    return {"mean": tuple(means), "std": tuple(deviations)}


def _rounded(value: float) -> float:
    """Returns the shortest decimal that gives the same float32, in which images are normalised."""
    return float(str(np.float32(value)))
