"""torchvision's real download code, pointed at small files on a loopback server."""

import functools
import gzip
import hashlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from torchvision import datasets

from hvdtrain import InputError, TrainConfig
from hvdtrain.config.schema import part
from hvdtrain.data.discovery.layout import DataSettings
from hvdtrain.data.layouts.detect import detect
from hvdtrain.storage.access import Storage
from tests.support import pictures
from tests.support.pictures import COLOURS, opened, seen


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves the folder `mirror`. Yields its address, and the paths that were asked for."""
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "mirror")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/", asked
        server.shutdown()


@pytest.mark.parametrize(("name", "kind"), [("mnist", datasets.MNIST), ("FashionMNIST", datasets.FashionMNIST)])
def test_mnist_is_downloaded_once_however_many_ask(mirror, monkeypatch, name, kind):
    address, asked = mirror
    files = sorted(pictures.idx_folder(Path("mirror")).iterdir())
    monkeypatch.setattr(kind, "mirrors", [address])
    monkeypatch.setattr(kind, "resources", [(path.name, md5(path.read_bytes())) for path in files])
    data = opened(data=name)
    assert (len(data.train), len(data.val), data.val.targets().tolist()) == (24, 9, [0, 1, 2] * 3)
    assert data.classes == ["0", "1", "2"]
    asked.clear()
    with ThreadPoolExecutor(3) as pool:
        assert [len(again.val) for again in pool.map(lambda _: opened(data=name), range(3))] == [9] * 3
    assert not asked


@pytest.mark.parametrize(("name", "kind"), [("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100)])
def test_cifar_by_name_and_a_changed_pickle_is_not_opened(mirror, monkeypatch, name, kind):
    planes = np.repeat(np.array(list(COLOURS.values()), np.uint8), 1024, axis=1)
    batch, meta = pickle.dumps({"data": planes, "labels": [0, 1, 2]}), pickle.dumps({"names": list(COLOURS)})
    archive = gzip.compress(pictures.tar({f"{kind.base_folder}/batch": batch, f"{kind.base_folder}/meta": meta}))
    pictures.write("mirror", {"c.tar.gz": archive})
    published = {
        "url": f"{mirror[0]}c.tar.gz",
        "tgz_md5": md5(archive),
        "train_list": [["batch", md5(batch)]] * 2,
        "test_list": [["batch", md5(batch)]],
        "meta": {"filename": "meta", "key": "names", "md5": md5(meta)},
    }
    for attribute, value in published.items():
        monkeypatch.setattr(kind, attribute, value)
    assert seen(opened(data=name, image_size=32, resize_size=32), "train") == [(c, c) for c in COLOURS] * 2
    assert detect(part(TrainConfig(data=name), DataSettings), Storage()).pixels.array_shape == (32, 32)
    next(Path("cache").rglob("batch")).write_bytes(pickle.dumps("something else"))
    with pytest.raises(InputError, match="is damaged"):
        opened(data=name)


def test_imagenette_by_name_after_a_failed_download(mirror, monkeypatch):
    synsets = {"n01440764": "blue", "n02102040": "red"}
    images = {
        f"imagenette2-320/{s}/{n}/a.JPEG": pictures.coloured(c) for s in ("train", "val") for n, c in synsets.items()
    }
    archive = gzip.compress(pictures.tar(images))
    monkeypatch.setitem(datasets.Imagenette._ARCHIVES, "320px", (f"{mirror[0]}imagenette2-320.tgz", md5(archive)))
    with pytest.raises(InputError, match="imagenette could not be downloaded"):
        opened(data="imagenette")
    pictures.write("mirror", {"imagenette2-320.tgz": archive})
    assert seen(opened(data="imagenette"), "val") == [(colour, synset) for synset, colour in synsets.items()]


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError, match=r"Did you mean cifar10\?"):
        opened(data="cifr10")
