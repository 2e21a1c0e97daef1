"""Lists, reads and writes the objects in a bucket, on a web server or in a repository on the Hugging Face Hub.

A read fails if the object has changed since it was listed.
"""

import posixpath
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote

from hvdtrain.errors import InputError, extra, one_line
from hvdtrain.redaction.text import Secret
from hvdtrain.storage import clients, retries
from hvdtrain.storage.retries import Changed, Missing
from hvdtrain.system import files, heartbeat, limits
from hvdtrain.system.address import secret_of

T = TypeVar("T")

_PARTS_AT_ONCE = 8
_UPLOAD_PART, _MOST_PARTS = 8 << 20, 9000  # S3 takes 10,000


class Object(NamedTuple):
    """A remote file as it was when it was listed: its key in the store, its size, and its ETag or time of change."""

    key: str
    size: int
    version: str


def _object(key: str, meta: Any) -> Object:
    """Builds an `Object` from obstore's metadata.

    Quotes are stripped, since Azure quotes an ETag only in some replies.
    """
    tag = (meta["e_tag"] or "").removeprefix("W/").strip('"')
    return Object(key, meta["size"], tag or meta["last_modified"].isoformat())


class Store:
    """A bucket on S3, GCS or Azure. It can be pickled to a loader process, which then builds its own client."""

    block = 4 << 20  # bytes in one request
    has_ranges = can_list = True

    def __init__(self, root: str, secret: Secret) -> None:
        self.root, self._url, self._secret, self.scheme = root, root, secret, root.partition(":")[0]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        retries.mark_reachable(self.root)

    def address(self, key: str) -> str:
        return f"{self.root}/{key}".rstrip("/")

    def _request(self, key: str, request: Callable[[Any], T], *, for_uploads: bool = False) -> T:
        client = clients.client(self._url, self.scheme, self._secret, for_uploads=for_uploads)
        return retries.with_retries(lambda: request(client), self.root, self.address(key))

    def list(self, folder: str) -> Iterator[Object]:
        """Yields every object below a folder. After an error it resumes from the last key, and may yield one twice."""
        pages, last = None, None

        def next_page(client: Any) -> Any:
            nonlocal pages
            # If the request fails, `pages` stays None, and the retry begins a new listing.
            running = pages or client.list(folder or None, offset=last, chunk_size=1000)
            pages = None
            page = next(running, None)
            pages = running
            return page

        while page := self._request(folder, next_page):
            last = page[-1]["path"]
            yield from (_object(meta["path"], meta) for meta in page)

    def stat(self, key: str) -> Object | None:
        try:
            return _object(key, self._request(key, lambda client: self._meta(client, key)))
        except Missing:
            return None

    def _meta(self, client: Any, key: str) -> Any:
        return client.head(key)

    def _is_same(self, listed: Object, meta: Any) -> bool:
        return _object(listed.key, meta) == listed

    def read(self, listed: Object, start: int, stop: int) -> bytes:
        stop = min(stop, listed.size)
        if stop - start <= self.block or not self.has_ranges:
            return bytes(self.part(listed, start, stop)) if start < stop else b""
        with ThreadPoolExecutor(_PARTS_AT_ONCE, "download") as pool:
            starts = range(start, stop, self.block)
            return b"".join(pool.map(lambda at: self.part(listed, at, min(at + self.block, stop)), starts))

    def part(self, listed: Object, start: int, stop: int) -> memoryview:
        """Fetches a byte range in one request, without copying the reply.

        Raises `Changed` if the object has changed.
        """

        def request(client: Any) -> memoryview:
            reply = client.get(listed.key, options={"range": (start, stop)} if self.has_ranges else {})
            if not self._is_same(listed, reply.meta):
                raise Changed(self.address(listed.key))
            content = memoryview(reply.bytes())
            if len(content) != (stop - start if self.has_ranges else listed.size):
                raise ConnectionError("the reply was cut short")
            return content if self.has_ranges else content[start:stop]

        try:
            return self._request(listed.key, request)
        except Missing:
            raise Changed(self.address(listed.key)) from None

    @heartbeat.doing("working", "downloading a file")
    def download(self, listed: Object, path: Path) -> None:
        stride = self.block * _PARTS_AT_ONCE if self.has_ranges else max(1, listed.size)
        with files.replacing(path) as file:
            for start in range(0, listed.size, stride):
                file.write(self.read(listed, start, start + stride))

    def get(self, key: str) -> bytes | None:
        """Returns the current content of a small object, or None if it does not exist."""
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
                client.put(key, _parts(content, part), chunk_size=part, max_concurrency=_PARTS_AT_ONCE)

        self._request(key, request, for_uploads=size > self.block)

    def try_put(self, key: str) -> None:
        """Checks that a key could be written, without writing it, and raises the error that `put` would raise.

        It opens a multipart upload and fails on purpose, so that obstore aborts it. A put with an impossible condition
        would not do, since MinIO ignores the condition on a new object.
        """

        def request(client: Any) -> None:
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

        self._request(key, request)


