"""One file for each kind of address, and the function that picks among them."""

from hvdtrain.errors import InputError
from hvdtrain.storage.store import Store
from hvdtrain.storage.stores import hub, web
from hvdtrain.storage.stores.azure import AzureContainer
from hvdtrain.storage.stores.bucket import Bucket
from hvdtrain.storage.stores.gcs import GcsBucket
from hvdtrain.storage.stores.s3 import S3Bucket
from hvdtrain.system.address import secret_of

_BUCKETS: dict[str, type[Bucket]] = {"s3": S3Bucket, "gs": GcsBucket, "az": AzureContainer}


def locate(address: str) -> tuple[Store, str]:
    """Returns the store that an address points to, and the key within it.

    The address must have been through `address.public`, which takes its secrets out.
    """
    scheme, _, rest = address.partition("://")
    host, _, key = rest.partition("/")
    if scheme not in (*_BUCKETS, "https", "http", "hf") or not host:
        raise InputError(
            f"{address} is not an address that hvdtrain knows. Write s3://, gs://, az://, https:// or hf://."
        )
    if scheme == "hf":
        return hub.locate(address)
    if key and any(part in ("", ".", "..") for part in key.split("/")):
        raise InputError(f"{address} has an empty part, or one of dots. Write it out plainly.")
    if scheme in _BUCKETS:
        return _BUCKETS[scheme](f"{scheme}://{host}", secret_of(address)), key
    return web.WebServer(f"{scheme}://{host}", secret_of(address)), web.key_of_path(key)


def locate_output(address: str) -> tuple[Bucket, str]:
    """Does what `locate` does for --output, and refuses an address that cannot be written to."""
    if address.partition(":")[0] not in _BUCKETS:
        raise InputError(f"--output {address} cannot be written to. Give s3://, gs://, az:// or a folder.")
    bucket, key = locate(address)
    assert isinstance(bucket, Bucket)
    return bucket, key
