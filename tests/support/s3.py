"""A real S3 server on loopback, and a proxy in front of it that counts, delays and spoils requests."""

import contextlib
import http.client
import http.server
import os
import random
import secrets
import shutil
import socket
import struct
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.needs import ROOT, need

USER, PASSWORD = "dummy-user", "dummy-password"
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": USER,
    "AWS_SECRET_ACCESS_KEY": PASSWORD,
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
FAULTS = ("throttle", "too many", "error", "reset", "short", "slow", "lost reply")
_REFUSALS = {
    "denied": (403, "AccessDenied"),
    "throttle": (503, "SlowDown"),
    "too many": (429, "TooManyRequests"),
    "error": (500, "InternalError"),
}


class Server:
    scheme = "s3"

    def __init__(self, port):
        import boto3

        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.client = boto3.Session(USER, PASSWORD, region_name="us-east-1").client("s3", endpoint_url=self.url)

    def environment(self, url):
        return ENVIRONMENT | {"AWS_ENDPOINT_URL": url}

    def bucket(self, folder=None):
        """A new one, with the folder's files. Returns its name."""
        self.client.create_bucket(Bucket=(name := f"b{secrets.token_hex(6)}"))
        for path in filter(Path.is_file, Path(folder).rglob("*") if folder else ()):
            self.put(name, str(path.relative_to(folder)), path.read_bytes())
        return name

    def put(self, bucket, key, content):
        self.client.put_object(Bucket=bucket, Key=key, Body=content)

    def get(self, bucket, key):
        try:
            return self.client.get_object(Bucket=bucket, Key=key)["Body"].read()
        except self.client.exceptions.NoSuchKey:
            return None

    def delete(self, bucket, key):
        self.client.delete_object(Bucket=bucket, Key=key)

    def keys(self, bucket):
        return [one["Key"] for one in self.client.list_objects_v2(Bucket=bucket).get("Contents", [])]


@contextlib.contextmanager
def server(folder):
    program = shutil.which("minio") or shutil.which(ROOT / ".tools/bin/minio")
    need(program, "MinIO: micromamba create -p .tools -c conda-forge minio-server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
    environment = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(folder)} | quiet
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", f"{folder}/objects"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 60
            while not _is_ready(port):
                assert process.poll() is None and time.monotonic() < deadline, "MinIO has not started"
                time.sleep(0.1)
            yield Server(port)
        finally:
            process.kill()


def _is_ready(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200


class Request(NamedTuple):
    method: str
    path: str
    size: int  # of the reply's body
    fault: str | None


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def setup(self):
        super().setup()
        self.upstream = http.client.HTTPConnection("127.0.0.1", self.server.target, timeout=60)

    def finish(self):
        self.upstream.close()
        super().finish()

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def _answer(self, body, fault):
        if fault in _REFUSALS:
            status, code = _REFUSALS[fault]
            content = f"<Error><Code>{code}</Code></Error>".encode()
            return status, [("Content-Length", str(len(content)))], content * (self.command != "HEAD")
        self.upstream.request(self.command, self.path, body, dict(self.headers))  # Host is signed, so it stays
        reply = self.upstream.getresponse()
        headers, content = [pair for pair in reply.getheaders() if pair[0] != "Transfer-Encoding"], reply.read()
        return reply.status, headers + [("Content-Length", str(len(content)))] * reply.chunked, content

    def relay(self):
        proxy = self.server
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(body) < length:  # its sender was killed
            return self._reset()
        fault = proxy.before(self.command, self.path) or (
            proxy.chance.choice(proxy.faults) if proxy.chance.random() < proxy.failing else None
        )
        time.sleep(proxy.delay)
        status, headers, content = (0, [], b"") if fault == "reset" else self._answer(body, fault)
        proxy.requests.append(Request(self.command, self.path, len(content), fault))
        if fault in ("reset", "lost reply"):
            return self._reset()
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        half = len(content) // 2
        self.wfile.write(memoryview(content)[:half])
        time.sleep(proxy.slow_seconds * (fault == "slow"))
        if fault == "short":
            self.close_connection = True
        else:
            self.wfile.write(memoryview(content)[half:])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Proxy(http.server.ThreadingHTTPServer):
    """Use it in a `with` block. `before(method, path)` sees each request, and may return its fault."""

    request_queue_size = 256

    def __init__(self, target, delay=0.0, failing=0.0):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target, self.delay, self.failing, self.faults, self.slow_seconds = target, delay, failing, FAULTS, 0.2
        self.chance, self.requests, self.before = random.Random(0), [], lambda method, path: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = ENVIRONMENT | {"AWS_ENDPOINT_URL": self.url}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed, and give up."""

    def downloaded(self, word=""):
        return sum(one.size for one in self.requests if one.method == "GET" and word in one.path.partition("?")[0])
