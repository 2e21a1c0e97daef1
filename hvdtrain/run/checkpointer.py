"""Saves a run's state and restores it, in the same way for a first start, a resume and an elastic regrouping.

A *commit* is a snapshot that all workers have checked together. A *save* is a commit that rank 0 also writes to disk.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn

from hvdtrain import format_version
from hvdtrain.checkpoint import Checkpoint, StateDict, copied
from hvdtrain.cluster.team import Votes
from hvdtrain.config import TrainConfig
from hvdtrain.exact.exactness import Exactness
from hvdtrain.run import consistency
from hvdtrain.run.snapshots import SnapshotMemory
from hvdtrain.run.startup import Start, Worker
from hvdtrain.run.stepper import Stepper
from hvdtrain.system.notices import Notices

# An elastic job waits this many times as long as a commit has taken before the next, within these limits.
_WAIT_FOR_A_SECOND_OF_COMMITTING = 50
_SHORTEST_WAIT, _LONGEST_WAIT = 2.0, 60.0


class TrainedState(Protocol):
    """The models, optimizers and other objects that training changes. `Trainer` and `Loop` each have their own kind."""

    modules: list[nn.Module]

    def fingerprints(self) -> dict[str, str | None]:
        """Describes, by name, each thing that must be the same when the run is resumed, such as its training data."""

    def merge(self) -> None:
        """Makes buffers such as BatchNorm's statistics the same on all workers. All must call it together."""

    def snapshot(self, copy: Callable[[Any], Any]) -> Checkpoint:
        """Returns this state's keys of a checkpoint, with each large value passed through `copy`."""

    def prepare(self, saved: Checkpoint) -> None:
        """Does what must precede loading a checkpoint's weights, whose values may not have reached this worker yet."""

    def restore(self, saved: Checkpoint) -> None:
        """Loads the weights, the optimizers' states and the rest from a checkpoint."""

    def models(self, snapshot: Checkpoint) -> list[tuple[nn.Module, StateDict]]:
        """Pairs each model with its state dict in the checkpoint."""


