"""Keeps a run's folder in a bucket. Rank 0 works in a folder on its own disk, and uploads what changes there."""

import contextlib
import shutil
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from hvdtrain import checkpoint
from hvdtrain.checkpoint import Checkpoint
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.plan.steps import Progress
from hvdtrain.reporting.records import STATUS
from hvdtrain.run.folder import RunFolder
from hvdtrain.run.run_files import ALL_BUT_CHECKPOINTS
from hvdtrain.storage import lease, retries
from hvdtrain.storage.cache import key_of
from hvdtrain.storage.folder_lease import LEASE, LOCK
from hvdtrain.storage.store import Object, Store
from hvdtrain.storage.stores import locate_output
from hvdtrain.system import files, heartbeat
from hvdtrain.system.address import Address, is_address
from hvdtrain.system.notices import Notices
from hvdtrain.system.resources import cache_folder
from hvdtrain.system.terminal import note

_LOG_SECONDS, _LAST_WORDS_SECONDS = 60.0, 15.0
_CHECKPOINTS = (checkpoint.BEST, checkpoint.LAST)  # in the order of their upload
_OF_CHECKPOINTS = (".pt", ".damaged")
_LOCAL_ONLY = (LOCK, LEASE, "wandb")  # an offline W&B run is synced from there


def download_run(store: Store, folder: str, into: Path) -> list[str]:
    """Downloads each object that a run would continue or overwrite, and returns their names."""
    found = []
    for name in (*ALL_BUT_CHECKPOINTS, *_CHECKPOINTS):
        if listed := store.stat(f"{folder}/{name}".lstrip("/")):
            store.download(listed, into / name)
            found.append(name)
    return found


def _is_later_in_the_run(first: Path, second: Path) -> bool:
    """Tells whether the first file is an undamaged checkpoint of the second one's run, and from a later step."""
    try:
        one, other = (torch.load(path, map_location="cpu", weights_only=True, mmap=True) for path in (first, second))
        if one["step"] <= other["step"] or one["fingerprints"] != other["fingerprints"]:
            return False
        with zipfile.ZipFile(first) as archive:
            return archive.testzip() is None
    except Exception:  # The resume deals with a file that is missing or is no checkpoint.
        return False


