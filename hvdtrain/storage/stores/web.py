"""Reads files from a web server. Each file's redirects are followed once, and its bytes then come from where they end.

It does not use obstore, which on a redirect would pass the address's secret query to the next host, in `Referer`.
"""

import base64
import contextlib
import hashlib
import re
import secrets
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from hvdtrain.errors import HvdtrainError, InputError, extra
from hvdtrain.redaction.text import Secret
from hvdtrain.storage import retries
from hvdtrain.storage.retries import Changed, Doubtful, Missing
from hvdtrain.storage.store import Object, Store, plain_etag
from hvdtrain.system import limits

_RESERVED = "!$&'()*+,/:;=@"  # in a path, each of these may mean something else to a server than its escape does
_KEPT_ESCAPE = re.compile("(" + "|".join(f"%{ord(one):02X}" for one in f"{_RESERVED}%?") + ")", re.IGNORECASE)
_FIRST_BYTES = 256
_TRIES_AT_REPLICAS = 50
_TRUSTED_SECONDS = 60.0  # after which any failure of a redirect's target makes us ask for the redirect again
_UNVERSIONED = "unversioned"


class Location(NamedTuple):
    """Where a file's redirects end."""

    url: str
    takes_login: bool  # it is still on the host that the credentials are for
    found_at: float


def key_of_path(path: str) -> str:
    """Decodes the escapes in an address's path, except those such as %2F whose plain form means something else."""
    return "".join(part if _KEPT_ESCAPE.fullmatch(part) else unquote(part) for part in _KEPT_ESCAPE.split(path))


def _path_of_key(key: str) -> str:
    return "".join(part if _KEPT_ESCAPE.fullmatch(part) else quote(part, _RESERVED) for part in _KEPT_ESCAPE.split(key))


