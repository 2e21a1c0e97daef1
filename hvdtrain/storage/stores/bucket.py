"""Lists, reads and writes a bucket through obstore. A subclass asks its cloud's own library where and as whom."""

import functools
import itertools
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from hvdtrain.errors import InputError, extra, one_line
from hvdtrain.redaction.text import Secret
from hvdtrain.storage import retries
from hvdtrain.storage.retries import Changed, Missing
from hvdtrain.storage.store import PARTS_AT_ONCE, READ_OPTIONS, Object, Store, body_of, object_of
from hvdtrain.system import heartbeat

T = TypeVar("T")

_UPLOAD_OPTIONS = {"allow_http": True, "connect_timeout": "5s", "timeout": "300s"}
_UPLOAD_PART, _MOST_PARTS = 8 << 20, 9000  # S3 takes 10,000
_PAGE = 1000
# obstore refuses a key with an empty part, a part of one or two dots, or a control character.
_UNREADABLE_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")


@dataclass
class Connection:
    """What obstore needs to reach one bucket as one user."""

    settings: dict[str, Any]
    credentials: Callable[[], Any] | None = None  # returns current ones. Without it, obstore follows `settings`
    client_options: dict[str, Any] = field(default_factory=dict)
    clients: dict[bool, Any] = field(default_factory=dict)  # one for uploads, and one for the rest