class BucketFolder(RunFolder):
    """A run's folder at an s3://, gs:// or az:// address. Files that an earlier job left on this disk are not used.

    The bucket is trusted only as far as it is seen to hold the run: what vanishes from it is uploaded again, and
    checkpoints that it may lack are never deleted here.
    """

    def __init__(self, address: Address, *, lock_patience: float = 0) -> None:
        self._store, self._folder = locate_output(address)
        super().__init__(cache_folder("runs") / key_of(address), shown=address, lock_patience=lock_patience)
        self._lease = lease.Lease(self._store, self._folder)
        self._uploaded: dict[str, tuple[int, ...]] = {}  # each file's stamp
        self._in_bucket: dict[str, Object | None] = {}  # the checkpoints as we have last seen them, if that is known
        self._is_current = False  # until then, the files here may be older than the bucket's and must not replace them
        self._losses = 0  # of the lease, up to which everything has been uploaded again
        self._uploading, self._closing = threading.Lock(), threading.Event()
        self._threads: list[threading.Thread] = []
        self._failure: HvdtrainError | None = None

    def _key(self, name: str) -> str:
        return f"{self._folder}/{name}".lstrip("/")

    def _exists(self) -> bool:
        return next(self._store.list(self._folder), None) is not None

    def _has(self, name: str) -> bool:
        key = self._key(name)
        return super()._has(name) or bool(self._store.stat(key) or next(self._store.list(key), None))

    def _keep_copy(self, name: str, copy: str) -> None:
        """Keeps a copy of a file and uploads it at once, since the original is overwritten next."""
        super()._keep_copy(name, copy)
        with self._uploading:
            self._upload(copy)

    def _take_lock(self) -> None:
        if self.is_held:
            return
        with self.disk_errors(InputError):
            self.path.mkdir(exist_ok=True)
        super()._take_lock()
        self._lease.take(self._patience)
        for task, seconds in ((self._lease.renew, lease.RENEW_SECONDS), (self._upload_logs, _LOG_SECONDS)):
            self._threads.append(threading.Thread(target=self._every, args=(seconds, task), daemon=True))
        self._threads[0].start()
        with self.disk_errors(InputError):
            if self._missing_checkpoints():
                self._rescue(f"{self.shown} lacks checkpoints that an earlier job wrote")
            self._clear()
            self._uploaded = {name: self._stamp(name) for name in download_run(self._store, self._folder, self.path)}
        self._in_bucket = {name: self._store.stat(self._key(name)) for name in _CHECKPOINTS}
        self._is_current = True
        self._threads[1].start()

    def latest(self, notices: Notices) -> Checkpoint | None:
        if self._exists():
            self._take_lock()
            self._catch_up_with_best(notices)
        return super().latest(notices)

    @heartbeat.doing("working", "reading the checkpoint")
    def _catch_up_with_best(self, notices: Notices) -> None:
        """Makes best.pt the checkpoint to resume from, if a job was killed between its upload and that of last.pt.

        From the older last.pt the run might not reach that score again, and would then report another for best.pt.
        """
        best, last = self.path / checkpoint.BEST, self.path / checkpoint.LAST
        has_ended_in_order = bool(self._files.last_saved_step())
        if not has_ended_in_order and _is_later_in_the_run(best, last):
            with self.disk_errors(InputError), best.open("rb") as newer, files.replacing(last) as copy:
                shutil.copyfileobj(newer, copy)
            notices.add(f"{self.shown / checkpoint.BEST} is newer than {checkpoint.LAST}, so the run resumes from it.")

    def _missing_checkpoints(self) -> list[str]:
        """Returns the checkpoints that are on this disk, and not in the bucket."""
        return [name for name in _CHECKPOINTS if (self.path / name).exists() and not self._store.stat(self._key(name))]

    def _rescue(self, cause: str) -> None:
        """Moves the run's files to a folder that no later job empties, and says where that is."""
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=cache_folder("rescued-runs")))
        for path in self._own_files():
            shutil.move(path, folder)
        note(f"{cause}. They are kept in {folder}. To resume that run, give this folder as --output.")

    def _own_files(self) -> list[Path]:
        return [path for path in self.path.iterdir() if path.name not in _LOCAL_ONLY]

    def _clear(self) -> None:
        for path in self._own_files():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _every(self, seconds: float, task: Callable[[], None]) -> None:
        """Repeats a background task until the folder is closed. If the store is down, the task is tried again later."""
        while not self._closing.wait(seconds):
            try:
                with retries.time_limit(lease.RENEW_SECONDS):
                    task()
            except lease.Lost as error:
                self._failure = error
                return
            except (HvdtrainError, OSError):
                continue

    def _stamp(self, name: str) -> tuple[int, ...]:
        status = (self.path / name).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _is_saved(self) -> bool:
        return self._uploaded.get(checkpoint.LAST) == self._stamp(checkpoint.LAST)

    def _upload(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if (stamp := self._stamp(name)) != self._uploaded.get(name):
                path = self.path / name
                self._require_ours()
                self._in_bucket.pop(name, None)  # an upload that seems to fail may have arrived
                self._store.put(self._key(name), path if name in _CHECKPOINTS else path.read_bytes())  # a log grows
                self._uploaded[name] = stamp
                if name in _CHECKPOINTS:
                    self._in_bucket[name] = self._store.stat(self._key(name))

    def _require_ours(self) -> None:
        """Raises `Lost` if another job has taken over, or if the lease has vanished and another run lies here now."""
        self._lease.check()
        if self._losses != self._lease.losses:
            self._look_for(_CHECKPOINTS)
            self._losses, self._uploaded = self._lease.losses, dict.fromkeys(self._uploaded, ())

    def _look_for(self, names: Iterable[str]) -> None:
        """Marks files that have vanished from the bucket for another upload, and refuses a stranger's checkpoint."""
        for name in names:
            found = self._store.stat(self._key(name))
            if not found and name in self._uploaded:
                self._uploaded[name] = ()
            elif found and found != self._in_bucket.get(name, found):
                raise lease.Lost(
                    f"{self.shown / name} has been replaced, so this job writes there no more. "
                    "Give each run its own --output."
                )

    def _upload_logs(self) -> None:
        """Uploads the records that have changed. status.json goes last, so whoever reads `finished` finds the rest."""
        with self._uploading:
            self._require_ours()
            paths = [x for pattern in ("*", "tensorboard/*", "eval*/*", "earlier*/*") for x in self.path.glob(pattern)]
            names = [
                str(x.relative_to(self.path))
                for x in paths
                if x.is_file() and x.name[0] != "." and x.suffix not in _OF_CHECKPOINTS
            ]
            for name in sorted(names, key=STATUS.__eq__):
                self._upload(name)

    def _write(self, snapshot: Checkpoint, is_best: bool) -> None:
        super()._write(snapshot, is_best)
        self._upload_all()

    def _upload_all(self) -> None:
        """Uploads whatever the bucket lacks. last.pt goes last, since it is what a resume starts from."""
        self._look_for(_CHECKPOINTS)
        self._upload_logs()
        for name in _CHECKPOINTS:
            self._upload(name)

    def set_status(self, state: str, exit_code: int | None, progress: Progress, message: str = "") -> None:
        super().set_status(state, exit_code, progress, message)
        if state != "finished":  # which waits for the last records. After the others, a launcher may kill rank 0
            self.publish()

    def publish(self) -> None:
        if self._is_current:
            with contextlib.suppress(HvdtrainError), retries.time_limit(lease.RENEW_SECONDS):
                self._upload_logs()

    def finish_saving(self, *, wait: bool = True) -> None:
        if self._failure:
            raise self._failure
        super().finish_saving(wait=wait)

    @heartbeat.doing("working", "uploading the run")
    def close(self) -> None:
        self._writer.shutdown()
        self._closing.set()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        try:
            with retries.time_limit(_LAST_WORDS_SECONDS):
                if self._is_current:
                    self._leave_in_bucket()
                if self._threads:
                    with contextlib.suppress(HvdtrainError):  # the lease then runs out by itself
                        self._lease.release()
        finally:
            self._threads, self._is_current = [], False
            super().close()

    def _leave_in_bucket(self) -> None:
        """Uploads the rest and empties the local folder. Checkpoints that the bucket does not get are rescued."""
        try:
            if self._failure:
                raise self._failure
            self._look_for(list(self._uploaded))
            self._upload_all()
        except HvdtrainError as error:
            is_lost = isinstance(error, lease.Lost)
            if (self.path / checkpoint.LAST).exists() and (is_lost or not self._is_saved()):
                self._rescue(f"{self.shown} lacks this job's last checkpoints")
            elif not is_lost:
                note(f"The last records are only in {self.path}. {error}")
        else:
            self._clear()


def run_folder(output: str | Path, lock_patience: float = 0) -> RunFolder:
    if is_address(output):
        return BucketFolder(Address(output), lock_patience=lock_patience)
    return RunFolder(Path(output), lock_patience=lock_patience)
