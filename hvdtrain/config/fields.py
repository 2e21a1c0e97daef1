"""The types that a setting's value can have, with their validation, and the metadata that each setting carries."""

import contextlib
import os
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, ConfigDict, Field, TypeAdapter, ValidationError

from hvdtrain.system import limits
from hvdtrain.system.address import is_address, public
from hvdtrain.system.keywords import keywords, literal

_DECIMAL = r"(\d+\.?\d*|\.\d+)"
_TIMM_POLICY = (
    rf"rand(-(m\d+|mmax\d+|mstd{_DECIMAL}|n\d\d?|inc[01]|p(0?\.\d+|1(\.0*)?)|t(3a|3aw|weights)))+"
    rf"|(original|originalr|v0|v0r|3a)(-mstd{_DECIMAL})?"
)


@dataclass(frozen=True)
class About:
    """A setting's metadata: its help text, its other flags, and how commands and resumes treat it."""

    group: str
    help: str
    metavar: str
    # On a resume: "fixed" defines the run, so a change is refused. "kept" may change, and is the run's value when it
    # is not given. "free" belongs to one launch, and is not carried over.
    resume: Literal["fixed", "kept", "free"] = "fixed"
    on_change: str = ""  # the notice when a resume changes it; giving one implies resume="kept"
    aliases: tuple[str, ...] = ()
    old_flags: tuple[str, ...] = ()  # other scripts' spellings, which stay out of --help
    if_bare: str = ""  # its value when the flag is given without one
    common: bool = False  # shown in --help, and not only in --help-all
    in_eval: bool = False  # `hvdtrain eval` takes it too
    per_host: bool = False  # the workers of one job may differ in it
    is_input: bool = False  # a path to read, which is stored absolute
    replaced_by: tuple[str, ...] = ()  # it has no effect with these arguments of Trainer, or with "loop" in a Loop


def setting(group: str, default: Any, help: str, metavar: str = "N", **about: Any) -> Any:
    """Declares a field of `TrainConfig`, with its default and its help. The other keywords are those of `About`."""
    if "on_change" in about:
        about["resume"] = "kept"
    field = Field(default)
    field.metadata.append(About(group, help, metavar, **about))
    return field


def _path_text(value: Any) -> Any:
    return public(os.path.expanduser(value)) if isinstance(value, str | os.PathLike) else value


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _rate(value: Any) -> Any:
    if value == "auto":
        return value
    try:
        return _AMOUNT.validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, ")
        raise ValueError("should be a valid number, or auto" if "unable" in reason else reason) from None


def _as_list(value: Any) -> Any:
    words = value if isinstance(value, list | tuple) else [value]
    return [part for word in words for part in (_split(word) if isinstance(word, str) else [word])]


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _with_commas(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _for_channels(values: tuple[float, ...]) -> tuple[float, ...]:
    if not 0 < len(values) <= limits.BANDS:
        raise ValueError("should be one number, or one for each channel")
    return values


def _size(value: Any) -> Any:
    given = re.split(r"\s*[xX\u00d7]\s*", value.strip()) if isinstance(value, str) else value
    given = list(given) if isinstance(given, list | tuple) else [given]
    if len(given) not in (1, 2):
        raise ValueError("should be one number, or height x width as in 128x512")
    try:
        height, width = (_SIDE.validate_python(side) for side in (given[0], given[-1]))
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].removeprefix("Input ").removeprefix("Value error, ")) from None
    return height if height == width else (height, width)


def _band(number: int) -> int:
    if not 0 < number <= limits.BANDS:
        raise ValueError(f"bands count from 1, up to {limits.BANDS:,}")
    return number


def _stored_bands(text: str) -> str:
    if not re.fullmatch(r"([1-9]\d{0,3}x)?(bool|u?int(8|16|32|64)|float(16|32|64))", text.lower()):
        raise ValueError("should be a number of bands and their type, such as 13xuint16, or the type alone")
    return text.lower()


def _rising_pair(values: tuple[float, ...]) -> tuple[float, ...]:
    if len(values) != 2 or values[0] > values[1]:
        raise ValueError("should be two numbers, the smaller first")
    return values


def _black_and_white(values: tuple[float, ...]) -> tuple[float, ...]:
    values = (0.0, *values) if len(values) == 1 else values
    if len(values) != 2 or values[0] >= values[1]:
        raise ValueError("should be the values of black and of white, such as 0 4095")
    return values


def _column_and_value(text: str) -> str:
    if text.lower() != "none" and not all(text.partition("=")):
        raise ValueError("should be a column and a value, such as fold=0, or none")
    return text if "=" in text else "none"


def _with_epoch(text: str) -> str:
    if [name for _, name, _, _ in string.Formatter().parse(text) if name is not None] != ["epoch"]:
        raise ValueError("should hold {epoch} once, and no other braces")
    text.format(epoch=1)
    return text


def _on_a_disk(text: str) -> str:
    if is_address(text):
        raise ValueError("should be on a disk, not an address")
    return text


def _byte_size(value: Any) -> Any:
    text = re.sub(r"(?i)(?<=\d)(\s*[KMGT]i?)$", r"\1B", str(value).strip())
    with contextlib.suppress(ValidationError):
        size = int(TypeAdapter(ByteSize).validate_python(text))
        if size >= limits.LEAST_CACHE_BYTES and "bit" not in text:
            return size
    raise ValueError(
        f"should be a size with its unit, such as 200GB, and at least {limits.shown(limits.LEAST_CACHE_BYTES)}"
    )


