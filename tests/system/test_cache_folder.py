"""Where the cache lies, and how processes share the work of filling it."""

import errno
import fcntl
import subprocess
import sys

import pytest

from hvdtrain.errors import InputError
from hvdtrain.system import files
from hvdtrain.system.resources import cache_folder, made_once


def test_the_cache_is_in_the_users_cache_folder_unless_one_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("HVDTRAIN_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert cache_folder("data") == tmp_path / "home/.cache/hvdtrain/data"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder("data") == tmp_path / "xdg/hvdtrain/data"
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "named"))
    assert cache_folder("data") == tmp_path / "named/data"


def test_a_home_that_cannot_hold_the_cache_is_refused_with_the_variable_to_set(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    for name in ("HVDTRAIN_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(InputError, match=r"file/\.cache/hvdtrain\. Set HVDTRAIN_CACHE"):
        cache_folder("data")


def test_without_flock_a_folder_is_still_made_and_a_faster_process_wins(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def fill(draft, name):
        draft.mkdir()
        (draft / name).touch()

    def overtaken(draft):
        fill(draft, "slow")
        made_once(tmp_path / "entry", lambda other: fill(other, "fast"))

    monkeypatch.setattr(fcntl, "flock", refuse)
    assert [path.name for path in made_once(tmp_path / "entry", overtaken).iterdir()] == ["fast"]
    assert sorted(path.name for path in tmp_path.glob("entry*")) == ["entry", "entry.lock"]


@pytest.mark.launch
def test_a_lock_keeps_others_out_until_its_process_is_killed(tmp_path):
    program = "from hvdtrain.system import files\nwith files.locked('lock'): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path, **pipes) as holder:
        holder.stdout.readline()
        with open(tmp_path / "lock") as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        holder.kill()
    with files.locked(tmp_path / "lock") as has_lock:
        assert has_lock
