"""Parses keyword arguments that are typed after a flag as NAME=VALUE."""

import ast
import contextlib
from typing import Any


def literal(text: str) -> Any:
    """Parses text as a Python literal, with true, false and none in any case. Other text is returned unchanged."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
    return text


def keywords(words: tuple[str, ...]) -> dict[str, Any]:
    return {name: literal(text) for name, _, text in (word.partition("=") for word in words)}
