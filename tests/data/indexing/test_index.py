import os
import pickle
from pathlib import Path

import pytest

from hvdtrain.data.indexing import folders
from tests.support.pictures import class_folders, opened, seen, write


@pytest.fixture
def scans(monkeypatch, tmp_path):
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))
    made, scan = [], folders.scan
    monkeypatch.setattr(folders, "scan", lambda root: made.append(root) or scan(root))
    return made


def age(root, seconds=100):
    for path in (Path(root), *Path(root).rglob("*")):
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


def size(**settings):
    return len(opened(data="d", hold_out=0, **settings).train)


@pytest.mark.parametrize(
    ("change", "images"),
    [
        (lambda: write("d", {"red/deep/new.jpg": "red"}), 14),
        (lambda: write("d", {"amber/new.jpg": "red"}), 14),
        (lambda: Path("d/blue/blue0.jpg").unlink(), 12),
    ],
)
def test_the_index_is_built_once_and_again_after_a_change(scans, change, images):
    write(class_folders(Path("d")), {"red/deep/old.jpg": "red"})
    age("d")
    assert (size(), size(), len(scans)) == (13, 13, 1)
    change()
    age("d", 50)
    assert (size(), size(), len(scans)) == (images, images, 2)


def test_a_change_within_one_tick_of_the_clock_is_noticed(scans):
    before = (class_folders(Path("d")) / "red").stat()
    assert size() == 12
    write("d", {"red/new.jpg": "red"})
    os.utime("d/red", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert size() == 13


def test_an_edited_label_file_and_a_damaged_index_are_noticed(scans):
    write(".", {"d/a.jpg": "red", "d/b.jpg": "blue", "l.csv": "a.jpg,x\nb.jpg,y\n"})
    age(".")
    assert size(train_labels="l.csv") == 2
    write(".", {"l.csv": "a.jpg,y\nb.jpg,x\n"})
    age("l.csv", 50)
    for _ in range(2):
        assert seen(opened(data="d", train_labels="l.csv"), "train") == [("red", "y"), ("blue", "x")]
        for path in Path("cache").rglob("*.index"):
            path.write_bytes(path.read_bytes()[:-3])
    assert len(scans) == 3


def test_what_a_loader_is_sent_does_not_grow_with_the_images():
    few, many = (opened(data=class_folders(Path(name), count), hold_out=0) for name, count in (("a", 2), ("b", 80)))
    assert len(pickle.dumps(many.train)) == len(pickle.dumps(few.train))
