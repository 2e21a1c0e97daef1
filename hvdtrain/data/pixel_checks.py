"""Settles a data set's pixel range before a run, from a sample of its images."""

import contextlib
from collections.abc import Iterator, Sequence

from hvdtrain.data.classes import Known
from hvdtrain.data.decoding import decode, pixel_range
from hvdtrain.data.decoding.pixel_range import Extent, Range
from hvdtrain.data.formats.source import Source
from hvdtrain.errors import InputError
from hvdtrain.plan import randomness

_MAY_BE_DEEP = (".png", ".tif", ".tiff", ".pgm", ".ppm", ".pnm", ".jp2")
_TIFF, _FEW = (".tif", ".tiff"), 4
_HEIF = (".heic", ".heif", ".hif")
_LOOKED_AT, _MOST_READ, _MOST_BYTES = 512, 64, 256 << 20  # of each source


def _sample(source: Source) -> list[int]:
    """Spread over all its classes, and mixed, so that the first few of them are too."""
    rows = range(0, len(source), -(-len(source) // _LOOKED_AT))
    return [rows[place] for place in randomness.permutation(0, len(rows))]


def _extents(source: Source) -> Iterator[Extent]:
    read = 0
    for _, content in zip(range(_MOST_READ), source.files(_sample(source), _MAY_BE_DEEP), strict=False):
        read += len(content)
        with contextlib.suppress(decode.Unreadable):
            if stored := decode.deep_values(content):
                read += stored.colour.nbytes
                yield Extent.of(stored.colour)
        if read > _MOST_BYTES:
            return


def has_deep_images(sources: Sequence[Source]) -> bool:
    return any(True for source in sources for _ in _extents(source))


def require_decoders(sources: Sequence[Source]) -> None:
    """So that a job does not learn of a missing one from its loaders."""
    for source in sources:
        if decode.is_heif(next(source.files(_sample(source), _HEIF), b"")):
            decode.register_heif()


def require_plain_pictures(sources: Sequence[Source]) -> None:
    """Refuses a data set of TIFF files with further bands or pages. A few among others count as unreadable."""
    for source in sources:
        sample = _sample(source)[:_FEW]
        problems = list(filter(None, (_surplus(source, row) for row in sample)))
        if 2 * len(problems) >= len(sample):
            raise InputError(
                f"{problems[0]}. hvdtrain trains on one grey or RGB picture from each file. "
                "Save the bands or the page that you want as a file of their own."
            )


def _surplus(source: Source, row: int) -> str | None:
    for content in source.files([row], _TIFF):
        try:
            decode.open_picture(content, rotate=False)
        except decode.MoreThanRgb as reason:
            return f"{source.name(row)} cannot be used: {reason}"
        except decode.Unreadable:
            continue
    return None


def settle(sources: Sequence[Source], given: Range | None, known: Known) -> tuple[Range | None, list[str]]:
    """The range, and notices. A given one holds, though one that the weights bring must suit the data."""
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