class Checkpointer:
    """Decides when a run is saved, takes its snapshots, and restores them. All workers call its methods together."""

    def __init__(
        self, worker: Worker, start: Start, config: TrainConfig, stepper: Stepper, exactness: Exactness | None
    ) -> None:
        self._team, self._last_commit = worker.team, worker.last_commit
        self._config, self._stepper, self._exactness = config, stepper, exactness
        self._output, self._folder = start.output, start.folder
        self._weights_digest, self._is_regrouped = start.weights_digest, start.is_regrouped
        self._to_restore = start.checkpoint  # until `restore` takes it
        self._memory = SnapshotMemory()
        self._saved_step = 0
        self._saved_at = self._commit_at = time.monotonic()

    @property
    def saved_step(self) -> int:
        """The step of the newest checkpoint that has been written, or is being written."""
        return self._saved_step

    def restore(self, state: TrainedState, notices: Notices) -> Checkpoint:
        """Gives every worker the checkpoint's state, or in a new run rank 0's, and returns what was loaded.

        Horovod's broadcast_optimizer_state is not used: it takes a real step on a fresh optimizer, in which weight
        decay moves the weights.
        """
        team, cluster = self._team, self._team.cluster
        saved, self._to_restore = self._to_restore, None
        if self._exactness:
            self._exactness.require_like_workers()
        if not saved:
            saved = cluster.outline(team.each(lambda: self.snapshot(state, copied) if team.is_leader else None))
        team.each(partial(state.prepare, saved))
        if not self._is_regrouped:
            saved = cluster.fill(team.each(partial(self._with_destinations, state, saved)))
        team.each(partial(self._load, state, saved, notices))
        return saved

    def _with_destinations(self, state: TrainedState, outline: Checkpoint) -> Checkpoint:
        """Puts the models' own tensors into a checkpoint that is yet to arrive, so that no worker holds them twice."""
        consistency.require_same_run(outline["fingerprints"], state.fingerprints(), self._output)
        if self._team.is_leader or self._team.cluster.elastic:
            return outline
        for module, saved in state.models(outline):
            for name, live in module.state_dict().items():
                is_awaited = isinstance(live, Tensor) and isinstance(saved.get(name), Tensor) and saved[name].is_meta
                if is_awaited and (live.shape, live.dtype) == (saved[name].shape, saved[name].dtype):
                    saved[name] = live
        return outline

    def _load(self, state: TrainedState, saved: Checkpoint, notices: Notices) -> None:
        consistency.require_same_run(saved["fingerprints"], state.fingerprints(), self._output)
        if self._team.cluster.elastic:  # an optimizer takes over its tensors, and the job may have to go back to these
            saved = saved | {"optimizer": copied(saved["optimizer"])}
        if self._exactness and saved["exact"]:
            self._exactness.load_state_dict(saved["exact"], saved["step"], notices)
        state.restore(saved)
        self._stepper.load_state_dict(saved, notices)

    def begin(self, restored: Checkpoint) -> None:
        """Starts the timers for saving, and makes the checkpoint that the run began with its first commit."""
        self._saved_step, self._saved_at = self._stepper.progress.step, time.monotonic()
        self._commit_at = self._saved_at + _SHORTEST_WAIT
        self._keep(restored | {"settings": self._config.model_dump()}, save=self._is_regrouped)

    def votes(self) -> Votes:
        """Says whether it is time to save or to commit, without communicating. Only rank 0's clock counts."""
        if not self._folder:
            return Votes()
        with self._team.guard():
            self._folder.finish_saving(wait=False)
        now, interval = time.monotonic(), 60 * self._config.checkpoint_minutes
        return Votes(
            save=0 < interval <= now - self._saved_at,
            commit=self._team.cluster.elastic and now >= self._commit_at,
        )

    def is_save_due(self, step: int, votes: Votes) -> bool:
        """Tells whether --checkpoint-minutes or --checkpoint-every asks for a checkpoint after this step."""
        every = self._config.checkpoint_every
        return bool(votes.save or (every and step % every == 0))

    def commit(self, state: TrainedState, *, save: bool) -> None:
        """Checks that all workers have the same finite weights, takes a snapshot, and with `save` starts writing it."""
        began = time.monotonic()
        state.merge()
        self._stepper.batch.settle()
        self.finish_saving()
        step, cluster = self._stepper.progress.step, self._team.cluster
        consistency.require_same_weights(state.modules, step, self._team)
        # Only a worker that writes the snapshot or may go back to it makes a copy. It lets go of the last one first.
        self._last_commit.replace(None)
        self._memory.recycle()
        needs_tensors = self._team.cluster.elastic or bool(self._folder)
        not_finite = None
        with self._team.guard():
            # One worker's look is enough for a file, and rank 0 has the most to copy.
            if cluster.elastic or cluster.rank == cluster.size - 1:
                not_finite = consistency.not_finite(state.modules)
            snapshot = self.snapshot(state, self._memory.copy if needs_tensors else lambda _: {})
            if not not_finite:
                self._keep(snapshot, save=False)
        consistency.require_finite(not_finite, step, self._team)
        self._keep(snapshot, save=save)
        now = time.monotonic()
        wait = _WAIT_FOR_A_SECOND_OF_COMMITTING * (now - began)
        self._commit_at = now + min(max(wait, _SHORTEST_WAIT), _LONGEST_WAIT)

    def snapshot(self, state: TrainedState, copy: Callable[[Any], Any]) -> Checkpoint:
        """Returns this worker's state as a checkpoint, with its tensors made by `copy`. It does not communicate."""
        trained, settings = state.snapshot(copy), self._config.model_dump()
        about_run = Checkpoint(
            format_version=format_version.needed_for(settings),
            exact=self._exactness.state_dict() if self._exactness else None,
            settings=settings,
            fingerprints=state.fingerprints(),
            weights_digest=self._weights_digest,
        )
        return trained | self._stepper.state_dict() | about_run

    def _keep(self, snapshot: Checkpoint, *, save: bool) -> None:
        if self._team.cluster.elastic:
            self._last_commit.replace(snapshot)
        if not save:
            return
        self._saved_step, self._saved_at = snapshot["step"], time.monotonic()
        if self._folder:
            is_best = snapshot.get("best_step") == snapshot["step"] > 0  # a Loop has no best step
            with self._team.guard():
                self._folder.save(snapshot, is_best=is_best)

    def save_last_commit(self, first_step: int) -> int | None:
        """Writes the last commit to disk after a worker has died, since too few may be left to go on.

        Returns the commit's step, or None if there is no commit to go back to. It does not communicate.
        """
        committed = self._last_commit.after_lost_worker(first_step)
        if not committed:
            return None
        self._keep(committed, save=True)
        return committed["step"]

    def finish_saving(self) -> None:
        """Waits, on every worker, until the last checkpoint is safely on the disk."""
        self._team.each(self._folder.finish_saving if self._folder else lambda: None)
