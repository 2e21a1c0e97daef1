"""Retries requests to a remote store after transient errors, and turns permanent errors into clear messages."""

import contextlib
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.redaction.text import redacted
from hvdtrain.system import heartbeat
from hvdtrain.system.terminal import note

T = TypeVar("T")

PATIENCE = 600.0  # seconds; the hub's rate limits last for 300
FIRST_PATIENCE = 6.0  # seconds for a server that has never answered, whose address is probably wrong
DOUBT_PATIENCE = 4.0  # seconds for a `Doubtful` fault
_FIRST_PAUSE, _LONGEST_PAUSE, _WORTH_A_NOTICE = 0.05, 15.0, 30.0
_CREDENTIALS = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, on every host",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS, or run gcloud auth application-default login, on every host",
    "az": "Check AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN, on every host",
    "hf": "Check the name, set HF_TOKEN on every host, and accept the repository's terms if it has any. "
    "With HF_HUB_DISABLE_IMPLICIT_TOKEN, no token is sent",
}
_SIGN_AGAIN = "If the address was signed, sign it again and give it whole: a run does not store its query"

_reachable: set[str] = set()
_down: dict[str, HvdtrainError] = {}  # once one request to a store has given up, the others do at their next error
_this_thread = threading.local()
_jitter = random.Random()  # not the global generator, which belongs to the run


class Missing(InputError):
    """The remote object does not exist."""


class Doubtful(InputError):
    """A fault that mostly lasts, such as a failed login, but may be a hiccup. It is tried again for a few seconds."""


class Changed(HvdtrainError):
    """A remote object was replaced or deleted after the job had listed it."""

    def __init__(self, address: str) -> None:
        super().__init__(address)

    def __str__(self) -> str:
        return (
            f"{self.args[0]} has been replaced or deleted since the job began. Put it back and run the same command "
            "again, or train on the new data with another --output."
        )


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Limits how long this thread's requests are retried, for background work that someone else will try again.

    Such requests do not count as progress for the watchdog.
    """
    before, _this_thread.patience = getattr(_this_thread, "patience", None), seconds
    try:
        yield
    finally:
        _this_thread.patience = before


def mark_reachable(root: str) -> None:
    """Records that a server has answered, here or in another process, so that its errors get the full retry time."""
    _reachable.add(root)


def without_length(address: str) -> InputError:
    return InputError(
        f"{address} comes compressed or without its length, so it cannot be read in parts. Store it without a "
        "Content-Encoding, as gsutil does without -z, or download it first."
    )


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error of obstore, botocore or an HTTP library, or None without a reply."""
    if isinstance(error, HvdtrainError):
        return None
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if response is not None:
        return getattr(response, "status_code", None)
    if "redirect without LOCATION" in str(error):
        return 301
    found = re.search(r"status code: (\d{3})", str(error))
    return int(found[1]) if found else None


def is_transient(error: BaseException) -> bool:
    """Returns whether a server has answered that it is busy or broken for now."""
    status = status_of(error) or 0
    says_so = any(code in str(error) for code in ("RequestTimeout", "Throttling"))  # AWS sends these with a 400
    return status in (408, 409, 429) or (status >= 500 and status != 501) or (status == 400 and says_so)


def _reason(error: Exception, status: int | None) -> str:
    """Returns a short reason for a failed request. The server's own text is left out, since it may repeat a key."""
    if status:
        code = re.search(r"<Code>(\w+)</Code>", str(error))
        return f"{status} {code[1]}" if code else f"status {status}"
    causes = re.findall(r'(?:message|error): "([^"]+)"|(TimedOut)', str(error))
    reason = "".join(causes[-1]) if causes else str(error).partition("\n")[0] or type(error).__name__
    return redacted(reason)[-200:]  # masked before the cut, because half of a secret could not be recognised


def _permanent_error(address: str, error: Exception) -> HvdtrainError | None:
    """Returns the error to raise for a failure that retrying cannot mend, or None for a transient one."""
    status = status_of(error)
    reason, scheme = _reason(error, status), address.partition(":")[0]
    if not status:
        return _unusable_reply(address, str(error))
    if is_transient(error):
        return None
    if status == 416:
        return Changed(address)
    if "NoSuchBucket" in reason or "ContainerNotFound" in reason:
        return InputError(f"The bucket of {address} does not exist ({reason}). Check its name and the endpoint.")
    if status in (404, 410):
        return Missing(f"{address} does not exist ({reason}). Check the address.")
    if "InvalidObjectState" in reason or "BlobArchived" in reason:
        return InputError(f"{address} is archived ({reason}). Restore it first.")
    if scheme == "s3" and (status == 301 or "AuthorizationHeaderMalformed" in reason):
        return InputError(f"{address} is in another region ({reason}). Set AWS_REGION to its bucket's.")
    return InputError(f"Access to {address} is refused ({reason}). {_CREDENTIALS.get(scheme, _SIGN_AGAIN)}.")


def _unusable_reply(address: str, text: str) -> HvdtrainError | None:
    """Recognises replies that a client cannot use and that would not change. Only the error's text shows them."""
    if (
        "Content-Length Header missing" in text
        or "non-partial response" in text
        or "Range request not supported" in text
    ):
        return without_length(address)
    if re.search(r"UnexpectedRange|Wanted range starting at", text):
        return Changed(address)
    if re.search(r"InvalidCertificate|CERTIFICATE_VERIFY_FAILED", text):
        variable = "AWS_CA_BUNDLE" if address.startswith("s3:") else "SSL_CERT_FILE"
        return InputError(f"The certificate of {address} is not trusted. Name its authority's file in {variable}.")
    if found := re.search(
        r"[\w-]+ Header missing|Content-Range header not present|Invalid last modified|maximum allowed redirects", text
    ):
        return InputError(f"The server of {address} gives no usable reply ({found[0]}). Check the address.")
    return None


def with_retries(request: Callable[[], T], root: str, address: str) -> T:
    """Calls `request` until it succeeds, fails for good or runs out of time, and returns its result.

    The pauses double, and are jittered so that workers do not all retry together.
    """
    began, pause, has_warned = time.monotonic(), _FIRST_PAUSE, False
    own_patience = getattr(_this_thread, "patience", None)
    with contextlib.nullcontext() if own_patience else heartbeat.reading(address):
        while True:
            try:
                result = request()
            except Doubtful:
                if time.monotonic() - began >= DOUBT_PATIENCE:
                    raise
                time.sleep(DOUBT_PATIENCE / 4)
                continue
            except (HvdtrainError, MemoryError):
                raise
            except Exception as error:
                status = status_of(error)
                reason, permanent = _reason(error, status), _permanent_error(address, error)
            else:
                mark_reachable(root)
                _down.pop(root, None)
                return result
            if permanent:
                raise permanent
            if status:
                mark_reachable(root)
            waited, patience = time.monotonic() - began, own_patience or PATIENCE
            if root not in _reachable and waited > FIRST_PATIENCE:
                raise InputError(
                    f"{address} cannot be reached ({reason}). Check the network, the endpoint and the credentials."
                )
            if waited > patience:
                failure = HvdtrainError(
                    f"Requests for {address} have failed for {waited:.0f} s ({reason}). "
                    "Run the same command again when the store is back."
                )
                raise failure if own_patience else _down.setdefault(root, failure)
            if root in _down:
                raise _down[root]
            if waited > _WORTH_A_NOTICE and not has_warned:
                has_warned = True
                note(f"Requests for {address} are failing ({reason}). They are tried for {patience:.0f} s.")
            time.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE if root in _reachable else 1, patience / 4)
