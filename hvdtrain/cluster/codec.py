"""Encodes the values that workers send each other, without pickle.

A value becomes a JSON structure and a list of attachments: its tensors, arrays and bytes. Decoding imports nothing and
calls nothing that the sender has named. A record (a named tuple, a dataclass, a pydantic model or an enum's member) is
rebuilt from its fields, with a class that the receiver already has, and without calling its constructor.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import json
import pathlib
import struct
import types
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from hvdtrain.errors import HvdtrainError, InputError

_LENGTH = struct.Struct("<Q")
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}

# For each of these types: a function that returns a value's arguments, and one that rebuilds the value from them.
_SIMPLE: dict[type, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    complex: (lambda x: [x.real, x.imag], complex),
    range: (lambda x: [x.start, x.stop, x.step], range),
    slice: (lambda x: [x.start, x.stop, x.step], slice),
    bytearray: (lambda x: [bytes(x)], bytearray),
    set: (lambda x: [list(x)], set),
    frozenset: (lambda x: [list(x)], frozenset),
    collections.deque: (lambda x: [list(x), x.maxlen], collections.deque),
    collections.Counter: (lambda x: [dict(x)], collections.Counter),
    types.SimpleNamespace: (lambda x: [vars(x)], lambda fields: types.SimpleNamespace(**fields)),
    pathlib.PosixPath: (lambda x: [str(x)], pathlib.PosixPath),
    pathlib.PurePosixPath: (lambda x: [str(x)], pathlib.PurePosixPath),
    datetime.date: (lambda x: [x.isoformat()], datetime.date.fromisoformat),
    datetime.time: (lambda x: [x.isoformat()], datetime.time.fromisoformat),
    datetime.datetime: (lambda x: [x.isoformat()], datetime.datetime.fromisoformat),
    datetime.timedelta: (lambda x: [x.days, x.seconds, x.microseconds], datetime.timedelta),
    decimal.Decimal: (lambda x: [str(x)], decimal.Decimal),
    fractions.Fraction: (lambda x: [x.numerator, x.denominator], fractions.Fraction),
    uuid.UUID: (lambda x: [x.hex], uuid.UUID),
    torch.Size: (lambda x: [list(x)], torch.Size),
    torch.device: (lambda x: [str(x)], torch.device),
    torch.dtype: (lambda x: [str(x)], _DTYPES.__getitem__),
}
_MAKERS = {kind.__name__: make for kind, (_, make) in _SIMPLE.items()}
# A value of any other subclass of these travels as a value of the base class.
_BASES: dict[type, Callable[[Any], Any]] = {str: str.__str__, int: int, float: float, list: list, tuple: tuple}
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, set, dict)}  # of a defaultdict

# The classes of the records that this process has written or read, by their full names.
_classes: dict[str, type | None] = {}


class NotPlainData(InputError):
    """A value cannot be sent to other workers, because it would take pickle to encode it."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"Workers send each other plain data only, and {what} is not. Use tensors, arrays, numbers and strings, "
            "in lists, tuples, dicts, named tuples or dataclasses."
        )


class Parts(NamedTuple):
    """A value split into a JSON structure and its tensors, arrays and bytes, which the structure refers to by index."""

    structure: Any
    attachments: list[Any]


def encode(value: Any) -> bytes:
    return to_bytes(take_apart(value))


def decode(message: bytes | memoryview) -> Any:
    return put_together(from_bytes(message))


def take_apart(value: Any) -> Parts:
    """Splits a value into a JSON structure and attachments, without copying any tensor or array.

    It raises `NotPlainData` if the value holds anything but plain data.
    """
    attachments: list[Any] = []
    try:
        return Parts(_describe(value, attachments), attachments)
    except RecursionError:
        raise NotPlainData(f"a {type(value).__name__} that contains itself") from None


