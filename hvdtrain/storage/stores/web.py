"""Reads files from a web server. Each file's redirects are followed once, and its bytes then come from where they end.

obstore carries the bytes, since it does so without Python's lock. It does not follow the redirects, since it would name
the first address, with its secret query, in the `Referer` header for the next host.
"""

import base64
import functools
import re
import secrets
import time
from collections.abc import Iterator
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from hvdtrain.errors import HvdtrainError, InputError, extra
from hvdtrain.redaction.text import Secret
from hvdtrain.storage import retries
from hvdtrain.storage.retries import Changed, Missing
from hvdtrain.storage.store import READ_OPTIONS, Object, Store, body_of, object_of, plain_etag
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


@functools.lru_cache(32)
def _reader(url: str, authorization: str | None) -> Any:
    options = READ_OPTIONS | {"default_headers": {"Authorization": authorization} if authorization else {}}
    stores = extra("obstore.store", "https", "An address on a web server")
    return stores.HTTPStore.from_url(url, client_options=options, retry_config={"max_retries": 0})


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

    def list(self, folder: str) -> Iterator[Object]:
        raise InputError(f"{self.address(folder)} is on a web server, which cannot be listed. Name its files.")

    def has_ranges(self, key: str) -> bool:
        return key not in self._without_ranges

    def _follow(self, key: str) -> tuple[Location, Any, bytes]:
        """Returns a file's location, the reply and its first bytes. It sends a GET: signed addresses allow no HEAD."""
        headers = {"Range": f"bytes=0-{_FIRST_BYTES - 1}", "Accept-Encoding": "identity"}
        if authorization := self._authorization():
            headers["Authorization"] = authorization  # httpx drops it on a redirect to another host
        with self._session().stream("GET", self._url(key), headers=headers, follow_redirects=True, timeout=20) as reply:
            if reply.status_code != 416:  # which is the answer for an empty file
                reply.raise_for_status()
            is_short = reply.status_code == 206
            beginning = b"".join(reply.iter_raw()) if is_short else next(reply.iter_raw(), b"")
        return Location(str(reply.url), "Authorization" in reply.request.headers, time.time()), reply, beginning

    def stat(self, key: str) -> Object | None:
        address = self.address(key)
        try:
            location, reply, beginning = retries.with_retries(lambda: self._follow(key), self.root, address)
        except Missing:
            return None
        self._locations[key], headers = location, reply.headers
        if reply.status_code == 416:
            return Object(key, 0, "")
        if "html" in headers.get("Content-Type", "") and beginning.lstrip().startswith(b"<"):
            return None  # a login page, or one that says "not found" under the status 200
        if "Content-Length" not in headers or headers.get("Content-Encoding", "identity") != "identity":
            raise retries.without_length(address)
        size = headers["Content-Range"].rpartition("/")[2] if reply.status_code == 206 else headers["Content-Length"]
        if not size.isdigit():
            raise retries.without_length(address)
        if reply.status_code != 206:
            self._without_ranges.add(key)
            remedy = "Serve it with range requests, or download it first."
            limits.require_memory(3 * int(size), f"{address}, which comes only whole,", remedy)
        return Object(key, int(size), _version(headers))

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
                    has_expired = retries.status_of(error) in (400, 401, 403, 404, 410)
                    is_old = time.time() - location.found_at > _TRUSTED_SECONDS
                    if isinstance(error, HvdtrainError) or not (has_expired or is_old):
                        raise
                location = self._location(listed, failed=location)
            return self._fetch_from(location, listed, start, stop)

        return retries.with_retries(attempt, self.root, self.address(listed.key))

    def _fetch_from(self, location: Location, listed: Object, start: int, stop: int) -> memoryview:
        """Replicas of a server may each have their own ETags, so another version is tried on new connections first."""
        has_ranges = self.has_ranges(listed.key)
        authorization = self._authorization() if location.takes_login else None
        for turn in range(_TRIES_AT_REPLICAS):
            if turn:
                _reader.cache_clear()
            reply = _reader(location.url, authorization).get("", options={"range": (start, stop)} if has_ranges else {})
            if reply.meta["size"] != listed.size:
                break
            if self._is_same_version(listed, reply.meta):
                return body_of(reply, stop - start) if has_ranges else body_of(reply, listed.size)[start:stop]
        raise Changed(self.address(listed.key))

    def _is_same_version(self, listed: Object, meta: Any) -> bool:
        return listed.version.startswith(_UNVERSIONED) or object_of(listed.key, meta) == listed


def _version(headers: Any) -> str:
    """Returns a file's ETag or time of change. Without either it gets a new version, so that no old copy is used."""
    if etag := plain_etag(headers.get("ETag")):
        return etag
    if changed := headers.get("Last-Modified"):
        return parsedate_to_datetime(changed).isoformat()
    return f"{_UNVERSIONED} {secrets.token_hex(8)}"