def _betas(values: tuple[float, ...]) -> tuple[float, ...]:
    if len(values) not in (2, 3):
        raise ValueError("should be two numbers, such as 0.9 0.999, or three for Adan")
    return values


def _policy(text: str) -> str:
    policy = {"ra": "rand", "ta_wide": "trivial"}.get(text.lower(), text.lower())
    if not re.fullmatch(rf"none|trivial|rand|imagenet|augmix|{_TIMM_POLICY}", policy):  # timm ignores most mistakes
        raise ValueError(
            "should be none, trivial, rand, imagenet, augmix, or one of timm's, such as rand-m9-mstd0.5-inc1"
        )
    return policy


def _optimizer(text: str) -> str:
    if not re.fullmatch(r"sgd|adamw|lars|lamb|muon|timm:\w+", text.lower()):
        raise ValueError("should be sgd, adamw, lars, lamb, muon or timm:NAME")
    return text.lower()


def _experiment(value: Any) -> Any:
    return {"true": "hvdtrain", "false": ""}.get(str(value).lower(), value)


def _with_a_group(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    if not groups:
        raise ValueError(r"should have parentheses around the label, as in '(\w+)_\d+'")
    return pattern


def _one_or_several(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _keyword_arguments(given: Any) -> Any:
    if not isinstance(given, Mapping):
        words = given if isinstance(given, list | tuple) else [given]
        pairs = [str(word).partition("=") for word in words]
        if not all(sign for _, sign, _ in pairs):
            raise ValueError("should be NAME=VALUE, such as drop_rate=0.1")
        if len({name for name, _, _ in pairs}) < len(pairs):
            raise ValueError("should give each name once")
        given = {name: literal(text) for name, _, text in pairs}
    if not all(str(name).isidentifier() for name in given):
        raise ValueError("should be NAME=VALUE, such as drop_rate=0.1")
    words = tuple(sorted(f"{name}={value!r}" for name, value in given.items()))
    if keywords(words) != dict(given):
        raise ValueError("should hold only numbers, text, true, false, none and lists of these")
    return words


def _at_most(limit: int) -> AfterValidator:
    def check(value: int) -> int:
        if value > limit:
            raise ValueError(f"the limit is {limit:,}")
        return value

    return AfterValidator(check)


Titles = Annotated[str, BeforeValidator(_with_commas)]
PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path_text)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_bool)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_bool)]
Side = Annotated[Count, _at_most(limits.IMAGE_SIDE)]
_SIDE: TypeAdapter[int] = TypeAdapter(Side)
Size = Annotated[int | tuple[int, int], BeforeValidator(_size)]
ChannelCount = Annotated[Count, _at_most(limits.BANDS)]
Band = Annotated[int, BeforeValidator(_not_a_bool), AfterValidator(_band)]
Bands = Annotated[tuple[Band, ...], BeforeValidator(_as_list), Field(max_length=limits.BANDS)]
StoredBands = Annotated[str, AfterValidator(_stored_bands)]
Classes = Annotated[Count, _at_most(limits.CLASSES)]
Folds = Annotated[Count, Field(ge=2), _at_most(limits.FOLDS)]
Repeats = Annotated[Count, _at_most(limits.REPEATS)]
Loaders = Annotated[Whole, _at_most(limits.LOADERS)]
Threads = Annotated[Count, _at_most(limits.THREADS)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_not_a_bool)]
_AMOUNT: TypeAdapter[float] = TypeAdapter(Amount, config=ConfigDict(allow_inf_nan=False))
Rate = Annotated[float | Literal["auto"], BeforeValidator(_rate)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_a_bool)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_not_a_bool)]
Amounts = Annotated[tuple[Amount, ...], BeforeValidator(_as_list)]
Means = Annotated[
    tuple[Annotated[float, BeforeValidator(_not_a_bool)], ...], BeforeValidator(_as_list), AfterValidator(_for_channels)
]
Deviations = Annotated[tuple[Positive, ...], BeforeValidator(_as_list), AfterValidator(_for_channels)]
Stretch = Annotated[tuple[Share, ...], BeforeValidator(_as_list), AfterValidator(_rising_pair)]
PixelRange = Annotated[tuple[float, ...], BeforeValidator(_as_list), AfterValidator(_black_and_white)]
Selection = Annotated[str, AfterValidator(_column_and_value)]
DiskPath = Annotated[PathText, AfterValidator(_on_a_disk)]
Bytes = Annotated[int, BeforeValidator(_byte_size)]
EpochPath = Annotated[DiskPath, AfterValidator(_with_epoch)]
Betas = Annotated[tuple[Annotated[Share, Field(lt=1)], ...], BeforeValidator(_as_list), AfterValidator(_betas)]
Chance = Annotated[Share, Field(lt=1)]
Factor = Annotated[Share, Field(gt=0)]
Policy = Annotated[str, AfterValidator(_policy)]
Shift = Annotated[Whole, Field(le=256)]
OptimizerName = Annotated[str, AfterValidator(_optimizer)]
Pattern = Annotated[str, AfterValidator(_with_a_group)]
Globs = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_one_or_several)]
Keywords = Annotated[tuple[str, ...], BeforeValidator(_keyword_arguments)]  # as text, so that any file can hold them
Experiment = Annotated[str, BeforeValidator(_experiment)]
