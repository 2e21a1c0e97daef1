import functools
import http.server
import os
import threading
from pathlib import Path

import pytest

from hvdtrain.cli import main
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.storage import retries
from hvdtrain.storage.stores import locate
from hvdtrain.system.address import public, secret_of
from tests.support import jobs, needs, pictures, shards

QUICK = ["--arch", "small_cnn", "--image-size", "16", "--epochs", "1", "--device", "cpu", "--no-tensorboard"]


@pytest.mark.parametrize(
    ("given", "shown", "secret"),
    [
        ("https://me:pw@host:8/a@b/x-{0..3}.tar?sig=1&e=2", "https://host:8/a@b/x-{0..3}.tar", ("me:pw", "sig=1&e=2")),
        ("S3://key:se/cr+et@bucket/data/", "s3://bucket/data", ("key:se/cr+et", "")),
        ("http://me:p/a?s#s w@rd@host/x.pt", "http://host/x.pt", ("me:p/a?s#s w@rd", "")),
        ("https://token@[::1]:8/x@2.png", "https://[::1]:8/x@2.png", ("token", "")),
        ("https://[::1]:9/x@2.png", "https://[::1]:9/x@2.png", ("", "")),
        ("s3://key:12/cret@other/data", "s3://other/data", ("key:12/cret", "")),
        ("az://box/data?sv=1&sig=2", "az://box/data", ("", "sv=1&sig=2")),
        ("s3://bucket/train-00?.tar", "s3://bucket/train-00?.tar", ("", "")),
        ("hf://datasets/org/name@v1:x/a@b", "hf://datasets/org/name@v1:x/a@b", ("", "")),
        (str(Path("s3://bucket/x")), "s3://bucket/x", ("", "")),
        ("a/b?c=1", "a/b?c=1", ("", "")),
    ],
)
def test_an_address_is_parted_from_its_secrets(given, shown, secret):
    assert (public(given), secret_of(shown)) == (shown, secret)


def test_a_long_listing_is_whole_though_requests_fail(minio, proxy):
    store, _ = locate(f"s3://{minio.bucket()}")
    keys = {f"k/{number:04}" for number in range(1100)}
    for key in keys:
        store.put(key, b"")
    turns = iter([None, "short", None, "reset", "throttle"])
    proxy.before = lambda *_: next(turns, None)
    assert {one.key for one in store.list("k")} == keys


def test_a_store_that_stays_down_ends_the_run_and_makes_no_image_unreadable(minio, proxy, monkeypatch):
    bucket = minio.bucket(pictures.data_set(Path("data")))
    data = pictures.opened(data=f"s3://{bucket}")
    monkeypatch.setattr(retries, "PATIENCE", 0.2)
    proxy.before = lambda *_: "throttle"
    with pytest.raises(HvdtrainError, match=r"have failed for \d+ s \(503 SlowDown\)"):
        pictures.seen(data, "train")


