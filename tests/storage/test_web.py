"""Files on web servers, as content networks, gateways and signed addresses serve them."""

import itertools
import os
from pathlib import Path

import pytest

from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.redaction.text import Secret
from hvdtrain.storage import retries
from hvdtrain.storage.file import copy_of
from hvdtrain.storage.stores import locate
from hvdtrain.storage.stores.web import WebServer
from hvdtrain.system.address import public
from tests.support import jobs, pictures, shards, web

CONTENT = os.urandom(5000)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))


def opened(address):
    store, key = locate(public(address))
    return store, store.stat(key)


def from_disk(request, **headers):
    path = Path("www", request.path[1:])
    return web.file(request, path.read_bytes(), **headers) if path.is_file() else web.Reply(404)


def test_a_redirect_to_another_host_takes_neither_the_query_nor_the_login():
    with (
        web.Site(lambda request: web.file(request, CONTENT)) as other,
        web.Site(lambda _: web.redirect(f"{other.url}/copy")) as first,
    ):
        store, listed = opened(first.url.replace("//", "//me:dummy-password@") + "/x.tar?sig=dummy-signature")
        assert [store.read(listed, at, at + 100) for at in (0, 300)] == [CONTENT[:100], CONTENT[300:400]]
    (request,) = first.requests
    assert request.query == {"sig": "dummy-signature"} and request.headers["Authorization"].startswith("Basic ")
    for request in other.requests:
        assert not request.query and not {"referer", "authorization"} & {name.lower() for name in request.headers}


def test_a_redirect_that_has_expired_is_asked_for_again():
    valid = ["1"]
    with (
        web.Site(lambda r: web.file(r, CONTENT) if r.query["turn"] in valid else web.Reply(403)) as other,
        web.Site(lambda _: web.redirect(f"{other.url}/copy?turn={valid[0]}")) as first,
    ):
        store, listed = opened(f"{first.url}/x.tar")
        valid[0] = "2"
        assert store.read(listed, 0, 5000) == store.read(listed, 0, 5000) == CONTENT and len(first.requests) == 2


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("refs%2Fconvert%2Fparquet/x.tar", "refs%2Fconvert%2Fparquet/x.tar"),
        ("a%2Bb/c+d%3D.tar", "a%2Bb/c+d%3D.tar"),
        ("100%25 r\u00f6d.tar", "100%25%20r%C3%B6d.tar"),
        ("a%20b%23.tar", "a%20b%23.tar"),
    ],
)
def test_escapes_reach_the_server_as_they_were_given(given, sent):
    with web.Site(lambda request: web.file(request, CONTENT)) as site:
        store, listed = opened(f"{site.url}/{given}")
        assert store.read(listed, 5, 9) == CONTENT[5:9]
    assert [request.path for request in site.requests] == [f"/{sent}"] * 2


@pytest.mark.parametrize("headers", [{"Transfer-Encoding": "chunked"}, {"Content-Encoding": "gzip"}])
def test_a_reply_without_a_usable_length_is_refused_at_once(headers):
    with web.Site(lambda _: web.Reply(200, CONTENT, headers)) as site, pytest.raises(InputError, match="its length"):
        opened(f"{site.url}/x.tar")
    assert len(site.requests) == 1


def test_a_page_that_stands_in_for_missing_files_is_no_file_and_keeps_ranges_on():
    def answer(request):
        reply = from_disk(request)
        return web.Reply(200, b"<html>Not found", {"Content-Type": "text/html"}) if reply.status == 404 else reply

    shards.write_tars("www", "train", samples := shards.noisy(30), 10)
    with web.Site(answer) as site:
        train = pictures.opened(data=f"{site.url}/train-{{000..002}}.tar", hold_out=0).train
        assert [train.read(row)[1] for row in range(len(train))] == [label for _, label in samples]
        assert all("Range" in request.headers for request in site.requests)
        with pytest.raises(InputError, match=r"do not exist: train-003\.tar"):
            pictures.opened(data=f"{site.url}/train-{{000..003}}.tar")


def test_replicas_may_have_their_own_etags_but_a_replaced_file_is_noticed():
    content, replicas = [CONTENT], itertools.cycle("abc")
    with web.Site(lambda r: web.file(r, content[0], ETag=f'"{next(replicas)}{hash(content[0])}"')) as site:
        store, listed = opened(f"{site.url}/x.tar")
        assert b"".join(store.read(listed, at, at + 1000) for at in range(0, 5000, 1000)) == CONTENT
        content[0] = CONTENT[::-1]
        with pytest.raises(HvdtrainError, match="has been replaced"):
            store.read(listed, 0, 1000)


