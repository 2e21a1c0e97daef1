"""gs:// takes each kind of credential that Google's own tools take. All of Google's services are one local server."""

import json
from pathlib import Path

import pytest

from hvdtrain.errors import InputError
from hvdtrain.storage import retries
from hvdtrain.storage.stores import locate
from tests.support import web

CHANGED = "Mon, 01 Jan 2024 00:00:00 GMT"


@pytest.fixture
def google(monkeypatch):
    def answer(request):
        if request.path == "/token":
            reply = {"access_token": site.token, "expires_in": 3600} if site.token else {"error": "invalid_grant"}
            return web.Reply(200 if site.token else 400, json.dumps(reply).encode())
        if request.path.endswith(":generateAccessToken"):
            reply = {"accessToken": f"as-robot-{site.token}", "expireTime": "2100-01-01T00:00:00Z"}
            return web.Reply(200, json.dumps(reply).encode())
        if request.path == "/box/zipped":
            headers = {"Content-Encoding": "gzip", "Transfer-Encoding": "chunked", "Last-Modified": CHANGED}
            return web.Reply(200, b"zipped", headers | {"ETag": '"1"'})
        if site.admits(request.headers.get("Authorization", "").removeprefix("Bearer").strip()):
            return web.file(request, b"content", Last_Modified=CHANGED)
        return web.Reply(401)

    with web.Site(answer) as site:
        site.token, site.admits = "first", lambda token: token == site.token
        for name in ("GOOGLE_BASE_URL", "https_proxy", "GCE_METADATA_HOST"):
            monkeypatch.setenv(name, site.url.removeprefix("http://") if name.startswith("GCE") else site.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "dummy")
        monkeypatch.setattr(retries, "FIRST_PATIENCE", 0)
        monkeypatch.setattr(retries, "PATIENCE", 0)
        monkeypatch.setattr(retries, "DOUBT_PATIENCE", 0)
        yield site


def federate(google, monkeypatch, **more):
    Path("subject").write_text("dummy-subject")
    content = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/dummy",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{google.url}/token",
        "credential_source": {"file": "subject"},
    }
    Path("account.json").write_text(json.dumps(content | more))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "account.json")


def test_an_external_account_is_taken_and_its_token_renewed(google, monkeypatch):
    federate(google, monkeypatch)
    store, _ = locate("gs://box")
    assert store.get("x") == b"content"
    google.token = "second"
    assert store.get("x") == b"content"
    google.token = None
    with pytest.raises(InputError, match=r"Google's credentials for gs://box do not work: .*invalid_grant"):
        store.get("x")


def test_a_service_account_is_impersonated(google, monkeypatch):
    google.admits = "as-robot-first".__eq__
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "ca.pem")
    with web.Site(google.answer, web.private_tls()) as iam:
        federate(google, monkeypatch, service_account_impersonation_url=f"{iam.url}/v1/robot@x:generateAccessToken")
        assert locate("gs://box")[0].get("x") == b"content"


def test_a_public_bucket_is_read_and_written_without_asking_for_a_token(google):
    google.admits = "".__eq__
    store, _ = locate("gs://box")
    assert store.get("x") == b"content"
    store.put("x", b"content")
    assert [(request.method, request.path) for request in google.requests] == [("GET", "/box/x"), ("PUT", "/box/x")]


def test_a_missing_credentials_file_is_named(google, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "gone.json")
    with pytest.raises(InputError, match=r"gone\.json was not found"):
        locate("gs://box")[0].get("x")


def test_a_compressed_object_is_refused_at_the_first_reply(google):
    with pytest.raises(InputError, match="gs://box/zipped comes compressed"):
        locate("gs://box")[0].get("zipped")
    assert len(google.requests) == 1
