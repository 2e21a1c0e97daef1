"""Containers on Azure Blob Storage. obstore finds the account and its credentials in the environment."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from hvdtrain.storage.store import Object, plain_etag
from hvdtrain.storage.stores.bucket import Bucket, Connection


class AzureContainer(Bucket):
    extra_name, client_class = "azure", "AzureStore"
    takes_query = True  # a shared access signature

    def _connect(self, *, was_refused: bool) -> Connection:
        return Connection({"sas_key": self._secret.query} if self._secret.query else {})

    def _write_nothing(self, client: Any, key: str) -> None:
        """Puts under a condition that no blob meets. Opening a multipart upload would send no request here."""
        with contextlib.suppress(self._library("obstore.exceptions").PreconditionError, FileNotFoundError):
            client.put(key, b"", mode={"e_tag": '"0x0"'})

    def _list_any_keys(self, prefix: str, after: str | None) -> Iterator[Object]:
        with self._azures_client() as client:
            for blob in client.list_blobs(prefix or None):
                yield Object(blob.name, blob.size, plain_etag(blob.etag))

    def _azures_client(self) -> Any:
        """Returns Azure's own client, for the account and the credentials that obstore takes from the environment."""
        blobs, account = self._library("azure.storage.blob"), _variable("ACCOUNT_NAME")
        options = {"retry_total": 0, "connection_timeout": 5, "read_timeout": 20}
        endpoint = _variable("ENDPOINT") or os.environ.get("AZURE_ENDPOINT")
        credential: Any = self._secret.query or _variable("SAS_TOKEN", "SAS_KEY")
        if key := _variable("ACCOUNT_KEY", "ACCESS_KEY", "MASTER_KEY"):
            credential = {"account_name": account, "account_key": key}
        if not (credential or os.environ.get("AZURE_SKIP_SIGNATURE")):
            credential = self._library("azure.identity").DefaultAzureCredential()
        url = endpoint or f"https://{account}.blob.core.windows.net"
        return blobs.ContainerClient(url, self.name, credential, **options)


def _variable(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)), None)
