"""Runs one trial of a search: starts its workers where Ray has placed it, and reports each epoch that they save."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray import tune

from hvdtrain import checkpoint
from hvdtrain.cluster.ending import Failure
from hvdtrain.config.schema import TrainConfig, about, given
from hvdtrain.errors import InputError
from hvdtrain.plan.steps import Progress
from hvdtrain.run.best import criterion
from hvdtrain.run.folder import RunFolder
from hvdtrain.system import files
from hvdtrain.tuning import epochs
from hvdtrain.tuning.workers import started

_LOOK_EVERY = 0.25


@dataclass(frozen=True)
class Search:
    """What all trials of one search share: the base config, the training function, the folders and the resources."""

    config: TrainConfig
    train: Callable[..., Any] | None
    folder: Path
    ray_folder: Path  # Ray's own results, for this call of `tune` only
    working_folder: Path
    workers: int
    bundle: dict[str, float]  # one worker's resources


def run_trial(search: Search, sampled: dict[str, Any]) -> None:
    """Trains one trial. If it fails with an error that a restart cannot mend, Ray's retries only raise that again."""
    own = {name: value for name, value in sampled.items() if name not in TrainConfig.model_fields}
    config = search.config.replace(**{name: value for name, value in sampled.items() if name not in own})
    folder = search.folder / _name(config, sampled)
    config = config.replace(output=folder, checkpoint_format=epochs.pattern(folder))
    failed = search.ray_folder / f"{folder.name}.failed"
    if not failed.exists():
        failure = _train(search, config, own, _Reports(folder, config))
        if not failure:
            return
        failure.show()
        files.write_text(failed, json.dumps([failure.message, failure.exit_code]))
    raise Failure(*json.loads(failed.read_text())).as_error()


def _name(config: TrainConfig, sampled: dict[str, Any]) -> str:
    """Returns a trial's folder name, from its number and a hash of its settings, so that a resumed search finds it."""
    number = tune.get_context().get_trial_id().rpartition("_")[2]
    defining = {
        name: value
        for name, value in given(config).items()
        if about(name).resume != "free" and about(name).group != "output" and name != "epochs"
    }
    text = json.dumps(
        [defining, sampled], sort_keys=True, default=lambda x: getattr(x, "__qualname__", None) or repr(x)
    )
    return f"trial-{int(number):03}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _train(search: Search, config: TrainConfig, own: dict[str, Any], reports: "_Reports") -> Failure | None:
    reports.send()  # the epochs of an earlier search, which may be enough for ASHA to stop this trial again
    with started(search.workers, search.bundle, search.working_folder) as workers:
        running = [worker.train.remote(search.train, config, own) for worker in workers]
        while running:
            ended, running = ray.wait(running, timeout=_LOOK_EVERY)
            if failure := next(filter(None, ray.get(ended)), None):
                return failure
            reports.send()
    reports.send(is_over=True)
    if not reports.last:
        advice = "Validate in each epoch, or log it from your Loop, and train with the config that you are given."
        return Failure(f"The trial ended without a value for {criterion(config)[0]}. {advice}", InputError.exit_code)
    return None


class _Reports:
    """Watches a trial's run folder, and reports each new epoch's score and checkpoint to Ray Tune."""

    def __init__(self, folder: Path, config: TrainConfig) -> None:
        self._folder, self._criterion = folder, criterion(config)
        self._seen: object = None
        self.last = 0
        if reported := tune.get_checkpoint():  # Ray has restarted the trial
            self.last = reported.get_metadata()["epoch"]

    def send(self, *, is_over: bool = False) -> None:
        """Reports each new epoch to Ray once its checkpoint is written, or if an earlier search has deleted that."""
        saved = sorted(self._folder.glob("[!.]*.pt"))  # hidden ones are being written
        marks = [(path, path.stat().st_mtime_ns) for path in saved]
        if marks == self._seen and not is_over:  # a long run's records are not worth reading four times a second
            return
        self._seen, scored = marks, epochs.scored(self._folder, *self._criterion)
        for epoch in (epoch for epoch in scored if epoch.number > self.last):
            path = epochs.file_of(self._folder, epoch)
            if is_over and epoch is scored[-1] and not path.exists():  # the job was killed between the two files
                path = self._folder / checkpoint.LAST
            is_saved = path.exists() and (epoch.is_whole or is_over)
            if not is_saved and epoch is scored[-1]:
                return
            self.last = epoch.number
            if is_saved:  # only the newest stays, for a resumed search to report. Ray has its own copy
                for earlier in range(epoch.number):
                    Path(epochs.pattern(self._folder).format(epoch=earlier)).unlink(missing_ok=True)
            with _as_checkpoint(path, epoch.number) if is_saved else contextlib.nullcontext() as kept:
                try:
                    tune.report(epoch.values | {"output": str(self._folder), "replayed": not kept}, checkpoint=kept)
                except SystemExit:  # Ray ends a trial this way, and does not wait long
                    self._mark_stopped()
                    raise

    def _mark_stopped(self) -> None:
        folder = RunFolder(self._folder)
        if folder.status().get("state") == "running" and (scored := epochs.scored(self._folder, *self._criterion)):
            progress = Progress(scored[-1].number, 0, scored[-1].values["step"])
            folder.set_status("stopped", None, progress, "Ray Tune stopped this trial.")


@contextlib.contextmanager
def _as_checkpoint(path: Path, epoch: int) -> Iterator[Any]:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".report") as folder:
        try:
            os.link(path, Path(folder, checkpoint.LAST))
        except OSError:
            shutil.copy(path, Path(folder, checkpoint.LAST))
        kept = tune.Checkpoint.from_directory(folder)
        kept.set_metadata({"epoch": epoch})
        yield kept