def test_a_file_without_a_version_is_never_taken_from_an_earlier_jobs_cache():
    with web.Site(lambda request: from_disk(request, ETag=None)) as site:
        for seed in (0, 1):
            samples = [(shards.noisy(1)[0][0], label) for _, label in shards.noisy(30, seed=seed)]
            shards.write_tars("www", "train", samples, 30)
            train = pictures.opened(data=f"{site.url}/train-000.tar", hold_out=0).train
            assert [train.read(row)[1] for row in range(len(train))] == [label for _, label in samples]


@pytest.mark.launch
@pytest.mark.extended
def test_workers_agree_on_files_that_have_no_version():
    shards.write_tars("www", "train", shards.noisy(120), 20)
    flags = ["--arch", "small_cnn", "--image-size", 16, "--epochs", 1, "-b", 8, "--exact", "--shuffle", "shards"]
    jobs.hvdtrain(1, "--data", "www", *flags, "--global-batch-size", 16, "--output", "alone")
    with web.Site(lambda request: from_disk(request, ETag=None)) as site:
        jobs.hvdtrain(2, "--data", f"{site.url}/train-{{000..005}}.tar", *flags, "--output", "run")
    assert (
        jobs.records("run", "validation")[0]["model_digest"] == jobs.records("alone", "validation")[0]["model_digest"]
    )


def test_a_private_authority_is_trusted_once_it_is_named(monkeypatch):
    with web.Site(lambda request: web.file(request, CONTENT), web.private_tls()) as site:
        with pytest.raises(InputError, match="Name its authority's file in SSL_CERT_FILE"):
            opened(f"{site.url}/x.tar")
        monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
        store, listed = opened(f"{site.url}/x.tar")
        assert store.read(listed, 0, 9) == CONTENT[:9]


def test_a_redirect_that_begins_in_mid_run_takes_no_query_either():
    with (
        web.Site(lambda request: web.file(request, CONTENT)) as other,
        web.Site(lambda request: web.file(request, CONTENT)) as first,
    ):
        store, listed = opened(f"{first.url}/x.tar?sig=dummy-signature")
        first.answer = lambda _: web.redirect(f"{other.url}/copy")
        assert store.read(listed, 0, 100) == CONTENT[:100]
    assert other.requests and "dummy-signature" not in "".join(str(request.headers) for request in other.requests)


def test_a_query_that_chooses_the_file_is_not_served_from_anothers_cache():
    def answer(request):
        return web.file(request, request.query["id"].encode() * 9, ETag=None, Last_Modified="2024-01-01T00:00:00Z")

    with web.Site(answer) as site:
        for number in "12":
            store = WebServer(site.url, Secret("", f"id={number}"))
            assert copy_of(store, store.stat("w.pt")).read_text() == number * 9


def test_one_workers_copy_of_a_file_without_a_version_outlasts_the_next_ones_download():
    with web.Site(lambda request: web.file(request, CONTENT, ETag=None)) as site:
        copies = [copy_of(*opened(f"{site.url}/labels.csv")) for _ in range(2)]
    assert [copy.read_bytes() for copy in copies] == [CONTENT] * 2


def test_many_shards_share_a_connection():
    with web.Site(lambda request: web.file(request, CONTENT)) as site:
        store, _ = locate(site.url)
        assert all(store.read(store.stat(f"{number}.tar"), 5, 9) == CONTENT[5:9] for number in range(50))
    assert len({request.port for request in site.requests}) == 1


@pytest.mark.parametrize(
    "reply",
    [web.Reply(200, CONTENT), web.Reply(200, b"<html>Log in", {"Content-Type": "text/html"})],
    ids=["all", "page"],
)
def test_a_server_that_stops_serving_ranges_is_given_up_soon(reply, monkeypatch):
    monkeypatch.setattr(retries, "DOUBT_PATIENCE", 0.1)
    monkeypatch.setattr(WebServer, "block", 1000)
    with web.Site(lambda request: web.file(request, CONTENT)) as site:
        store, listed = opened(f"{site.url}/x.tar")
        site.answer = lambda _: reply
        with pytest.raises(InputError, match="no longer answers with parts"):
            store.read(listed, 0, 100)
