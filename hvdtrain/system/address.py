"""Handles addresses such as s3://bucket/key. Logins and signed queries are taken out, and kept only in memory."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import PurePath
from typing import Self, TypeVar

from hvdtrain.errors import InputError
from hvdtrain.redaction.text import Secret, remember, remember_address, split_address

T = TypeVar("T")

_ADDRESS = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_MANGLED = re.compile(r"^(s3|gs|az|https?|hf):/(?!/)", re.IGNORECASE)  # pathlib turns s3://bucket into s3:/bucket

_secrets: dict[str, Secret] = {}  # by public address


class Address(str):
    """A remote address that can be joined with a name by `/`, as a Path can."""

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.rstrip('/')}/{name}")


def is_address(text: object) -> bool:
    return isinstance(text, str) and bool(_ADDRESS.match(text))


def _split(text: str) -> tuple[str, Secret]:
    """Splits an address into its public part and its secrets, and has those masked in all output from now on."""
    address = _MANGLED.sub(r"\1://", text)
    if not is_address(address):
        return text, Secret()
    remember_address(address)
    shown, secret = split_address(address)
    scheme, _, rest = shown.partition("://")
    return f"{scheme}://{rest.rstrip('/')}", secret


def _keep(address: str, secret: Secret) -> None:
    if any(secret):
        _secrets[address] = secret


def public(text: str) -> str:
    """Returns an address without its secret login and query, which are kept in memory. A local path is unchanged."""
    shown, secret = _split(text)
    _keep(shown, secret)
    return shown


def secret_of(address: str) -> Secret:
    return _secrets.get(address, Secret())


def inside(folder: str, name: str) -> str:
    """Returns the address of a file in a remote folder, and lets the folder's credentials apply to that file too."""
    address = f"{folder}/{name}"
    _keep(address, secret_of(folder))
    return address


def with_secrets(function: Callable[[], T]) -> Callable[[], T]:
    """Wraps a function together with this process's address secrets, so that it can open them in another process."""
    return partial(_call_with, dict(_secrets), function)


def _call_with(secrets: dict[str, Secret], function: Callable[[], T]) -> T:
    for address, secret in secrets.items():
        _keep(address, secret)
        remember(secret)
    return function()


def register_secrets(values: Iterable[object]) -> None:
    """Finds the addresses among a command's or a config's values, and has their secrets masked from now on.

    It refuses addresses that differ only in their queries, since the last of them would be read in place of each.
    """
    queries: dict[str, str] = {}
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    for shown, secret in (_split(str(item)) for item in items if isinstance(item, str | PurePath)):
        if secret.query and queries.setdefault(shown, secret.query) != secret.query:
            raise InputError(
                f"{shown} is given with two different queries. A query counts as a secret and is not stored, so it "
                "cannot tell files apart. Give addresses with different paths, or download the files first."
            )


def require_local(path: object, flag: str) -> None:
    if is_address(shown := public(str(path))):
        raise InputError(f"{flag} {shown} is an address, but must be on a disk. Write it there, and then upload it.")
