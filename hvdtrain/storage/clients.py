"""Builds the obstore client for each kind of address, with the credentials and endpoints that the user has set up."""

import base64
import functools
import os
import threading
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

from hvdtrain.errors import HvdtrainError, InputError, extra, one_line
from hvdtrain.redaction.text import Secret

EXTRAS = {"s3": "s3", "gs": "gcs", "az": "azure", "https": "https", "http": "https", "hf": "hub"}
QUICK = {"connect_timeout": "5s", "read_timeout": "20s", "timeout": "120s"}
_FOR_UPLOADS = {"connect_timeout": "5s", "timeout": "300s"}
# botocore renews credentials 10 minutes before they expire, so obstore must ask for them more often than that.
_CREDENTIAL_LIFE = timedelta(minutes=9)
_making = threading.Lock()


def client(url: str, scheme: str, secret: Secret, *, for_uploads: bool = False) -> Any:
    with _making:
        return _client(url, scheme, secret, for_uploads, tuple(sorted(_settings())))


def _settings() -> list[tuple[bytes, bytes]]:
    """Returns the AWS variables by which clients are cached, since a program may change them between its runs."""
    return [(name, os.environb[name]) for name in (b"AWS_ENDPOINT_URL", b"AWS_ACCESS_KEY_ID") if name in os.environb]


@functools.cache
def _client(url: str, scheme: str, secret: Secret, for_uploads: bool, _: object) -> Any:
    stores = extra("obstore.store", EXTRAS[scheme], f"An address that begins with {scheme}://")
    options: dict[str, Any] = {"allow_http": True} | (_FOR_UPLOADS if for_uploads else QUICK)
    # retries.py repeats requests. Only uploads also retry inside obstore, so that one failed part does not waste the
    # rest.
    common = {"client_options": options, "retry_config": {"max_retries": 5 if for_uploads else 0}}
    if not url.startswith("http") and (secret.login or (secret.query and scheme != "az")):
        raise InputError(f"{url} was given with credentials in its address. Put them in the environment instead.")
    try:
        if scheme == "s3":
            return stores.from_url(url, **_aws(), **common)
        if scheme in ("gs", "az"):
            return stores.from_url(url, **({"sas_key": secret.query} if secret.query else {}), **common)
        options["default_headers"] = _headers(scheme, secret)
        return stores.HTTPStore.from_url(f"{url}?{secret.query}".removesuffix("?"), **common)
    except HvdtrainError:
        raise
    except Exception as error:
        reason = one_line(error).partition(" Debug source")[0]
        raise InputError(f"{url} cannot be opened: {reason}. Check its credentials and settings.") from None


def _aws() -> dict[str, Any]:
    """Returns obstore's S3 options, as boto3 finds them. obstore alone does not read AWS profiles."""
    session = extra("boto3", "s3", "An address that begins with s3://").Session()
    from obstore.auth.boto3 import Boto3CredentialProvider

    profile = session._session.get_scoped_config()
    endpoints = (os.environ.get(name) for name in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"))
    found = {
        "endpoint": next(filter(None, endpoints), profile.get("endpoint_url")),
        "region": os.environ.get("AWS_REGION") or session.region_name,
        "skip_signature": session.get_credentials() is None,  # for a public bucket
    }
    if not found["skip_signature"]:
        found["credential_provider"] = Boto3CredentialProvider(session._session, ttl=_CREDENTIAL_LIFE)
    return {name: value for name, value in found.items() if value}


def _headers(scheme: str, secret: Secret) -> dict[str, str]:
    """Returns the Authorization header for the hub or a web server. obstore drops it on a redirect to another host."""
    if scheme == "hf":
        token = extra("huggingface_hub", "hub", "An address on the hub").get_token()
        if token:
            return {"Authorization": f"Bearer {token}"}
    if secret.login:
        return {"Authorization": f"Basic {base64.b64encode(unquote(secret.login).encode()).decode()}"}
    return {}
