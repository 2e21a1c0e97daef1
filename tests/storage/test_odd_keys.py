"""Keys that a bucket allows and that obstore refuses. MinIO refuses most of them too, so S3 is a stand-in here."""

from pathlib import Path
from urllib.parse import quote_plus, unquote
from xml.sax.saxutils import escape

import pytest

from hvdtrain.errors import InputError
from tests.support import pictures, s3, web

ODD = ["Icon\r", "train/red/Icon\r", "notes//old.txt", "train/../x.txt", "/leading.txt"]


class Listing:
    """S3's listing in pages of five, and its ranges."""

    scheme = "s3"

    def __init__(self):
        self.objects = {}

    def bucket(self, folder):
        self.objects = {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}
        return "box"

    def put(self, _, key, content):
        self.objects[key] = content

    def answer(self, request):
        if "list-type" not in request.query:
            content = self.objects[unquote(request.path).removeprefix("/box/")]
            return web.file(request, content, ETag='"1"', Last_Modified="Mon, 01 Jan 2024 00:00:00 GMT")
        query, is_encoded = request.query, request.query.get("encoding-type") == "url"
        after = bytes.fromhex(query.get("continuation-token", "")).decode() or query.get("start-after", "")
        keys = sorted(key for key in self.objects if key > after and key.startswith(query.get("prefix", "")))
        page = "".join(
            f'<Contents><Key>{quote_plus(key) if is_encoded else escape(key, {chr(13): "&#13;"})}</Key><ETag>"1"</ETag>'
            f"<Size>{len(self.objects[key])}</Size><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            for key in keys[:5]
        )
        page += "<EncodingType>url</EncodingType>" * is_encoded
        if keys[5:]:
            token = keys[4].encode().hex()
            page += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{token}</NextContinuationToken>"
        return web.Reply(200, f"<ListBucketResult>{page}</ListBucketResult>".encode())


@pytest.fixture(params=["s3", "azurite", "gcs"])
def server(request, monkeypatch):
    listing = Listing()
    with web.Site(listing.answer) as site:
        server = listing if request.param == "s3" else request.getfixturevalue(request.param)
        if server is listing:
            environment = s3.ENVIRONMENT | {"AWS_ENDPOINT_URL": site.url}
        else:
            environment = server.environment(f"http://127.0.0.1:{server.port}")
        for name, value in (environment | {"HVDTRAIN_CACHE": "cache"}).items():
            monkeypatch.setenv(name, value)
        yield server


def test_an_odd_key_spoils_only_itself(server, capsys):
    bucket = server.bucket(pictures.data_set(Path("data")))
    for key in ODD if server.scheme == "s3" else ["notes//old.txt"]:
        server.put(bucket, key, b"x")
    pictures.assert_right(pictures.opened(data=f"{server.scheme}://{bucket}"), 24, 9)
    assert capsys.readouterr().err == ""
    server.put(bucket, "train/red//stray.jpg", pictures.coloured("red"))
    pictures.assert_right(pictures.opened(data=f"{server.scheme}://{bucket}"), 24, 9)
    assert "'train/red//stray.jpg'. They are left out" in capsys.readouterr().err


def test_many_images_under_odd_keys_are_refused(server):
    bucket = server.bucket(pictures.data_set(Path("data"), 2, 1))
    for number in range(11):
        server.put(bucket, f"train/red//{number}.jpg", pictures.coloured("red"))
    with pytest.raises(InputError, match=r"11 objects whose keys cannot be read.*Rename them"):
        pictures.opened(data=f"{server.scheme}://{bucket}")
