"""Masks secrets where text leaves the process: on stdout and stderr, in log records and in errors.

This covers other libraries' output too, but only while hvdtrain is running. Before and after that, a program prints
what it likes.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from hvdtrain.redaction.text import redacted, redacted_value, remember_environment

_open_blocks: list[object] = []


@contextlib.contextmanager
def redacting() -> Iterator[None]:
    """Masks secrets in everything that any thread prints or logs during the block, and in an error that leaves it.

    Each command and each public function that takes an address runs inside it.
    """
    remember_environment()
    for stream in (sys.stdout, sys.stderr):
        _filter_stream(stream)
    make_record = logging.getLogRecordFactory()
    if not isinstance(make_record, _RecordFactory):
        logging.setLogRecordFactory(_RecordFactory(make_record))
    block = object()
    _open_blocks.append(block)
    try:
        yield
    except BaseException as error:
        _redact_error(error, set())
        _redact_uncaught_errors()
        raise
    finally:
        _open_blocks.remove(block)


def _redact_uncaught_errors() -> None:
    """Masks the secrets in Python's last traceback, which quotes the script's lines and so the addresses in them."""
    if not hasattr(sys.excepthook, "_hvdtrain_redacts"):
        sys.excepthook = redacting()(sys.excepthook)
        vars(sys.excepthook)["_hvdtrain_redacts"] = True


def _filter_stream(stream: Any) -> None:
    """Wraps a stream's `write` so that it masks secrets. The stream itself stays, since logging handlers hold on to it.

    The wrapper is never removed, only idle outside `redacting()`, because W&B and others wrap the `write` that they
    find.
    """
    if not hasattr(stream, "__dict__") or "_hvdtrain_is_filtered" in vars(stream):
        return
    write = stream.write

    def write_redacted(text: Any) -> Any:
        if not (_open_blocks and isinstance(text, str)):
            return write(text)
        write(redacted(text))
        return len(text)

    vars(stream).update(write=write_redacted, _hvdtrain_is_filtered=True)


class _RecordFactory:
    """Makes log records without secrets, for the handlers that write to a file or send them elsewhere."""

    def __init__(self, make_record: Callable[..., logging.LogRecord]) -> None:
        self._make_record = make_record

    def __call__(self, *arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = self._make_record(*arguments, **keywords)
        if not _open_blocks:
            return record
        with contextlib.suppress(Exception):  # A message that cannot be formatted is for the handler to report.
            message = record.getMessage()
            masked = redacted(message)
            if masked != message:
                record.msg, record.args = masked, ()
        if record.exc_info and record.exc_info[1]:
            _redact_error(record.exc_info[1], set())
        return record


def _redact_error(error: BaseException, seen: set[int]) -> None:
    """Masks the secrets in an exception and in its causes, in place, so that each keeps its class and its traceback."""
    if id(error) in seen:
        return
    seen.add(id(error))
    if notes := getattr(error, "__notes__", None):
        error.__notes__ = redacted_value(notes)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for other in (error.__cause__, error.__context__, *error.args, *members):
        if isinstance(other, BaseException):
            _redact_error(other, seen)
    if not _shows_secret(error):
        return
    error.args = redacted_value(error.args)
    vars(error).update(redacted_value(vars(error)))
    if isinstance(error, OSError):
        for name in ("filename", "filename2", "strerror"):
            if getattr(error, name) is not None:
                setattr(error, name, redacted_value(getattr(error, name)))
    if _shows_secret(error):  # Its message comes from some other object, such as a request.
        kind, message = type(error), redacted(str(error))
        members_of_class = {"__str__": lambda _: message, "__module__": kind.__module__, "__slots__": ()}
        with contextlib.suppress(TypeError):  # Classes that are written in C do not allow it.
            error.__class__ = type(kind.__name__, (kind,), members_of_class)


def _shows_secret(error: BaseException) -> bool:
    try:
        message = str(error)
    except Exception:  # The error to report is this one, and not that of its broken __str__.
        return False
    return redacted(message) != message
