"""Keyword arguments as people type them after a flag: NAME=VALUE."""

import ast
import contextlib
from typing import Any


def literal(text: str) -> Any:
    """Text that is no Python literal stays text."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false", "none") else text)
    return text


def keywords(words: tuple[str, ...]) -> dict[str, Any]:
    return {name: literal(text) for name, _, text in (word.partition("=") for word in words)}
