"""The exceptions that end a command early, each with its exit code, and helpers that word their messages."""

import difflib
import importlib
from collections.abc import Callable, Iterable
from typing import Any

from hvdtrain.redaction.text import redacted, redacted_value


class HvdtrainError(RuntimeError):
    """An expected failure. Its message says all that the user needs, so commands show it without a traceback."""

    exit_code = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*redacted_value(args))


class InputError(HvdtrainError, ValueError):
    """The user gave a wrong flag, path, file or setting. The command exits with code 2."""

    exit_code = 2


class Stopped(SystemExit):
    """The job was asked to stop, and has saved. Uncaught, it ends the process quietly with code 143."""

    exit_code = 143

    def __init__(self) -> None:
        super().__init__(self.exit_code)


class Left(Stopped):
    """This worker has been asked to stop and is leaving an elastic job, which goes on without it."""


def did_you_mean(word: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """Returns " Did you mean X?" with the closest known word, to append to a message, or "" if none is close."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {spell(nearest[0])}?" if nearest else ""


def one_line(error: BaseException) -> str:
    """Returns an error's message on one line of at most 200 characters.

    Secrets are masked before the cut, because half of a secret could not be recognised.
    """
    return " ".join(redacted(str(error)).split())[:200]


def extra(module: str, name: str, purpose: str) -> Any:
    """Imports and returns an optional module, or raises an InputError that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs the {name} extra ({error}). Run: pip install 'hvdtrain[{name}]'") from None


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error means that memory ran out.

    It goes by the message, because torch has no exception class for this on a CPU, or in cuDNN and cuBLAS.
    """
    signs = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def nondeterministic_operator(error: BaseException) -> str | None:
    """Returns the operator that torch has refused to run in deterministic mode, or None for any other error.

    It goes by the message, because torch has no exception class for this.
    """
    operator, found, _ = str(error).partition(" does not have a deterministic implementation")
    return operator if found else None
