"""Buckets on S3 and on stores that speak its protocol. botocore finds the endpoint, the region and the credentials."""

import contextlib
import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from hvdtrain.errors import InputError, one_line
from hvdtrain.storage import retries
from hvdtrain.storage.store import Object, plain_etag
from hvdtrain.storage.stores.bucket import Bucket, Connection, remembering

# botocore renews credentials 10 minutes before they expire, so obstore must ask for them more often than that.
_CREDENTIAL_LIFE = timedelta(minutes=9)
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


class _Site(NamedTuple):
    """Where a bucket is. Loaders inherit it, since working it out takes a tenth of a second."""

    url: str  # with the bucket's name, in the host or in the path
    region: str
    is_anonymous: bool


class _Prepared(Exception):
    """Carries a request's URL out of botocore, before it is sent."""


class S3Bucket(Bucket):
    extra_name, client_class = "s3", "S3Store"
    _site: _Site | None = None

    def _connect(self, *, was_refused: bool) -> Connection:
        with self._lasting_errors():
            session = self._library("botocore.session").Session()
            is_anonymous = self._site.is_anonymous if self._site else _is_set("AWS_SKIP_SIGNATURE")
            credentials = None if is_anonymous else session.get_credentials()
            if not self._site:
                self._site = self._site_in(session, os.environ.get("AWS_REGION"), is_anonymous=not credentials)
            site = self._site
            if not (credentials or site.is_anonymous):
                raise ConnectionError("the credentials are gone")  # an instance's metadata service fails at times
            if was_refused and (region := self._true_region(session, site)) != site.region:
                self._site = site = self._site_in(session, region, is_anonymous=site.is_anonymous)
            bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
        # obstore would prefer its own reading of AWS_ENDPOINT_URL_S3 to its `endpoint` setting.
        settings = {"aws_endpoint_url_s3": site.url, "virtual_hosted_style_request": True, "region": site.region}
        return Connection(
            settings | {"skip_signature": site.is_anonymous},
            remembering(partial(self._current, credentials)) if credentials else None,
            {"root_certificate": _certificates(bundle)} if bundle and site.url.startswith("https:") else {},
        )

    def _botocore_client(self, session: Any, region: str | None, *, is_anonymous: bool) -> Any:
        options: dict[str, Any] = {"connect_timeout": 5, "read_timeout": 20, "retries": {"max_attempts": 0}}
        if is_anonymous:
            options["signature_version"] = self._library("botocore").UNSIGNED
        # AWS_ENDPOINT is obstore's own name. If it were ignored, the requests for a private store would go to AWS.
        has_usual_name = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        endpoint = None if has_usual_name else os.environ.get("AWS_ENDPOINT") or None
        config = self._library("botocore.config").Config(**options)
        return session.create_client("s3", region or None, endpoint_url=endpoint, config=config)

    def _site_in(self, session: Any, region: str | None, *, is_anonymous: bool) -> _Site:
        """Has botocore prepare a request for the bucket, to see where it would send it."""

        def stop(request: Any, **_: Any) -> NoReturn:
            raise _Prepared(request.url)

        client = self._botocore_client(session, region, is_anonymous=True)
        client.meta.events.register("request-created", stop)
        try:
            client.head_bucket(Bucket=self.name)
        except _Prepared as prepared:
            region = client.meta.region_name.replace("aws-global", "us-east-1")
            # With obstore's variable, the user's endpoint already has the bucket's name in it.
            is_whole = _is_set("AWS_VIRTUAL_HOSTED_STYLE_REQUEST") and any(map(os.environ.get, _ENDPOINT_VARIABLES))
            return _Site((client.meta.endpoint_url if is_whole else prepared.args[0]).rstrip("/"), region, is_anonymous)
        raise AssertionError("botocore has sent a request that it should only have prepared")

    def _true_region(self, session: Any, site: _Site) -> str:
        """Asks for the bucket's region, which S3 names in a refusal too."""
        client = self._botocore_client(session, site.region, is_anonymous=site.is_anonymous)
        try:
            reply = client.head_bucket(Bucket=self.name)
        except client.exceptions.ClientError as error:
            reply = error.response
        return str(reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or site.region)

    def _current(self, credentials: Any) -> dict[str, Any]:
        with self._lasting_errors():
            frozen = credentials.get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(UTC) + _CREDENTIAL_LIFE,
        }

    @contextlib.contextmanager
    def _lasting_errors(self) -> Iterator[None]:
        """Turns botocore's errors about settings and credentials into a message, but not those of the network."""
        errors = self._library("botocore.exceptions")
        try:
            yield
        except (errors.ConnectionError, errors.HTTPClientError):
            raise
        except (errors.BotoCoreError, errors.ClientError, RuntimeError, ValueError) as error:
            is_from_a_container = getattr(error, "kwargs", {}).get("provider") == "container-role"
            if is_from_a_container or isinstance(error, InputError) or retries.is_transient(error):
                raise
            raise retries.Doubtful(
                f"AWS's settings for {self.root} do not work: {one_line(error).rstrip('.')}. "
                "Log in again, or correct them, on every host."
            ) from None

    def _list_any_keys(self, prefix: str, after: str | None) -> Iterator[Object]:
        assert self._site
        session = self._library("botocore.session").Session()
        client = self._botocore_client(session, self._site.region, is_anonymous=self._site.is_anonymous)
        start = {"StartAfter": after} if after else {}
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix, **start):
            yield from (Object(one["Key"], one["Size"], plain_etag(one["ETag"])) for one in page.get("Contents", []))


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


def _certificates(bundle: str) -> bytes:
    try:
        return Path(bundle).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"The CA bundle {bundle} cannot be read: {error.strerror}. Check AWS_CA_BUNDLE.") from None
