"""A web server on loopback whose answers a test decides, and which remembers what it was asked."""

import hashlib
import http.server
import re
import ssl
import sys
import threading
from email.message import Message
from typing import NamedTuple
from urllib.parse import parse_qsl

import trustme


class Request(NamedTuple):
    method: str
    path: str  # as it was sent, without the query
    query: dict
    headers: Message
    body: bytes
    port: int  # the client's, which tells connections apart


class Reply(NamedTuple):
    status: int = 200
    body: bytes = b""
    headers: dict | None = None  # with Transfer-Encoding, the body is sent in chunks


def file(request, content, **headers):
    """Answers as a server of static files does. A header that is None is left out."""
    headers = {"ETag": f'"{hashlib.md5(content).hexdigest()}"'} | {k.replace("_", "-"): v for k, v in headers.items()}
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
        return Reply(200, content, headers)
    start, stop = int(wanted[1]), min(int(wanted[2]) + 1, len(content))
    if start >= len(content):
        return Reply(416)
    return Reply(206, content[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"})


def redirect(url):
    return Reply(302, headers={"Location": url})


def private_tls():
    """Returns a server's SSL context for 127.0.0.1, and writes its new authority's certificate to ca.pem."""
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    return context


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def respond(self):
        path, _, query = self.path.partition("?")
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(body) < length:  # its sender was killed
            self.close_connection = True
            return
        query = dict(parse_qsl(query, keep_blank_values=True))
        request = Request(self.command, path, query, self.headers, body, self.client_address[1])
        self.server.requests.append(request)
        status, body, headers = self.server.answer(request)
        headers = {name: value for name, value in (headers or {}).items() if value is not None}
        if "Transfer-Encoding" in headers:
            body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        else:
            headers.setdefault("Content-Length", len(body))
        self.send_response_only(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = respond


class Site(http.server.ThreadingHTTPServer):
    """Use it in a `with` block. `answer(request)` returns a `Reply`. With an SSL context, it speaks https."""

    request_queue_size = 256

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.requests = answer, []
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """Clients are killed, and give up. Any other error is the test's."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, address)