@pytest.mark.parametrize(
    ("words", "changed", "message"),
    [
        (["--data", "s3://no-such-bucket/x"], {}, "The bucket of s3://no-such-bucket/x does not exist"),
        (["--data", "s3://B/trian"], {}, "holds nothing. Did you mean s3://B/train?"),
        (["--data", "s3://B"], {"AWS_ACCESS_KEY_ID": "nobody"}, "(403 InvalidAccessKeyId). Check AWS_ACCESS_KEY_ID"),
        (["--data", "s3://B"], {"AWS_ENDPOINT_URL": "CLOSED"}, "s3://B cannot be reached (Connection refused)"),
        (["--data", "s3://key:hush@B"], {}, "Put them in the environment"),
        (["--data", "ftp://B"], {}, "Write s3://, gs://, az://, https:// or hf://"),
        (["--data", "s3://B/x-{0..2}.tar"], {}, "names files that do not exist: x-0.tar, x-1.tar, x-2.tar"),
        (["--data", "s3://B/x-{0..9999999}.tar"], {}, "the limit of 200,000"),
        (["--data", "s3://B", "--weights", "s3://B/train"], {}, "is a folder. Name a file in it"),
        (["--data", "s3://B", "--weights", "s3://B/train/red/red0.jpg"], {}, "--weights s3://B/train/red/red0.jpg "),
        (["--data", "s3://B", "--shuffle", "shards"], {}, "needs tar or Parquet files"),
        (["--output", "s3://no-such-bucket/run"], {}, "does not exist (404 NoSuchBucket)"),
        (["--output", "https://127.0.0.1/run"], {}, "cannot be written to"),
        (["--log-dir", "s3://B/logs"], {}, "should be on a disk"),
        (["pack", "s3://B", "s3://B/pack"], {}, "must be on a disk"),
        (["--data", "gs://B"], {"GOOGLE_BASE_URL": "PROXY", "GOOGLE_BEARER_TOKEN": "hush"}, "Check GOOGLE_APPLICATION"),
        (
            ["--data", "az://B?sv=1&sig=hush"],
            {"AZURE_ENDPOINT": "PROXY", "AZURE_STORAGE_ACCOUNT_NAME": "a"},
            "Check AZURE",
        ),
    ],
)
def test_a_wrong_address_gets_one_message(words, changed, message, minio, proxy, closed_port, monkeypatch, capsys):
    bucket = minio.bucket(pictures.data_set(Path("data"), 2, 1))
    monkeypatch.setattr(retries, "FIRST_PATIENCE", 0.1)
    urls = {"CLOSED": f"http://127.0.0.1:{closed_port}", "PROXY": proxy.url}
    for name, value in changed.items():
        monkeypatch.setenv(name, urls.get(value, value))
    assert main([word.replace("B", bucket) for word in words] + QUICK * (words[0] != "pack")) == 2
    said = capsys.readouterr().err
    assert message.replace("/B", f"/{bucket}") in said
    assert len(said.splitlines()) == 1 and "hush" not in said and not Path("runs").exists()


def test_a_signed_address_trains_and_its_signature_is_written_nowhere(minio, proxy, capsys):
    bucket = minio.bucket(shards.write_tars("data", "train", shards.noisy(60), 60))
    signed = minio.client.generate_presigned_url("get_object", {"Bucket": bucket, "Key": "train-000.tar"})
    signature = signed.partition("Signature=")[2].partition("&")[0]
    assert main(["--data", signed, *QUICK, "--output", "run"]) == 0
    assert jobs.load("run/last.pt")["settings"]["data"] == signed.partition("?")[0]
    assert main(["--data", signed.replace("train-000", "other"), *QUICK]) == 2
    written = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert signature and not any(signature.encode() in x for x in [*written, "".join(capsys.readouterr()).encode()])


def test_a_web_server_without_ranges_serves_patterns_and_packs(proxy):
    shards.write_tars("www", "train", samples := shards.noisy(40), 10)
    assert main(["pack", str(pictures.data_set(Path("data"))), "www/pack"]) == 0
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=os.path.abspath("www"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        try:
            train = pictures.opened(data=f"{root}/train-{{000..002}}.tar", hold_out=0).train
            assert [train.read(row)[1] for row in range(len(train))] == [label for _, label in samples[:30]]
            pictures.assert_right(pictures.opened(data=f"{root}/pack"), 24, 9)
            with pytest.raises(InputError, match="a web server cannot be listed"):
                pictures.opened(data=f"{root}/nothing")
        finally:
            server.shutdown()


def test_weights_come_from_the_hub(proxy):
    from hvdtrain.models import weights

    expected, _ = weights.read(needs.resnet18_weights())
    tensors, _ = weights.read("hf://timm/resnet18.a1_in1k/model.safetensors")
    assert tensors.keys() == expected.keys() and all(tensors[name].equal(expected[name]) for name in expected)


def test_a_factory_that_remote_weights_name_is_not_imported(minio, proxy, capsys):
    Path("own_net.py").write_text("from hvdtrain.models.small_cnn import small_cnn as make")
    data = ["--data", str(pictures.data_set(Path("data")))]
    assert main([*data, *QUICK, "--arch", "own_net:make", "--output", "run"]) == 0
    address = f"s3://{minio.bucket('run')}"
    for words in (["eval", "--weights", f"{address}/best.pt"], ["--output", address]):
        assert main([*words, *data]) == 2
        assert "so nothing was imported" in capsys.readouterr().err
        assert main([*words, *data, "--arch", "own_net:make"]) == 0
    assert main(["eval", address, "--arch", "own_net:make"]) == 2  # and not a score on the demo's images
    assert "is remote. Give --data or --val-dir" in capsys.readouterr().err