class WebServer(Store):
    can_list = False

    def __init__(self, root: str, secret: Secret) -> None:
        super().__init__(root, secret)
        self._locations: dict[str, Location] = {}
        self._without_ranges: set[str] = set()
        self._http: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_http": None, "_locations": dict(self._locations)}

    def _url(self, key: str) -> str:
        return f"{self.root}/{_path_of_key(key)}?{self._secret.query}".removesuffix("?")

    def _authorization(self) -> str | None:
        login = self._secret.login
        return f"Basic {base64.b64encode(unquote(login).encode()).decode()}" if login else None

    def _session(self) -> Any:
        with self._lock:
            self._http = self._http or extra("httpx2", "https", "An address on a web server").Client()
            return self._http

    @contextlib.contextmanager
    def _get(self, url: str, start: int, stop: int, *, logs_in: bool) -> Iterator[Any]:
        """Asks for a range, and yields the reply before its body is read."""
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        if logs_in and (authorization := self._authorization()):
            headers["Authorization"] = authorization  # httpx drops it on a redirect to another host
        with self._session().stream("GET", url, headers=headers, follow_redirects=True, timeout=20) as reply:
            if reply.status_code != 416:  # which is the answer for an empty file
                reply.raise_for_status()
            yield reply

    def list(self, folder: str) -> Iterator[Object]:
        raise InputError(f"{self.address(folder)} is on a web server, which cannot be listed. Name its files.")

    def has_ranges(self, key: str) -> bool:
        return key not in self._without_ranges

    def _follow(self, key: str) -> tuple[Location, Any, bytes]:
        """Returns a file's location, the reply and its first bytes. It sends a GET: signed addresses allow no HEAD."""
        with self._get(self._url(key), 0, _FIRST_BYTES, logs_in=True) as reply:
            beginning = b"".join(reply.iter_raw()) if reply.status_code == 206 else next(reply.iter_raw(), b"")
        return Location(str(reply.url), "Authorization" in reply.request.headers, time.time()), reply, beginning

    def stat(self, key: str) -> Object | None:
        address = self.address(key)
        try:
            location, reply, beginning = retries.with_retries(lambda: self._follow(key), self.root, address)
        except Missing:
            return None
        self._locations[key] = location
        if reply.status_code == 416:
            return Object(key, 0, "")
        if _is_html(reply) and beginning.lstrip().startswith(b"<"):
            return None  # a login page, or one that says "not found" under the status 200
        if (size := _size(reply)) is None:
            raise retries.without_length(address)
        if reply.status_code != 206:
            self._without_ranges.add(key)
            remedy = "Serve it with range requests, or download it first."
            limits.require_memory(3 * size, f"{address}, which comes only whole,", remedy)
        # A file that states no version gets a new one, so that no old copy is used.
        return Object(key, size, self._version(reply) or f"{_UNVERSIONED} {secrets.token_hex(8)}")

    def _version(self, reply: Any) -> str:
        """Returns a file's ETag or time of change, with a hash of the query, which may choose among files."""
        stated = plain_etag(reply.headers.get("ETag")) or reply.headers.get("Last-Modified")
        return f"{stated} {hashlib.sha256(self._secret.query.encode()).hexdigest()[:16]}" if stated else ""

    def _location(self, listed: Object, failed: Location | None = None) -> Location:
        """Returns where a file's bytes are. It asks only if it does not know yet, or if that place has `failed`."""
        if self._locations.get(listed.key) in (None, failed):
            self._locations[listed.key] = self._new_location(listed, failed)
        return self._locations[listed.key]

    def _new_location(self, listed: Object, failed: Location | None) -> Location:
        return self._follow(listed.key)[0]

    def _fetch(self, listed: Object, start: int, stop: int) -> memoryview:
        def attempt() -> memoryview:
            location = self._location(listed)
            # The next location may be one that another process has found, and that has expired too.
            for _ in range(2):
                try:
                    return self._fetch_from(location, listed, start, stop)
                except Exception as error:
                    has_expired = retries.status_of(error) in (400, 401, 403, 404, 410) or isinstance(error, Doubtful)
                    is_old = time.time() - location.found_at > _TRUSTED_SECONDS
                    if not has_expired and (isinstance(error, HvdtrainError) or not is_old):
                        raise
                location = self._location(listed, failed=location)
            return self._fetch_from(location, listed, start, stop)

        return retries.with_retries(attempt, self.root, self.address(listed.key))

    def _fetch_from(self, location: Location, listed: Object, start: int, stop: int) -> memoryview:
        """Replicas may each have their own ETags, so another version is tried again. Unread, it ends its connection."""
        address = self.address(listed.key)
        for _ in range(_TRIES_AT_REPLICAS):
            with self._get(location.url, start, stop, logs_in=location.takes_login) as reply:
                is_page = _is_html(reply) and _size(reply) != listed.size
                if reply.status_code == 200 and (is_page or self._is_wasteful(listed, start, stop)):
                    raise Doubtful(
                        f"The server of {address} no longer answers with parts of it. Log in or sign the address "
                        "again, or download the data first."
                    )
                if _size(reply) != listed.size:
                    break
                if self._is_same_version(listed, reply):
                    return _body(reply, start, stop)
        raise Changed(address)

    def _is_wasteful(self, listed: Object, start: int, stop: int) -> bool:
        """Returns whether taking the whole file for this range would download far more than was planned."""
        return self.has_ranges(listed.key) and listed.size > max(stop - start, self.block)

    def _is_same_version(self, listed: Object, reply: Any) -> bool:
        return listed.version.startswith(_UNVERSIONED) or self._version(reply) == listed.version


def _is_html(reply: Any) -> bool:
    return "html" in reply.headers.get("Content-Type", "")


def _size(reply: Any) -> int | None:
    """Returns the size of the whole file behind a reply, or None if it is not stated or the bytes are compressed."""
    is_part = reply.status_code == 206
    size = reply.headers.get("Content-Range" if is_part else "Content-Length", "").rpartition("/")[2]
    return int(size) if size.isdigit() and reply.headers.get("Content-Encoding", "identity") == "identity" else None


def _body(reply: Any, start: int, stop: int) -> memoryview:
    """Returns a range of a file from a reply, which may hold more of it."""
    found = re.match(r"bytes (\d+)-", reply.headers["Content-Range"]) if reply.status_code == 206 else None
    first = int(found[1]) if found else 0
    content = memoryview(b"".join(reply.iter_raw()))[max(0, start - first) : stop - first]
    if first > start or len(content) != stop - start:
        raise Doubtful(f"The server of {reply.url.host} answers with another range than was asked for. Check it.")
    return content
