"""Data sets on a stand-in for the hub, whose files lie on another host. Its library reads its settings at import."""

import collections
import hashlib
import json
from pathlib import Path
from urllib.parse import unquote

import pytest

from tests.support import jobs, shards, tiers, web

pytestmark = pytest.mark.launch

COMMIT = "c" * 40
WORDS = ["--data", "hf://datasets/org/set", "--arch", "small_cnn", "--image-size", 16, "--epochs", 1, "-b", 8]


class Hub(web.Site):
    """The three routes that a data set needs, for the files in data/. Raising `turn` makes all redirects expire."""

    def __init__(self):
        super().__init__(self._route)
        self.token, self.turn, self.on_range = "dummy-token", 0, lambda: None
        self.files = web.Site(self._file)
        self.environment = {"HF_ENDPOINT": self.url, "HF_HOME": "hf", "HF_TOKEN": "", "HVDTRAIN_CACHE": "cache"}
        self.log_in()

    def log_in(self):
        Path("hf").mkdir(exist_ok=True)
        Path("hf/new").write_text(self.token)
        Path("hf/new").replace("hf/token")

    def _route(self, request):
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return web.Reply(401)
        if "/resolve/" in request.path:
            return web.redirect(f"{self.files.url}/{request.path.partition(f'/{COMMIT}/')[2]}?turn={self.turn}")
        if "/tree/" not in request.path:
            return web.Reply(200, json.dumps({"id": "org/set", "sha": COMMIT}).encode())
        files = {str(file.relative_to("data")): file.read_bytes() for file in Path("data").rglob("*.*")}
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]
        return web.Reply(200, json.dumps(tree).encode())

    def _file(self, request):
        self.on_range()
        if request.query["turn"] != str(self.turn):
            return web.Reply(403)
        return web.file(request, Path("data", unquote(request.path[1:])).read_bytes())

    def resolves(self):
        return collections.Counter(request.path for request in self.requests if "/resolve/" in request.path)


@pytest.fixture
def hub():
    with Hub() as hub, hub.files:
        yield hub
    assert not any("Authorization" in request.headers for request in hub.files.requests)


def write(kind):
    """Four training shards and one for validation, of over a megabyte each."""
    for split, count in {"train": 4, "validation": 1}.items():
        samples = shards.noisy(40 * count, side=128, seed=count)
        if kind == "tars":
            shards.write_tars("data", split, samples, 40)
        else:
            shards.write_parquet("data/data", split, samples, ["moss", "slate", "amber"], files=count, group=2)


@pytest.mark.parametrize(
    ("kind", "flags"), [("parquet", []), tiers.extended("tars", ["--shuffle", "global", "--cache-size", "1MB"])]
)
def test_a_host_resolves_each_shard_once_however_many_ranges_it_reads(kind, flags, hub):
    write(kind)
    said = jobs.hvdtrain(2, *WORDS, *flags, "--loader-workers", 1, "--output", "run", env=hub.environment)
    assert "160 training and 40 validation" in said
    assert list(hub.resolves().values()) == [1] * 5
    assert len(hub.files.requests) > 100


def test_a_token_and_redirects_that_expire_in_mid_run_are_renewed(hub):
    def renew_once_training_runs():
        if not hub.turn and jobs.records("run", "step"):
            hub.token, hub.turn = "renewed-dummy-token", 1
            hub.log_in()

    write("parquet")
    hub.on_range = renew_once_training_runs
    flags = ["--epochs", 2, "--cache-size", "1MB", "--loader-workers", 1, "--output", "run"]
    jobs.hvdtrain(1, *WORDS, *flags, env=hub.environment)
    assert [record["total"] for record in jobs.records("run", "validation")] == [40, 40]
    assert jobs.load("run/last.pt")["classes"] == ["moss", "slate", "amber"]
    assert hub.turn == 1 and list(hub.resolves().values()) == [2] * 5


def test_no_token_is_sent_where_the_user_has_forbidden_it(hub):
    write("tars")
    environment = hub.environment | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    assert "no token is sent" in jobs.hvdtrain(1, *WORDS, env=environment, expect=2)
    hub.token = None
    jobs.hvdtrain(1, "check-data", WORDS[1], env=environment)
    assert hub.resolves() and not any("Authorization" in request.headers for request in hub.requests)
