"""Looks at a sample of the images before a run: for their channels, their pixel range, and missing decoders."""

import contextlib
from collections.abc import Iterator, Sequence

from hvdtrain.data import channels
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.data.classes import Known
from hvdtrain.data.decoding import decode, files, pixel_range
from hvdtrain.data.decoding.pixel_range import Extent, Range
from hvdtrain.data.formats.source import Source
from hvdtrain.data.manifest import Manifest, Part
from hvdtrain.errors import InputError
from hvdtrain.plan import randomness
from hvdtrain.system.notices import Notices

_MAY_BE_DEEP = (".png", ".tif", ".tiff", ".pgm", ".ppm", ".pnm", ".jp2")
_HEIF = (".heic", ".heif", ".hif")
_LOOKED_AT, _MOST_READ, _MOST_BYTES = 512, 64, 256 << 20  # of each source
_WHOLE_RANGES = [(0.0, 65535.0), (0.0, 1.0)]  # as 16 bits and floats are read without a --pixel-range


def settled(
    manifest: Manifest, preprocessing: Preprocessing, known: Known, notices: Notices, *, training: bool
) -> Preprocessing:
    """Checks the images of a manifest, and returns the preprocessing with the channels and scales that suit them."""
    train = manifest.train if training else None
    first = train or manifest.val or Part(manifest.sources[0])
    _require_decoders(manifest.sources)
    preprocessing = channels.with_channels(preprocessing, first, known, notices, training=training)
    is_packs_range = preprocessing.pixel_range == tuple(manifest.pixels.bands.get("pixel_range") or ())
    if training and not (known.is_resumed or is_packs_range) and not _keeps_range_of_weights(preprocessing, known):
        preprocessing = preprocessing._replace(pixel_range=None)
    channels.require_fitting_bands(manifest.sources, preprocessing)
    if not preprocessing.has_bands:
        preprocessing = _with_range_of_pictures(manifest, preprocessing, known, notices, training=training)
    return channels.with_statistics(preprocessing, train, known, notices)


def _keeps_range_of_weights(preprocessing: Preprocessing, known: Known) -> bool:
    """Returns False if the pixel range has come with weights for images that are stored differently."""
    return (
        not known.pixel_range or preprocessing.stored_bands == (known.channels_of_weights or preprocessing).stored_bands
    )


def _with_range_of_pictures(
    manifest: Manifest, preprocessing: Preprocessing, known: Known, notices: Notices, *, training: bool
) -> Preprocessing:
    sources, pixels = manifest.sources, manifest.pixels
    if not (pixels.keeps_originals and pixels.packed_side):
        return _with_pixel_range(preprocessing, sources, known, notices)
    # A pack's training images were brought to 8 bits with one range, which must hold for its original files too.
    if not preprocessing.pixel_range and not known.predates_pixel_range:
        return preprocessing._replace(pixel_range=pixels.pixel_range)
    fitting = [pixels.pixel_range] if pixels.pixel_range else _WHOLE_RANGES
    if training and preprocessing.pixel_range not in fitting and _has_deep_images(sources):
        black, white = fitting[0]
        raise InputError(
            f"The training images of {manifest.description} were read with --pixel-range {black:g} {white:g}, and "
            "this run has another. Give that range, or pack again with the run's."
        )
    return _with_pixel_range(preprocessing, sources, known, notices)


def _with_pixel_range(
    preprocessing: Preprocessing, sources: Sequence[Source], known: Known, notices: Notices
) -> Preprocessing:
    """Returns the preprocessing with the range of the images of more than 8 bits. A resumed run keeps its own."""
    if known.is_resumed:
        return preprocessing
    found, remarks = _pixel_range(sources, preprocessing.pixel_range, known)
    notices.extend(remarks)
    return preprocessing._replace(pixel_range=found)


def _sample(source: Source) -> list[int]:
    """Returns rows from all over the source, shuffled, so that even the first few come from different classes."""
    rows = range(0, len(source), -(-len(source) // _LOOKED_AT))
    return [rows[place] for place in randomness.permutation(0, len(rows))]


def _extents(source: Source) -> Iterator[Extent]:
    read = 0
    for _, content in zip(range(_MOST_READ), source.files(_sample(source), _MAY_BE_DEEP), strict=False):
        read += len(content)
        with contextlib.suppress(files.Unreadable):
            if stored := decode.deep_values(content):
                read += stored.colour.nbytes
                yield Extent.of(stored.colour)
        if read > _MOST_BYTES:
            return


def _has_deep_images(sources: Sequence[Source]) -> bool:
    return any(True for source in sources for _ in _extents(source))


def _require_decoders(sources: Sequence[Source]) -> None:
    """Refuses HEIC images without their decoder now, and not in the loaders once training has begun."""
    for source in sources:
        if files.is_heif(next(source.files(_sample(source), _HEIF), b"")):
            files.register_heif()


def _pixel_range(sources: Sequence[Source], given: Range | None, known: Known) -> tuple[Range | None, list[str]]:
    """Returns the pixel range and notices. A given range holds, but one that the weights bring must suit the data."""
    if not (extents := [extent for source in sources for extent in _extents(source)]):
        return given, []
    every = pixel_range.whole(extents)
    seen = f"a sample has values from {every.low:g} to {every.high:g}"
    if not given and known.predates_pixel_range and not every.is_float:
        return None, [
            f"The weights were trained with 16 bits as 0 to 65535, so these are too; {seen}. {pixel_range.ASK}"
        ]
    if not given:
        found = pixel_range.infer(extents)
        scale = "0 to 65535, or as floats 0 to 1" if found is None else "{:g} to {:g}".format(*found)
        return found, [f"Images of more than 8 bits are read as {scale}, since {seen}. --pixel-range sets another."]
    black, white = given
    reach = (every.high - black) / (white - black) if every.fits(black, white) else 0
    if reach > 1 / 2:
        return given, []
    problem = f"--pixel-range {black:g} {white:g}, but {seen}"
    if known.pixel_range and reach <= 1 / 8:
        raise InputError(f"The weights were trained with {problem}. {pixel_range.ASK}")
    return given, [f"The images are read with {problem}."]
