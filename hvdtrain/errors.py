"""The ways in which a command ends early, each with its exit code."""

import difflib
import importlib
from collections.abc import Callable, Iterable
from typing import Any

from hvdtrain.redaction.text import redacted, redacted_value


class HvdtrainError(RuntimeError):
    """A failure whose message is the whole story, so it is shown without a traceback."""

    exit_code = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*redacted_value(args))


class InputError(HvdtrainError, ValueError):
    """A wrong flag, path, file or setting."""

    exit_code = 2


class Stopped(SystemExit):
    """The job was asked to stop, and has saved. Uncaught, it ends the process quietly with code 143."""

    exit_code = 143

    def __init__(self) -> None:
        super().__init__(self.exit_code)


class Left(Stopped):
    """This worker leaves an elastic job, which goes on without it."""


def did_you_mean(word: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """A sentence to append that names the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {spell(nearest[0])}?" if nearest else ""


def one_line(error: BaseException) -> str:
    """Returns the beginning of the error's message. Secrets are masked first, since half of one cannot be found."""
    return " ".join(redacted(str(error)).split())[:200]


def extra(module: str, name: str, purpose: str) -> Any:
    """Imports a module that only one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs the {name} extra ({error}). Run: pip install 'hvdtrain[{name}]'") from None


def is_out_of_memory(error: BaseException) -> bool:
    """torch has no class for it on a CPU, nor for cuDNN's and cuBLAS's own."""
    signs = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)
