"""Buckets on Google Cloud Storage. google-auth finds the credentials, as it does for Google's own tools."""

import contextlib
import os
from collections.abc import Iterator
from datetime import UTC
from functools import partial
from typing import Any
from urllib.parse import unquote_plus
from xml.etree import ElementTree

from hvdtrain.errors import InputError, one_line
from hvdtrain.storage.retries import Doubtful
from hvdtrain.storage.store import Object, plain_etag
from hvdtrain.storage.stores.bucket import Bucket, Connection

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_OBSTORES_OWN_CREDENTIALS = (
    "GOOGLE_BEARER_TOKEN",
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
)


class GcsBucket(Bucket):
    extra_name, client_class = "gcs", "GCSStore"
    _is_anonymous: bool | None = None  # loaders inherit it, since finding no credentials can take seconds

    def _connect(self, *, was_refused: bool) -> Connection:
        settings: dict[str, Any] = {"base_url": url} if (url := _other_endpoint()) else {}
        if any(map(os.environ.get, _OBSTORES_OWN_CREDENTIALS)):
            return Connection(settings)
        needs_none = os.environ.get("STORAGE_EMULATOR_HOST") or os.environ.get("GOOGLE_SKIP_SIGNATURE") in ("1", "true")
        credentials = None if self._is_anonymous or needs_none else self._default()
        if self._is_anonymous is None:
            self._is_anonymous = not credentials
        if self._is_anonymous:
            # For an upload, obstore wants a token all the same, and would ask the metadata service for it.
            return Connection(settings | {"skip_signature": True}, lambda: {"token": "", "expires_at": None})
        if not credentials:
            raise ConnectionError("the credentials are gone")  # an instance's metadata service fails at times
        return Connection(settings, partial(self._current, credentials))

    def _default(self) -> Any:
        """Returns the application default credentials, or None if there are none, as will do for a public bucket."""
        auth = self._library("google.auth")
        with self._lasting_errors():
            try:
                return auth.default(_SCOPES)[0]
            except auth.exceptions.DefaultCredentialsError:
                if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
                    raise
                return None

    def _current(self, credentials: Any) -> dict[str, Any]:
        with self._lock, self._lasting_errors():
            if not credentials.valid:
                credentials.refresh(self._library("google.auth.transport.requests").Request())
            expiry = credentials.expiry
            return {"token": credentials.token, "expires_at": expiry.replace(tzinfo=UTC) if expiry else None}

    @contextlib.contextmanager
    def _lasting_errors(self) -> Iterator[None]:
        """Turns google-auth's errors about credentials into a message. Those of the network stay as they are."""
        errors = self._library("google.auth.exceptions")
        try:
            yield
        except (errors.GoogleAuthError, ValueError) as error:
            is_the_networks = any(isinstance(one, errors.TransportError) for one in (error, error.__cause__))
            if is_the_networks or getattr(error, "retryable", False) or isinstance(error, InputError):
                raise
            raise Doubtful(
                f"Google's credentials for {self.root} do not work: {one_line(error).rstrip('.')}. Check "
                "GOOGLE_APPLICATION_CREDENTIALS, or run gcloud auth application-default login, on every host."
            ) from None

    def _list_any_keys(self, prefix: str, after: str | None) -> Iterator[Object]:
        url = f"{_other_endpoint() or 'https://storage.googleapis.com'}/{self.name}"
        query = {"list-type": "2", "encoding-type": "url", "prefix": prefix, "start-after": after}
        with self._library("requests").Session() as session:
            while True:
                credentials = self._connected().credentials
                token = credentials()["token"] if credentials else os.environ.get("GOOGLE_BEARER_TOKEN")
                headers = {"Authorization": f"Bearer {token}"} if token else {}
                reply = session.get(url, params=query, headers=headers, timeout=20)
                reply.raise_for_status()
                page = ElementTree.fromstring(reply.content)
                for one in page.iterfind("{*}Contents"):
                    key, size, etag = (one.findtext(f"{{*}}{name}", "") for name in ("Key", "Size", "ETag"))
                    yield Object(unquote_plus(key), int(size), plain_etag(etag))
                query["continuation-token"] = page.findtext("{*}NextContinuationToken")
                if not query["continuation-token"]:
                    return


def _other_endpoint() -> str:
    url = (os.environ.get("STORAGE_EMULATOR_HOST") or os.environ.get("GOOGLE_BASE_URL", "")).rstrip("/")
    return url if "://" in url or not url else f"http://{url}"
