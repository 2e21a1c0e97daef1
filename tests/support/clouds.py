"""Emulators of Azure Blob Storage and Google Cloud Storage on loopback, with the methods of `s3.Server`."""

import base64
import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote
from xml.sax.saxutils import escape

import requests

from tests.support import web
from tests.support.needs import ROOT, need

ACCOUNT, KEY = "dummyaccount", base64.b64encode(b"dummy-key-of-the-account").decode()


@contextlib.contextmanager
def _running(command_for, **options):
    """Starts a server on a free port, and yields that port once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command_for(str(port)), **silent, **options) as process:
        try:
            deadline = time.monotonic() + 90
            while not _listens(port):
                assert process.poll() is None and time.monotonic() < deadline, f"{process.args} has not started"
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class _Emulator:
    def bucket(self, folder=None):
        """A new one, with the folder's files. Returns its name."""
        self._create(name := f"b{secrets.token_hex(6)}")
        for path in filter(Path.is_file, Path(folder).rglob("*") if folder else ()):
            self.put(name, str(path.relative_to(folder)), path.read_bytes())
        return name


class Azurite(_Emulator):
    scheme = "az"

    def __init__(self, port):
        from azure.storage.blob import BlobServiceClient

        self.port = port
        credential = {"account_name": ACCOUNT, "account_key": KEY}
        self.client = BlobServiceClient(f"http://127.0.0.1:{port}/{ACCOUNT}", credential)

    def environment(self, url):
        names = {"ACCOUNT_NAME": ACCOUNT, "ACCOUNT_KEY": KEY, "ENDPOINT": f"{url}/{ACCOUNT}"}
        return {f"AZURE_STORAGE_{name}": value for name, value in names.items()}

    def signature(self, bucket, permissions):
        from azure.storage.blob import generate_container_sas

        expiry = datetime.now(UTC) + timedelta(hours=1)
        return generate_container_sas(ACCOUNT, bucket, KEY, permission=permissions, expiry=expiry)

    def _create(self, name):
        self.client.create_container(name)

    def put(self, bucket, key, content):
        self.client.get_blob_client(bucket, key).upload_blob(content, overwrite=True)

    def get(self, bucket, key):
        blob = self.client.get_blob_client(bucket, key)
        return blob.download_blob().readall() if blob.exists() else None

    def delete(self, bucket, key):
        self.client.get_blob_client(bucket, key).delete_blob()

    def keys(self, bucket):
        return list(self.client.get_container_client(bucket).list_blob_names())


@contextlib.contextmanager
def azurite(folder):
    program = shutil.which("azurite-blob") or shutil.which(ROOT / ".tools/node_modules/.bin/azurite-blob")
    need(program, "Azurite: npm install --prefix .tools azurite")
    flags = ["--silent", "--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    environment["PATH"] += f":{ROOT}/.tools/bin"  # where .ci/run puts Node, if the machine has none
    with _running(lambda port: [program, *flags, "--blobPort", port], env=environment, cwd=folder) as port:
        yield Azurite(port)


class Gcs(_Emulator):
    """gcp-storage-emulator behind a front that adds three parts of Google's XML API, which it lacks.

    They are HEAD, the ETag and Last-Modified headers, and the listing. All come from the emulator's JSON API. The
    emulator itself stores the objects and serves their ranges. Neither has multipart uploads.
    """

    scheme = "gs"

    def __init__(self, port):
        self._url, self._lock = f"http://127.0.0.1:{port}", threading.Lock()
        self.front = web.Site(self._answer)
        self.port = self.front.server_port

    def environment(self, url):
        return {"STORAGE_EMULATOR_HOST": url}

    def _json(self, method, path, **options):
        return requests.request(method, f"{self._url}/storage/v1/b{path}", timeout=60, **options)

    def _create(self, name):
        self._json("POST", "", json={"name": name}).raise_for_status()

    def put(self, bucket, key, content):
        url, query = f"{self._url}/upload/storage/v1/b/{bucket}/o", {"uploadType": "media", "name": key}
        kind = {"Content-Type": "application/octet-stream"}
        requests.post(url, content, params=query, headers=kind, timeout=60).raise_for_status()

    def get(self, bucket, key):
        reply = requests.get(f"{self._url}/{bucket}/{quote(key)}", timeout=60)
        return reply.content if reply.ok else None

    def delete(self, bucket, key):
        self._json("DELETE", f"/{bucket}/o/{quote(key, '')}").raise_for_status()

    def keys(self, bucket):
        return sorted(one["name"] for one in self._json("GET", f"/{bucket}/o").json()["items"])

    def _answer(self, request):
        bucket, _, key = request.path[1:].partition("/")
        with self._lock:  # so that an object's bytes and its metadata belong together
            if not self._json("GET", f"/{bucket}").ok:
                return web.Reply(404, b"<Error><Code>NoSuchBucket</Code></Error>")
            return self._object(request, bucket, key) if key else self._listing(bucket, request.query)

    def _object(self, request, bucket, key):
        if request.method not in ("GET", "HEAD", "PUT") or request.query:
            return web.Reply(501)
        headers = {name: request.headers[name] for name in ("Range",)} | {"Content-Type": "application/octet-stream"}
        method = request.method.replace("HEAD", "GET")
        reply = requests.request(method, f"{self._url}/{bucket}/{key}", data=request.body, headers=headers, timeout=60)
        if not reply.ok:
            return web.Reply(reply.status_code)
        meta = self._json("GET", f"/{bucket}/o/{quote(unquote(key), '')}").json()
        if reply.status_code == 206 and not reply.content:
            return web.Reply(416)
        changed = datetime.fromisoformat(meta["updated"]).strftime("%a, %d %b %Y %H:%M:%S GMT")
        headers = {"ETag": _etag(meta), "Last-Modified": changed, "Content-Range": reply.headers.get("Content-Range")}
        return web.Reply(reply.status_code, reply.content, headers)

    def _listing(self, bucket, query):
        objects = self._json("GET", f"/{bucket}/o", params={"prefix": query.get("prefix")}).json()["items"]
        after = query.get("continuation-token") or query.get("start-after", "")
        objects = sorted((one for one in objects if one["name"] > after), key=lambda one: one["name"])
        encode = quote_plus if query.get("encoding-type") == "url" else lambda key: escape(key, {"\r": "&#13;"})
        page = "".join(
            f"<Contents><Key>{encode(one['name'])}</Key><Size>{one['size']}</Size><ETag>{_etag(one)}</ETag>"
            f"<LastModified>{one['updated']}</LastModified></Contents>"
            for one in objects[:20]
        )
        if objects[20:]:
            page += f"<NextContinuationToken>{escape(objects[19]['name'])}</NextContinuationToken>"
        whole = f"<ListBucketResult xmlns='http://doc.s3.amazonaws.com/2006-03-01'>{page}</ListBucketResult>"
        return web.Reply(200, whole.encode())


def _etag(meta):
    return f'"{base64.b64decode(meta["md5Hash"]).hex()}"'


@contextlib.contextmanager
def gcs(folder):
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1", "--in-memory", "--quiet"]
    with _running(lambda port: [*command, "--port", port], cwd=folder) as port:
        emulator = Gcs(port)
        with emulator.front:
            yield emulator
