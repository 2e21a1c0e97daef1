"""Manages a run's folder on rank 0: its lock, its config.yaml and status.json, and writing checkpoints."""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hvdtrain import checkpoint
from hvdtrain.checkpoint import Checkpoint
from hvdtrain.cluster import launcher
from hvdtrain.config import TrainConfig, yaml_file
from hvdtrain.config.schema import about, given
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.plan.steps import Progress
from hvdtrain.reporting.profile import TRACE
from hvdtrain.reporting.records import METRICS, STARTS, STATUS
from hvdtrain.run import epoch_files, run_files, snapshots
from hvdtrain.run.run_files import CHECKPOINTS, CONFIG, RECORDS, RunFiles
from hvdtrain.storage.folder_lease import FolderLease
from hvdtrain.storage.lease import Lost
from hvdtrain.system import files, heartbeat
from hvdtrain.system.address import Address
from hvdtrain.system.notices import Notices
from hvdtrain.system.terminal import say

_ended_runs = 0  # how many runs without --output this process has ended


def next_default_path() -> None:
    """Moves on to the next default folder name, so that each run of a script that trains several has its own."""
    global _ended_runs
    _ended_runs += 1


def default_path(arch: str, group: str, resumes: TrainConfig | None = None, *, claims: bool = True) -> Path:
    """Names the folder of a run without --output. Given the run's config, a job restarted by Slurm gets the same."""
    job = launcher.job_name() if resumes else None
    which = job or time.strftime("%Y%m%d-%H%M%S")
    if job and _ended_runs:
        which += f"-{_ended_runs + 1}"
    path = first = Path("runs", re.sub(r"[^\w.]+", "-", f"{arch}-{which}{group}"))
    if job and resumes:
        return _claimed(path, resumes, claims) if job.startswith("slurm") else path
    attempt = 1
    while os.path.lexists(path):
        attempt += 1
        path = first.with_name(f"{first.name}-{attempt}")
    return path


def new_default_folder(arch: str, group: str) -> Path:
    """Makes the folder at once, so that two commands that end in the same second get one each."""
    while True:
        path = default_path(arch, group)
        with files.writing(path):
            path.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                return path


def _claimed(path: Path, config: TrainConfig, claims: bool) -> Path:
    """Tells apart the runs of one Slurm allocation, which share its job id, by their program and their settings.

    The first run gets the plain name, and each other one a hash after it. The step's number would not do, since it
    changes when a step is tried again.
    """
    chosen = {
        name: value
        for name, value in given(config).items()
        if about(name).resume != "free" and about(name).group != "output"
    }
    mark = hashlib.sha256(json.dumps([os.path.basename(sys.argv[0]), chosen], sort_keys=True).encode()).hexdigest()[:8]
    claim = path.with_name(f".{path.name}.claim")
    with contextlib.suppress(OSError):  # a folder that cannot be written is reported later
        if claims:
            path.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                claim.symlink_to(mark)  # which is made with its content in one go, also on NFS
        if os.readlink(claim) != mark:
            return path.with_name(f"{path.name}-{mark}")
    return path


def status_of(state: str, exit_code: int | None, progress: Progress, message: str) -> dict[str, Any]:
    return {"state": state, "exit_code": exit_code, "step": progress.step, "epoch": progress.epoch, "message": message}