def _parts(path: Path, size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        while part := file.read(size):
            heartbeat.beat()
            yield part


class _WebServer(Store):
    can_list = False

    def _meta(self, client: Any, key: str) -> Any:
        """Fetches an object's metadata with a one-byte GET, because a signed address does not allow HEAD."""
        from obstore.exceptions import NotSupportedError

        try:
            return client.get(key, options={"range": (0, 1)}).meta
        except NotSupportedError:
            self.has_ranges, meta = False, client.get(key).meta
        remedy = "Serve it with range requests, or download it first."
        limits.require_memory(3 * meta["size"], f"{self.address(key)}, which comes only whole,", remedy)
        return meta


class _Repository(Store):
    """A repository on the Hugging Face Hub, pinned to one commit so that its files cannot change during a run."""

    block = 32 << 20  # the hub limits the number of requests

    def __init__(self, kind: str, name: str, revision: str | None) -> None:
        folder = "" if kind == "model" else f"{kind}s/"
        super().__init__(f"hf://{folder}{name}" + (f"@{revision}" if revision else ""), Secret())
        self._repository = {"repo_id": name, "repo_type": kind}
        commit = self._hub_request("", lambda api: api.repo_info(**self._repository, revision=revision, timeout=20).sha)
        self._repository["revision"] = commit
        self._url = f"{self._api().endpoint}/{folder}{name}/resolve/{commit}"

    @staticmethod
    def _api() -> Any:
        return _hub().HfApi()

    def _hub_request(self, key: str, request: Callable[[Any], T]) -> T:
        return retries.with_retries(lambda: request(self._api()), self.root, self.address(key))

    def _files(self, folder: str, *, recursive: bool) -> Iterator[Object]:
        def request(api: Any) -> Any:
            return [*api.list_repo_tree(path_in_repo=folder or None, recursive=recursive, **self._repository)]

        try:
            entries = self._hub_request(folder, request)
        except Missing:
            entries = []
        return (Object(entry.path, entry.size, entry.blob_id) for entry in entries if hasattr(entry, "blob_id"))

    def list(self, folder: str) -> Iterator[Object]:
        return self._files(folder, recursive=True)

    def stat(self, key: str) -> Object | None:
        return next((file for file in self._files(posixpath.dirname(key), recursive=False) if file.key == key), None)

    def _is_same(self, listed: Object, meta: Any) -> bool:
        return bool(meta["size"] == listed.size)


def _hub() -> Any:
    return extra("huggingface_hub", "hub", "An address on the hub")


def locate(address: str) -> tuple[Store, str]:
    """Returns the store that an address points to, and the key within it.

    The address must have been through `address.public`, which takes its secrets out.
    """
    scheme, _, rest = address.partition("://")
    host, _, key = rest.partition("/")
    if scheme not in clients.EXTRAS or not host:
        raise InputError(
            f"{address} is not an address that hvdtrain knows. Write s3://, gs://, az://, https:// or hf://."
        )
    if scheme == "hf":
        try:
            uri = _hub().parse_hf_uri(address)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{one_line(error)} Write hf://datasets/ORG/NAME, or hf://ORG/NAME/FILE.") from None
        if uri.type not in ("model", "dataset"):
            raise InputError(f"{address} is a {uri.type}, but should be a data set or a model.")
        return _Repository(uri.type, uri.id, uri.revision), uri.path_in_repo
    if any(part in ("", ".", "..") for part in key.split("/")) and key:
        raise InputError(f"{address} has an empty part, or one of dots. Write it out plainly.")
    if scheme.startswith("http"):
        return _WebServer(f"{scheme}://{host}", secret_of(address)), unquote(key)
    return Store(f"{scheme}://{host}", secret_of(address)), key
