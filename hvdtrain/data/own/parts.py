"""Walks through the objects that a data set is made of: its transforms, their settings, and the variables they read."""

import collections
import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

PLAIN = (str, bytes, int, float, complex, type(None), range, np.generic)
_OPAQUE = (*PLAIN, np.ndarray, Tensor, types.ModuleType)
_LIBRARIES = frozenset({"torch", "torchvision", "numpy", "PIL", "hvdtrain", "pandas", *sys.stdlib_module_names})


def parts(root: Any, *, most: int, most_items: int, with_code: bool = True) -> Iterator[Any]:
    """Yields the objects that can be reached from `root`, breadth first, and stops after `most` distinct ones.

    It takes only `most_items` from each container, since a long one holds the samples. `with_code` includes the
    attributes of classes, and the variables that functions read.
    """
    waiting, seen = collections.deque([root]), dict[int, Any]()
    while waiting and len(seen) < most:
        part = waiting.popleft()
        if isinstance(part, PLAIN):
            yield part
        elif id(part) not in seen:
            seen[id(part)] = part
            yield part
            if with_code or not isinstance(part, type | types.FunctionType):
                waiting.extend(_held_by(part, most_items))


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES and module != "__main__"


def _held_by(part: Any, most_items: int) -> Iterable[Any]:
    if isinstance(part, _OPAQUE):
        return ()
    if isinstance(part, types.BuiltinMethodType):
        return [part.__self__]
    if isinstance(part, type):
        return () if _is_library(part.__module__) else [*part.__bases__, *_class_attributes(part)]
    if isinstance(part, types.FunctionType):
        return _read_by(part)
    if isinstance(part, types.MethodType):
        return part.__self__, part.__func__
    if isinstance(part, functools.partial):
        return part.func, part.args, part.keywords
    items: Iterable[Any] = ()
    if isinstance(part, dict | list | tuple | collections.deque):
        items = itertools.islice(part.values() if isinstance(part, dict) else part, most_items)
    if type(part) in (dict, list, tuple):
        return items
    return [*items, *_attributes(part), type(part)]


def _attributes(part: Any) -> list[Any]:
    """Returns an object's attribute values, from its dict and slots, without running any of its code."""
    try:
        state: Any = object.__getstate__(part)
    except TypeError:
        return []
    values = (value for table in (state if isinstance(state, tuple) else [state]) if table for value in table.values())
    # Each nn.Module, and so each of torchvision's transforms, has a dozen empty tables of hooks.
    return [value for value in values if value is not None and not (isinstance(value, dict | set) and not value)]


def _class_attributes(kind: type) -> list[Any]:
    special = ("__getitem__", "__call__", "__iter__")
    values = [value for name, value in vars(kind).items() if name in special or not name.startswith(("__", "_abc"))]
    return [value.__func__ if isinstance(value, staticmethod | classmethod) else value for value in values]


def _read_by(function: types.FunctionType) -> list[Any]:
    """Returns the values that a function can read: its defaults, its closure, and in user code the globals it names."""
    found = list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # the variable has no value yet
            continue
    if _is_library(function.__module__):
        return found
    names = _names(function.__code__)
    found += [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [x for x in found if isinstance(x, types.ModuleType) and not _is_library(x.__name__)]
    return found + [vars(module)[name] for module in modules for name in names if name in vars(module)]


def _names(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for nested in inner for name in _names(nested))]