class RunFolder:
    """A run's folder on a disk. Nothing is created before `begin`, so a mistyped flag leaves no empty run behind."""

    def __init__(self, path: Path, *, shown: Address | None = None, lock_patience: float = 0) -> None:
        self.path = path
        self.shown: Path | Address = shown or path  # as --output names it
        self._patience = lock_patience
        self._lock, self._files = FolderLease(path, self.shown), RunFiles(path, self.shown)
        self._is_new = False  # `latest` has found no checkpoint
        self._saved_step: int | None = None  # of the checkpoint that it has found
        self._damaged: list[Path] = []  # the checkpoints that `latest` has passed over
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    @contextlib.contextmanager
    def disk_errors(self, kind: type[HvdtrainError] = HvdtrainError) -> Iterator[None]:
        """Turns an OSError inside the block into a message that names the folder and a remedy."""
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Free some space" if full else "Make it a writable folder"
            if error.errno in (errno.ENOSYS, errno.EOPNOTSUPP):  # as on Mountpoint for S3
                remedy = "Mount a file system that can rename and append to files"
            raise kind(
                f"Cannot write to {self.path}: {error.strerror or error}. {remedy} and run the same command "
                "again, or choose another --output. Earlier checkpoints are unharmed."
            ) from None

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Checks that this job still owns the folder before the block writes to it, and explains any disk error."""
        with self.disk_errors():
            self._lock.confirm()
            yield

    @property
    def is_held(self) -> bool:
        return self._lock.is_held

    def _exists(self) -> bool:
        return self.path.is_dir()

    def publish(self) -> None:
        """Uploads the logs and the status now, if --output is an address. A folder on a disk needs nothing."""

    @heartbeat.doing("working", "reading the checkpoint")
    def latest(self, notices: Notices) -> Checkpoint | None:
        """Locks the folder if it exists, and returns its newest undamaged checkpoint, or None for a new run."""
        self._is_new = True
        if not self._exists():
            return None
        self._take_lock()
        self._files.require_regular()
        try:
            saved, source = checkpoint.read_latest(self.path)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from None
        if not (saved and source):
            self._files.require_room_for_a_new_run()
            return None
        self._is_new, self._saved_step = False, saved["step"]
        self._damaged = [self.path / name for name in CHECKPOINTS[: CHECKPOINTS.index(source.name)]]
        if self._damaged:
            problem = "damaged" if self._damaged[0].exists() else "missing"
            notices.add(
                f"{self.shown / checkpoint.LAST} is {problem}; resuming from {source.name}, at step {saved['step']}."
            )
        return saved

    def _create(self, config: TrainConfig) -> None:
        with self.disk_errors(InputError):
            self.path.mkdir(parents=True, exist_ok=True)
        self._take_lock()
        self._files.require_regular()
        self._files.require_no_inputs(config)

    def _take_lock(self) -> None:
        if not self.is_held:
            with self.disk_errors(InputError):
                self._lock.take(self._patience)

    def begin(self, config: TrainConfig, unknown: Collection[str] = ()) -> None:
        """Makes the folder ready for training. Whatever the run would overwrite and cannot make again is kept."""
        self._create(config)
        with self.disk_errors(InputError):
            self._lock.check()
            if self._is_new:
                self._make_room()
            elif self._saved_step is not None:
                self._prepare_to_resume(self._saved_step)
            checkpoint.remove_drafts(self.path)
            for name in (CONFIG, *RECORDS):
                files.remove_drafts(self.path / name)
            self._unshare_logs()
            if config.profile and self._files.present([TRACE]):
                self._keep_copy(TRACE, self._unused_name(f"{TRACE}.orig"))
            self._write_config(yaml_file.dump(config, unknown))

    def begin_scoring(self, config: TrainConfig) -> Path:
        """Makes the folder ready for `eval`, and returns where its tables go. A training run's own tables stay."""
        self._create(config)
        with self.disk_errors(InputError):
            self._files.require_room_for_scores()
            self._unshare_logs()
            return self.path / self._unused_name("eval") if self._files.has_training() else self.path

    def describe(self, config: TrainConfig) -> None:
        """Writes config.yaml into a folder that holds the runs of --folds, and has no training of its own."""
        with self.writing():
            self._is_new = False
            self._write_config(yaml_file.dump(config))

    def _make_room(self) -> None:
        """Sets aside a folder's earlier records for a new run, and refuses if another job has just saved there."""
        if self._files.present(CHECKPOINTS):
            raise InputError(
                f"Another job has saved a run in {self.shown} while this one was starting. "
                "Choose another --output, or run the command again to resume that run."
            )
        self._files.require_room_for_a_new_run()
        if self._has(f"fold-0/{STATUS}"):
            raise InputError(f"{self.shown} holds the runs of --folds. Give that again, or choose another --output.")
        outdated = self._files.present(run_files.TABLES)  # they describe another model
        if self._files.has_training():
            outdated += self._files.present(run_files.DASHBOARD_IDS)
            self._keep_records(self._files.present([CONFIG, *run_files.DASHBOARD_IDS, *RECORDS]))
        else:
            self._keep_records(outdated)  # an `eval`'s lines stay in metrics.jsonl
        for name in outdated:
            (self.path / name).unlink()

    def _prepare_to_resume(self, step: int) -> None:
        """Keeps copies of what a resume would lose: damaged checkpoints, and logs that go far beyond the good one."""
        is_behind = bool(self._damaged) or self._files.last_saved_step() > step
        if (is_behind or not self._files.has_training()) and self._files.present(RECORDS):
            self._keep_records(self._files.present([CONFIG, *RECORDS]))
        # Left in place, a damaged last.pt would replace the good previous.pt at the next save.
        for path in filter(Path.exists, self._damaged):
            path.rename(self.path / self._unused_name(f"{path.stem}.damaged"))

    def _keep_records(self, names: list[str]) -> None:
        if names:
            folder = self._unused_name("earlier")
            (self.path / folder).mkdir()
            for name in names:
                self._keep_copy(name, f"{folder}/{name}")
            say(f"The records that {self.shown} held are kept in {self.shown / folder}.")

    def _keep_copy(self, name: str, copy: str) -> None:
        if (self.path / name).exists():  # and not a link that leads nowhere
            shutil.copyfile(self.path / name, self.path / copy)
            files.keep_permissions(self.path / copy, self.path / name)
            files.sync(self.path / copy)

    def _unused_name(self, name: str) -> str:
        """Returns `name`, or else the first of `name-2`, `name-3` and so on that the folder does not have."""
        stem, suffix = os.path.splitext(name)
        numbered = (f"{stem}-{number}{suffix}" for number in itertools.count(2))
        return next(one for one in itertools.chain([name], numbered) if not self._has(one))

    def _has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def _unshare_logs(self) -> None:
        """Replaces logs that are links by copies, so that appending to them cannot change another folder's logs."""
        for path in (self.path / METRICS, self.path / STARTS):
            if path.exists() and (path.is_symlink() or path.stat().st_nlink > 1):
                with path.open("rb") as shared, files.replacing(path) as own:
                    shutil.copyfileobj(shared, own)

    def _write_config(self, text: str) -> None:
        path = self.path / CONFIG
        if path.exists() and path.read_bytes() != text.encode(errors="backslashreplace"):
            is_this_runs = not self._is_new or self._files.has_training()
            if not (is_this_runs and self._files.has_generated_config()):
                self._keep_copy(CONFIG, self._unused_name(f"{CONFIG}.orig"))
        files.write_text(path, text)

    def status(self) -> dict[str, Any]:
        return self._files.status()

    def set_status(self, state: str, exit_code: int | None, progress: Progress, message: str = "") -> None:
        status = status_of(state, exit_code, progress, message)
        with contextlib.suppress(OSError, Lost):  # these are reported by the write that matters
            self._lock.confirm()
            files.write_text(self.path / STATUS, json.dumps(status, indent=2) + "\n")

    def save(self, snapshot: Checkpoint, *, is_best: bool) -> None:
        """Starts writing a checkpoint in the background. The snapshot must not change afterwards."""
        self.finish_saving()
        self._writing = self._writer.submit(self._write, snapshot, is_best)

    def _write(self, snapshot: Checkpoint, is_best: bool) -> None:
        snapshots.make_contiguous(snapshot)
        with self.writing():
            if (self.path / METRICS).exists():  # a checkpoint must never be ahead of the log
                files.sync(self.path / METRICS)
            checkpoint.write(self.path, snapshot, is_best=is_best)
        if (pattern := snapshot["settings"].get("checkpoint_format")) and snapshot["step"] and not snapshot["consumed"]:
            try:
                epoch_files.write(pattern, snapshot)
            except (OSError, RuntimeError) as error:
                raise HvdtrainError(
                    f"Cannot write {pattern} ({error}). Fix that, and run the same command again."
                ) from None

    @heartbeat.doing("working", "saving a checkpoint")
    def finish_saving(self, *, wait: bool = True) -> None:
        """Waits for the checkpoint that is being written, and raises its error if that has failed.

        Without `wait`, it only looks whether the writing has ended.
        """
        if self._writing and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    @heartbeat.doing("working", "saving a checkpoint")
    def close(self) -> None:
        self._writer.shutdown()
        self._lock.close()