def remembering(credentials: Callable[[], T]) -> Callable[[], T]:
    """Wraps a source of credentials, which may start a program each time, so that it is asked once a minute."""
    in_minute = functools.lru_cache(1)(lambda _: credentials())
    return lambda: in_minute(time.monotonic() // 60)


class _HasUnreadableKey(InputError):
    """obstore gives up a whole page of a listing because of one key in it."""


class Bucket(Store):
    """A bucket on S3, GCS or Azure."""

    extra_name: str  # of the extra that installs its libraries
    client_class: str  # obstore's
    takes_query = False

    def __init__(self, root: str, secret: Secret) -> None:
        super().__init__(root, secret)
        if secret.login or (secret.query and not self.takes_query):
            raise InputError(f"{root} was given with credentials in its address. Put them in the environment instead.")
        self.name = root.partition("://")[2]
        self._connection: Connection | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_connection": None}

    @abstractmethod
    def _connect(self, *, was_refused: bool) -> Connection:
        """Looks up the user's settings and credentials afresh."""

    @abstractmethod
    def _list_any_keys(self, prefix: str, after: str | None) -> Iterator[Object]:
        """Lists the objects whose keys begin with `prefix`, without obstore. It may skip those up to `after`."""

    def _library(self, module: str) -> Any:
        return extra(module, self.extra_name, f"The address {self.root}")

    def _connected(self, refused: Connection | None = None) -> Connection:
        """Returns the connection. If the store has refused it, the first thread to say so makes a new one."""
        with self._lock:
            if self._connection is None or self._connection is refused:
                self._connection = self._connect(was_refused=refused is not None)
            return self._connection

    def _client(self, connection: Connection, *, for_uploads: bool) -> Any:
        if connection.credentials:
            connection.credentials()  # so that a failure comes as the library's own error, and not wrapped by obstore
        with self._lock:
            if for_uploads not in connection.clients:
                connection.clients[for_uploads] = self._new_client(connection, for_uploads)
            return connection.clients[for_uploads]

    def _new_client(self, connection: Connection, for_uploads: bool) -> Any:
        client_class = getattr(self._library("obstore.store"), self.client_class)
        try:
            return client_class(
                self.name,
                credential_provider=connection.credentials,
                client_options=(_UPLOAD_OPTIONS if for_uploads else READ_OPTIONS) | connection.client_options,
                # retries.py repeats requests. Uploads also retry here, so that one failed part does not waste the rest.
                retry_config={"max_retries": 5 if for_uploads else 0},
                **connection.settings,
            )
        except Exception as error:
            reason = one_line(error).partition(" Debug source")[0]
            raise InputError(f"{self.root} cannot be opened: {reason}. Check its credentials and settings.") from None

    def _request(self, key: str, request: Callable[[Any], T], *, for_uploads: bool = False) -> T:
        """Makes a request with obstore's client. A refusal may mean only that the credentials have been replaced."""

        def attempt() -> T:
            connection = self._connected()
            try:
                return request(self._client(connection, for_uploads=for_uploads))
            except Exception as error:
                if retries.status_of(error) not in (301, 400, 401, 403):
                    raise
            return request(self._client(self._connected(refused=connection), for_uploads=for_uploads))

        return retries.with_retries(attempt, self.root, self.address(key))

    def can_read(self, key: str) -> bool:
        return not _UNREADABLE_KEY.search(key)

    def list(self, folder: str) -> Iterator[Object]:
        last = None

        def with_obstore(client: Any, after: str | None) -> Iterator[Object]:
            try:
                for page in client.list(folder or None, offset=after, chunk_size=_PAGE):
                    yield from (object_of(meta["path"], meta) for meta in page)
            except self._library("obstore.exceptions").InvalidPathError:
                raise _HasUnreadableKey from None

        try:
            for one in self._resuming(folder, None, with_obstore):
                last = one.key
                yield one
        except _HasUnreadableKey:
            prefix = f"{folder}/" if folder else ""
            rest = self._resuming(folder, last, lambda _, after: self._list_any_keys(prefix, after))
            yield from (one for one in rest if not one.key.endswith("/"))  # as consoles mark a folder

    def _resuming(
        self, folder: str, after: str | None, listing: Callable[[Any, str | None], Iterator[Object]]
    ) -> Iterator[Object]:
        """Runs a listing page by page. After an error, it begins a new one behind the last key."""
        running = None

        def next_page(client: Any) -> tuple[Object, ...]:
            nonlocal running
            objects, running = running or listing(client, after), None
            page = tuple(itertools.islice(objects, _PAGE))
            running = objects
            return page

        while page := self._request(folder, next_page):
            after = page[-1].key
            yield from page

    def stat(self, key: str) -> Object | None:
        try:
            return object_of(key, self._request(key, lambda client: client.head(key)))
        except Missing:
            return None

    def _fetch(self, listed: Object, start: int, stop: int) -> memoryview:
        def request(client: Any) -> memoryview:
            reply = client.get(listed.key, options={"range": (start, stop)})
            if object_of(listed.key, reply.meta) != listed:
                raise Changed(self.address(listed.key))
            return body_of(reply, stop - start)

        return self._request(listed.key, request)

    def get(self, key: str) -> bytes | None:
        try:
            return self._request(key, lambda client: bytes(client.get(key).bytes()))
        except Missing:
            return None

    def put(self, key: str, content: bytes | Path) -> None:
        """Uploads bytes or a local file. Readers see the whole object or none of it."""
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        part = max(_UPLOAD_PART, size // _MOST_PARTS)

        def request(client: Any) -> None:
            if isinstance(content, bytes) or size <= part:
                client.put(key, content, chunk_size=part)
            else:
                client.put(key, _parts(content, part), chunk_size=part, max_concurrency=PARTS_AT_ONCE)

        self._request(key, request, for_uploads=size > self.block)

    def try_put(self, key: str) -> None:
        """Checks that a key could be written, without writing it, and raises the error that `put` would raise."""
        self._request(key, lambda client: self._write_nothing(client, key))

    def _write_nothing(self, client: Any, key: str) -> None:
        """Opens a multipart upload and fails on purpose, so that obstore aborts it.

        A put with an impossible condition would not do, since MinIO ignores the condition on a new object.
        """
        is_open = False

        def parts() -> Iterator[bytes]:
            nonlocal is_open
            is_open = True
            raise InterruptedError
            yield

        try:
            client.put(key, parts(), use_multipart=True)
        except Exception:
            if not is_open:
                raise


def _parts(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while part := file.read(size):
            heartbeat.beat()
            yield part
