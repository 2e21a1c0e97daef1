"""Signs the requests to Horovod's rendezvous with the job's key, and refuses all others.

`hvdtrain install-horovod` copies this file into Horovod, so it imports nothing of hvdtrain.

A request carries the header `Horovod-Signature: NONCE DIGEST MAC`. DIGEST is the body's SHA-256. MAC is the HMAC-SHA256
of the method, the path, the body's length, NONCE and DIGEST. The server accepts each NONCE once.
"""

import ctypes
import hashlib
import hmac
import io
import logging
import os
import secrets
import urllib.parse
import urllib.request
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

VARIABLE = "HOROVOD_RENDEZVOUS_KEY"
HEADER = "Horovod-Signature"

_LAUNCHERS_KEY = secrets.token_hex(32)


def job_key() -> str:
    """Returns the key that a worker was started with. A launcher has made up its own."""
    return os.environ.get(VARIABLE) or _LAUNCHERS_KEY


def variables() -> dict[str, str]:
    """Returns the environment variables that give a worker the key."""
    return {VARIABLE: job_key()}


def _mac(key: str, *fields: object) -> str:
    return hmac.new(key.encode(), "\n".join(map(str, fields)).encode(), hashlib.sha256).hexdigest()


def signature(key: str, method: str, path: str, body: bytes) -> str:
    nonce, digest = secrets.token_hex(16), hashlib.sha256(body).hexdigest()
    return f"{nonce} {digest} {_mac(key, method, path, len(body), nonce, digest)}"


def send(request: urllib.request.Request) -> Any:
    """Does what `urlopen` does, with a signature. A web proxy has no business with a job's requests."""
    body: Any = request.data or b""
    request.add_header(HEADER, signature(job_key(), request.get_method(), request.selector, body))
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
def sign_for_gloo(method: bytes, url: bytes, body: int, length: int, destination: int) -> None:
    """Writes the header's line for Horovod's C++ client, which has 256 bytes of room for it."""
    path = urllib.parse.urlsplit(url.decode()).path
    line = f"{HEADER}: {signature(job_key(), method.decode(), path, ctypes.string_at(body, length))}\0".encode()
    ctypes.memmove(destination, line, len(line))


class Keyed:
    """What a server needs to check signatures."""

    def __init__(self, *arguments: Any) -> None:
        self.key = job_key()
        self.used_nonces: dict[str, object] = {}
        self.has_refused = False
        super().__init__(*arguments)


class SignedOnly(BaseHTTPRequestHandler):
    """Checks each request, whatever its method, before a `do_` method sees it."""

    server: Any

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        if self._is_signed():
            return True
        if not self.server.has_refused:
            self.server.has_refused = True
            logging.warning(
                "The rendezvous refused a request from %s that was not signed with this job's key. "
                "If that is one of the job's hosts, run `hvdtrain install-horovod` there.",
                self.client_address[0],
            )
        self.send_error(HTTPStatus.FORBIDDEN)
        return False

    def _is_signed(self) -> bool:
        """Reads the body only once the header has proved that the sender has the key."""
        words, length = self.headers.get(HEADER, "").split(), self.headers.get("Content-Length", "0")
        if len(words) != 3:
            return False
        nonce, digest, mac = words
        expected = _mac(self.server.key, self.command, self.path, length, nonce, digest)
        if not hmac.compare_digest(mac.encode(), expected.encode()):
            return False
        body = self.rfile.read(int(length))
        self.rfile.close()
        self.rfile = io.BytesIO(body)
        if hashlib.sha256(body).hexdigest() != digest:
            return False
        this_use = object()
        return self.server.used_nonces.setdefault(nonce, this_use) is this_use


def keep_key_private(command: str) -> str:
    """Takes the key out of a worker's shell command, which every user of a host can read.

    The shell must have the key in its environment. A local worker inherits it, and ssh gets it on its input.
    """
    command = command.replace(f"{VARIABLE}={job_key()} ", "")
    if not command.startswith("ssh "):
        return command
    ssh, _, remote_command = command.partition(" '")
    return f"""printf %s "${VARIABLE}" | {ssh} 'export {VARIABLE}="$(cat)" ; {remote_command}"""
