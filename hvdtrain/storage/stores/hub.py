"""Reads a repository on the Hugging Face Hub, whose library supplies the endpoint, the session and the token.

The hub allows a few thousand *resolves* in five minutes, each of which redirects to a signed address. So the processes
of a host share the redirects of large files, and ask again only when one has expired.
"""

import contextlib
import json
import posixpath
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from hvdtrain.errors import InputError, extra, one_line
from hvdtrain.redaction.text import Secret
from hvdtrain.storage import retries
from hvdtrain.storage.cache import key_of
from hvdtrain.storage.retries import Missing
from hvdtrain.storage.store import Object
from hvdtrain.storage.stores.web import Location, WebServer
from hvdtrain.system import files
from hvdtrain.system.resources import cache_folder

T = TypeVar("T")

_LEAST_SHARED = 1 << 20  # bytes. A smaller file, such as one image, is mostly read once


class Repository(WebServer):
    """A repository that is pinned to one commit, so that its files cannot change during a run."""

    block = 32 << 20
    can_list = True

    def __init__(self, kind: str, name: str, revision: str | None) -> None:
        folder = "" if kind == "model" else f"{kind}s/"
        super().__init__(f"hf://{folder}{name}" + (f"@{revision}" if revision else ""), Secret())
        self._repository = {"repo_id": name, "repo_type": kind}
        commit = self._ask("", lambda api: api.repo_info(**self._repository, revision=revision, timeout=20).sha)
        self._repository["revision"] = commit
        self._resolver = f"{_library().HfApi().endpoint}/{folder}{name}/resolve/{commit}"

    def _ask(self, key: str, request: Callable[[Any], T]) -> T:
        if _library().is_offline_mode():
            raise InputError(f"{self.address(key)} is on the hub, but HF_HUB_OFFLINE is set. Unset it, or use a copy.")
        return retries.with_retries(lambda: request(_library().HfApi()), self.root, self.address(key))

    def _files(self, folder: str, *, recursive: bool) -> Iterator[Object]:
        def request(api: Any) -> Any:
            return [*api.list_repo_tree(path_in_repo=folder or None, recursive=recursive, **self._repository)]

        try:
            entries = self._ask(folder, request)
        except Missing:
            entries = []
        return (Object(entry.path, entry.size, entry.blob_id) for entry in entries if hasattr(entry, "blob_id"))

    def list(self, folder: str) -> Iterator[Object]:
        return self._files(folder, recursive=True)

    def stat(self, key: str) -> Object | None:
        return next((file for file in self._files(posixpath.dirname(key), recursive=False) if file.key == key), None)

    def _url(self, key: str) -> str:
        return f"{self._resolver}/{quote(key)}"

    def _authorization(self) -> str | None:
        """Asks the library each time, since it renews a token that is about to expire."""
        header: str | None = _library("huggingface_hub.utils").build_hf_headers().get("authorization")
        return header

    def _session(self) -> Any:
        return _library().get_session()

    def _is_same_version(self, listed: Object, reply: Any) -> bool:
        return True

    def _new_location(self, listed: Object, failed: Location | None) -> Location:
        if listed.size < _LEAST_SHARED or urlsplit(self._resolver).username:  # a login is not stored
            return super()._new_location(listed, failed)
        path = cache_folder("redirects") / key_of(self._url(listed.key))
        with files.locked(path.with_suffix(".lock")):
            with contextlib.suppress(OSError, ValueError, TypeError):
                if (shared := Location(*json.loads(path.read_bytes()))) != failed:
                    return shared
            location = super()._new_location(listed, failed)
            files.write_text(path, json.dumps(location))
            return location


def _library(module: str = "huggingface_hub") -> Any:
    return extra(module, "hub", "An address on the hub")


def locate(address: str) -> tuple[Repository, str]:
    """Returns the repository that an hf:// address points to, and the path within it."""
    parse = _library().parse_hf_uri
    try:
        uri = parse(address)
    except ValueError as error:
        raise InputError(f"{one_line(error)} Write hf://datasets/ORG/NAME, or hf://ORG/NAME/FILE.") from None
    if uri.type not in ("model", "dataset"):
        raise InputError(f"{address} is a {uri.type}, but should be a data set or a model.")
    return Repository(uri.type, uri.id, uri.revision), uri.path_in_repo
