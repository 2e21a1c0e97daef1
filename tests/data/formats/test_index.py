import errno
import fcntl
import os
import pickle
import time
import types
from pathlib import Path

import pytest

from hvdtrain.data.formats import changes, image_files, index_cache
from tests.support.pictures import class_folders, opened, seen, write


@pytest.fixture
def scans(monkeypatch, tmp_path):
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))
    made, scan = [], image_files.scan
    monkeypatch.setattr(image_files, "scan", lambda root: made.append(root) or scan(root))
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


@pytest.mark.parametrize("is_bucket", [False, True])
def test_a_folder_whose_time_stamp_never_changes_is_listed_again(scans, monkeypatch, is_bucket):
    """A small set always is, and on a mounted bucket any."""
    monkeypatch.setattr(changes, "stamp", lambda path: [0, 0, 0])
    monkeypatch.setattr(changes, "MOST_LISTED_AGAIN", 0 if is_bucket else 100)
    mounts = [
        types.SimpleNamespace(mountpoint=at, fstype=kind) for at, kind in (("/", "ext4"), (os.getcwd(), "fuse.gcsfuse"))
    ]
    monkeypatch.setattr(changes.psutil, "disk_partitions", lambda all: mounts[: 1 + is_bucket])
    class_folders(Path("d"))
    assert (size(), size(), len(scans)) == (12, 12, 1)
    write("d", {"red/new.jpg": "red"})
    assert size() == 13


def test_an_index_that_another_host_has_used_is_neither_replaced_nor_pruned(scans, monkeypatch):
    class_folders(Path("d"))
    assert size() == 12
    (theirs,) = Path("cache").rglob("*.index")
    inode, now = theirs.stat().st_ino, time.time()
    monkeypatch.setattr(index_cache.socket, "gethostname", lambda: "another")
    for days, is_kept in ((0, True), (30, True), (100, False)):
        monkeypatch.setattr(index_cache.time, "time", lambda days=days: now + days * 24 * 3600)
        write("d", {f"red/{days}.jpg": "red"})
        size()
        assert (theirs.exists() and theirs.stat().st_ino == inode) == is_kept
    assert len(list(Path("cache").rglob("*.index"))) == 1


def test_a_loader_finds_an_index_that_has_left_the_cache(scans):
    data = opened(data=class_folders(Path("d")), hold_out=0)
    next(Path("cache").rglob("*.index")).unlink()
    assert pickle.loads(pickle.dumps(data.train)).targets().tolist() == data.train.targets().tolist()


def test_a_cache_without_locks_still_serves(scans, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    class_folders(Path("d"))
    assert size() == 12