def _describe(value: Any, attachments: list[Any]) -> Any:
    """Returns the JSON form of a value: a scalar as it is, and anything else as a list that begins with a type tag."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value

    def node(tag: str, parts: Any) -> list[Any]:
        return [tag, *(_describe(part, attachments) for part in parts)]

    if kind in (list, tuple):
        return node(kind.__name__, value)
    if kind in (set, frozenset) and any(isinstance(item, Tensor) for item in value):
        raise NotPlainData("a set of tensors")  # each worker would find them in another order
    if kind in _SIMPLE:
        return node("simple", [kind.__name__, *_SIMPLE[kind][0](value)])
    if isinstance(value, np.ndarray) and value.dtype == object:
        return node("objects", [value.shape, *value.flat])
    if isinstance(value, Tensor | np.ndarray | np.generic) or kind is bytes:
        _require_dense(value)
        attachments.append(value)
        return ["attached", len(attachments) - 1]
    if kind is collections.OrderedDict:  # a state dict keeps its layers' versions in an attribute
        return node("ordered", [dict(value), vars(value)])
    if kind is collections.defaultdict:
        return node("default", [dict(value), getattr(value.default_factory, "__name__", None)])
    if isinstance(value, Mapping):
        return node("dict", (part for item in value.items() for part in item))
    if _is_record(kind):
        _classes[_name(kind)] = kind
        return node("record", [_name(kind), _contents(value)])
    for base, as_base in _BASES.items():
        if isinstance(value, base):
            return _describe(as_base(value), attachments)
    raise NotPlainData(f"a {_name(kind)}")


def _require_dense(value: Any) -> None:
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            raise NotPlainData("a sparse, nested or quantized tensor")
    elif isinstance(value, np.ma.MaskedArray):
        raise NotPlainData("a masked array")
    elif not isinstance(value, bytes) and value.dtype.hasobject:
        raise NotPlainData(f"an array of {value.dtype}")


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_record(kind: type) -> bool:
    """Returns whether instances of a class can be rebuilt from their fields alone.

    A class with `__del__` is refused, since that would run on fields that the sender chose.
    """
    if hasattr(kind, "__del__"):
        return False
    if issubclass(kind, enum.Enum | BaseModel):
        return True
    if issubclass(kind, tuple):
        return hasattr(kind, "_fields")
    if issubclass(kind, str):  # such as an Address
        return kind.__module__.startswith("hvdtrain.")
    return dataclasses.is_dataclass(kind) and kind.__new__ is object.__new__


def _contents(record: Any) -> Any:
    if isinstance(record, enum.Enum):
        return record.value
    if isinstance(record, BaseModel):
        return BaseModel.__getstate__(record)
    if isinstance(record, tuple):
        return list(zip(record._fields, record, strict=True))  # type: ignore[attr-defined]
    if isinstance(record, str):
        return str.__str__(record)
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return fields | getattr(record, "__dict__", {})


def _record(name: str, contents: Any) -> Any:
    kind: Any = _class_called(name)
    if isinstance(contents, list) and (kind is None or issubclass(kind, tuple)):
        fields = tuple(field for field, _ in contents)
        if kind is None or kind._fields != fields:  # only the sender has the class, as when a function defines it
            kind = _named_tuple(name.rpartition(".")[2], fields)
        return tuple.__new__(kind, [value for _, value in contents])
    if kind is None:
        del _classes[name]  # it may be defined later
        raise InputError(f"Another worker has sent a {name}, which this one lacks. Define that class on all workers.")
    if issubclass(kind, enum.Enum):
        return kind(contents)
    if issubclass(kind, str):
        return str.__new__(kind, contents)
    record = object.__new__(kind)
    if isinstance(record, BaseModel):
        BaseModel.__setstate__(record, contents)
        return record
    for field, value in contents.items():
        slot = getattr(kind, field, None)
        if isinstance(slot, types.MemberDescriptorType):
            slot.__set__(record, value)
        else:
            vars(record)[field] = value
    return record


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> type:
    return collections.namedtuple(name, fields, rename=True)


def _class_called(name: str) -> type | None:
    """Finds a record class by its full name, or returns None.

    It searches all existing classes, because one that is defined in a notebook or a function cannot be imported.
    """
    if name not in _classes:
        _classes[name] = None  # so that many rows of an unknown class cost one search
        for kind in _all_classes():
            if name.endswith(kind.__qualname__) and _name(kind) == name and _is_record(kind):
                _classes[name] = kind
    return _classes[name]


def _all_classes() -> Iterator[type]:
    """Yields every class in the process. Of two classes with the same base, the newer comes later."""
    found, seen = [object], set()
    for base in found:
        for kind in type.__subclasses__(base):
            if id(kind) not in seen:
                seen.add(id(kind))
                found.append(kind)
                yield kind


def put_together(parts: Parts) -> Any:
    """Rebuilds a value from its structure and attachments.

    Third-party mappings, such as transformers' ModelOutput, come back as plain dicts.
    """

    def build(structure: Any) -> Any:
        if not isinstance(structure, list):
            return structure
        match structure[0], [build(part) for part in structure[1:]]:
            case "list", items:
                return items
            case "tuple", items:
                return tuple(items)
            case "dict", items:
                return dict(zip(items[::2], items[1::2], strict=True))
            case "attached", [place]:
                return parts.attachments[place]
            case "simple", [name, *arguments] if name in _MAKERS:
                return _MAKERS[name](*arguments)
            case "objects", [shape, *items]:
                return np.fromiter(items, object, len(items)).reshape(shape)
            case "ordered", [items, attributes]:
                ordered = collections.OrderedDict(items)
                vars(ordered).update(attributes)
                return ordered
            case "default", [items, factory]:
                return collections.defaultdict(_FACTORIES.get(factory), items)
            case "record", [name, contents]:
                return _record(name, contents)
        raise HvdtrainError("A worker has sent something that is not plain data. Use one hvdtrain on all hosts.")

    return build(parts.structure)


def to_bytes(parts: Parts) -> bytes:
    """Serialises a structure and its attachments.

    Of a tensor on the `meta` device, only the shape and dtype are kept.
    """
    labels: list[list[Any]] = []
    contents: list[bytes] = []
    for attachment in parts.attachments:
        if isinstance(attachment, Tensor):
            labels.append(["meta" if attachment.is_meta else "cpu", str(attachment.dtype), list(attachment.shape)])
            contents.append(b"" if attachment.is_meta else _bytes_of(attachment))
        elif isinstance(attachment, np.ndarray | np.generic):
            labels.append(["array" if isinstance(attachment, np.ndarray) else "scalar"])
            file = io.BytesIO()
            np.save(file, attachment, allow_pickle=False)
            contents.append(file.getvalue())
        else:
            labels.append(["bytes"])
            contents.append(attachment)
    return framed(json.dumps([parts.structure, labels], separators=(",", ":")).encode(), *contents)


def _bytes_of(tensor: Tensor) -> bytes:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes()


def from_bytes(message: bytes | memoryview) -> Parts:
    header, *contents = frames(message)
    structure, labels = json.loads(bytes(header))
    return Parts(structure, [_attachment(*pair) for pair in zip(labels, contents, strict=True)])


def _attachment(label: list[Any], content: memoryview) -> Any:
    match label:
        case ["meta" | "cpu" as device, dtype, shape] if device == "meta" or 0 in shape:
            return torch.empty(shape, dtype=_DTYPES[dtype], device=device)
        case ["cpu", dtype, shape]:
            return torch.frombuffer(bytearray(content), dtype=_DTYPES[dtype]).reshape(shape).clone()
        case ["array" | "scalar" as kind]:
            array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
            return array if kind == "array" else array[()]
    return bytes(content)


def framed(*pieces: bytes) -> bytes:
    """Joins byte strings, each prefixed with its length. Such results can be concatenated, and `frames` splits them."""
    return b"".join(part for piece in pieces for part in (_LENGTH.pack(len(piece)), piece))


def frames(joined: bytes | memoryview) -> list[memoryview]:
    rest, pieces = memoryview(joined), []
    while rest:
        end = _LENGTH.size + _LENGTH.unpack_from(rest)[0]
        pieces.append(rest[_LENGTH.size : end])
        rest = rest[end:]
    return pieces
