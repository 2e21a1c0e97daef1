"""The kinds of value that a setting can have, and what is known about each setting."""

import os
import string
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

# How a setting may change when a run is resumed.
#   fixed   it defines the run, so a change is refused
#   notice  it may change, and the effect is announced
#   kept    it may change; when it is not given, the run's value is used
#   free    it belongs to one launch, and is not carried over
Resume = Literal["fixed", "notice", "kept", "free"]


@dataclass(frozen=True)
class About:
    group: str
    help: str
    metavar: str = "N"
    resume: Resume = "fixed"
    aliases: tuple[str, ...] = ()
    per_host: bool = False  # the workers of one job may differ in it
    training_only: bool = True


def _path_text(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value


def _no_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _as_list(value: Any) -> Any:
    words = value if isinstance(value, list | tuple) else [value]
    return [part for word in words for part in (_split(word) if isinstance(word, str) else [word])]


def _split(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _for_each_channel(values: tuple[float, ...]) -> tuple[float, ...]:
    if len(values) not in (1, 3):
        raise ValueError("should be one number, or three")
    return values * (3 // len(values))


def _rising_pair(values: tuple[float, ...]) -> tuple[float, ...]:
    if len(values) != 2 or values[0] > values[1]:
        raise ValueError("should be two numbers, the smaller first")
    return values


def _with_epoch(text: str) -> str:
    if [name for _, name, _, _ in string.Formatter().parse(text) if name is not None] != ["epoch"]:
        raise ValueError("should hold {epoch} once, and no other braces")
    text.format(epoch=1)
    return text


PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path_text)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_no_truth_value)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_no_truth_value)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_no_truth_value)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_no_truth_value)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_no_truth_value)]
Amounts = Annotated[tuple[Amount, ...], BeforeValidator(_as_list)]
Channels = Annotated[Amounts, AfterValidator(_for_each_channel)]
Deviations = Annotated[tuple[Positive, ...], BeforeValidator(_as_list), AfterValidator(_for_each_channel)]
Stretch = Annotated[tuple[Share, ...], BeforeValidator(_as_list), AfterValidator(_rising_pair)]
EpochPath = Annotated[PathText, AfterValidator(_with_epoch)]
