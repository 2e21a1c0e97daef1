"""Finds the secrets in addresses and in the environment, and masks them in any text.

A secret that this process was given is masked by its value, wherever it turns up and whatever characters it has. One
that it was not given, such as the signature in a server's redirect, is masked by its place in an address.
"""

import os
import re
from pathlib import PurePath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

MASK = "***"

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
# People paste passwords without encoding them. So after `user:` a login goes on over any character until an @, unless
# a port follows the colon, and then until the last @ before the path. Buckets have no ports, and an @ may be in a name.
_WEB_LOGIN = re.compile(r"(?:[^/?@:\[]*:(?!\d+[/?])[^@]*@)?(?:[^/?]*@)?")
_BUCKET_LOGIN = re.compile(r"(?:[^/@:]+:[^@]*@(?:[^/?]*@)?)?")
_BUCKETS = ("s3", "gs", "az")
_CUTS = re.compile(r"[@/?#:,=\[\]\s]")  # where some parser ends a part of an address

_SECRET_VARIABLE = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|CONNECTION_STRING|(API|ACCESS|ACCOUNT|SECRET|SAS)_KEY)$", re.IGNORECASE
)
# A shorter secret is masked only inside its address. On its own it may be an ordinary word, such as `admin` or `test`.
_SHORTEST_PASSWORD, _SHORTEST_PIECE, _SHORTEST_QUERY_VALUE = 8, 3, 16

# In each of these, the first group stays and the rest is masked. pathlib leaves one slash after an address's scheme.
_PLACES = (
    re.compile(r"""(\w://?)(?:[^\s"/?@:\[]*:(?!\d+\b)[^\s"@]*(?:@[^\s"/?]*)?|[^\s"/?]+)(?=@)"""),
    re.compile(
        r"""([?&;][\w.-]{0,40}(?:sig|signature|token|key|secret|password|pwd|credential|auth)=)[^\s&;"'<>)]+""",
        re.IGNORECASE,
    ),
    re.compile(r"""(authorization["']?[:=] ?["']?(?:basic|bearer) )[^\s"']+""", re.IGNORECASE),
)

_masks: dict[str, str] = {}  # each known secret, in each of its spellings, and what is shown for it


class Secret(NamedTuple):
    """The parts of an address that may be secret: its `user:password` login, and its query string."""

    login: str = ""
    query: str = ""


def split_address(text: str) -> tuple[str, Secret]:
    """Splits an address into its public part and its secret login and query. Other text comes back unchanged."""
    start = _SCHEME.match(text)
    if not start:
        return text, Secret()
    scheme, rest, login, query = start[1].lower(), text[start.end() :], "", ""
    if scheme != "hf" and (found := (_BUCKET_LOGIN if scheme in _BUCKETS else _WEB_LOGIN).match(rest)):
        login, rest = found[0].removesuffix("@"), rest[found.end() :]
    if scheme.startswith("http") or re.search(r"\?[\w-]+=", rest):  # In a bucket, a lone ? is a wildcard.
        rest, _, query = rest.partition("?")
    return f"{scheme}://{rest}", Secret(login, query)


def remember(secret: Secret) -> None:
    """Registers an address's login and query, so that `redacted` masks them from now on."""
    user, colon, password = secret.login.partition(":")
    if colon:
        _mask(f"{secret.login}@", f"{MASK}@")
        _remember_pieces(user, password)
    password_or_token = password or user
    if len(password_or_token) >= _SHORTEST_PASSWORD:
        _mask(password_or_token, MASK)
    if secret.query:
        _mask(f"?{secret.query}", f"?{MASK}")
        for parameter in secret.query.split("&"):
            value = parameter.split("=", 1)[-1]
            if len(value) >= _SHORTEST_QUERY_VALUE:
                _mask(value, MASK)


def _remember_pieces(user: str, password: str) -> None:
    """Registers the fragments of a password with special characters, which a URL parser may quote as a host or port."""
    for cut in _CUTS.finditer(password):
        before, after = password[: cut.start()], password[cut.end() :]
        if len(before) >= _SHORTEST_PIECE:
            _mask(f"{user}:{before}", MASK)
        if len(after) >= _SHORTEST_PIECE:
            _mask(f"{after}@", f"{MASK}@")
    for piece in _CUTS.split(password):
        if len(piece) >= _SHORTEST_PIECE and piece != password:
            _masks[f"'{piece}'"] = _masks[f"'{piece.lower()}'"] = f"'{MASK}'"


def remember_address(text: str) -> None:
    """Registers the secrets of an address, so that `redacted` masks them from now on. Other text is ignored."""
    shown, secret = split_address(text)
    remember(secret)
    # In https://me:a@b/c@host the path may have an @, or the password may be a@b/c. Both readings are masked.
    if secret.login and "@" in shown:
        remember(Secret(f"{secret.login}@{shown.partition('://')[2].rpartition('@')[0]}"))


def remember_environment() -> None:
    """Registers for masking the keys and tokens in the environment, and the secrets of any addresses in it."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_PASSWORD:
            _mask(value, MASK)
        is_bare_proxy = name.lower().endswith("_proxy") and "://" not in value
        remember_address(f"http://{value}" if is_bare_proxy else value)


def _mask(secret: str, mask: str) -> None:
    decoded = unquote(secret)
    encoded = (quote(decoded, safe=kept, errors="surrogateescape") for kept in ("", "/"))
    for spelling in (secret, decoded, *encoded, repr(secret)[1:-1], secret.replace("//", "/")):
        _masks[spelling] = mask


def redacted(text: str) -> str:
    """Returns the text with every secret masked."""
    for secret in sorted(_masks, key=len, reverse=True):
        text = text.replace(secret, _masks[secret])
    for place in _PLACES:
        text = place.sub(rf"\1{MASK}", text)
    return text


def redacted_value(value: Any) -> Any:
    """Masks the secrets in a string or a path, or in a list, tuple or dict of them.

    Other values come back unchanged.
    """
    if isinstance(value, str | PurePath):
        masked = redacted(str(value))
        return value if masked == str(value) else masked
    if type(value) in (list, tuple):
        return type(value)(map(redacted_value, value))
    if type(value) is dict:
        return {key: redacted_value(item) for key, item in value.items()}
    return value
