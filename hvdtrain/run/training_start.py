"""Builds a `Training` from a run's settings: for a first start, a resume, a dry run or a trial of --lr auto."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hvdtrain.callbacks import Callback
from hvdtrain.cluster.team import Team
from hvdtrain.config import TrainConfig
from hvdtrain.config.resolve import with_peak
from hvdtrain.run import defaults
from hvdtrain.run.assembly import Components, assemble
from hvdtrain.run.bucket_folder import run_folder
from hvdtrain.run.feature_cache import FeatureCache
from hvdtrain.run.session import Session
from hvdtrain.run.startup import OpenFolder, Start, Worker, find_start
from hvdtrain.run.step_assembly import assemble_step
from hvdtrain.run.training import Training
from hvdtrain.step.overrides import Overrides
from hvdtrain.system.notices import Notices


def start_training(
    config: TrainConfig,
    overrides: Overrides,
    callbacks: Sequence[Callback],
    worker: Worker,
    cleanup: contextlib.ExitStack,
    *,
    choose_lr: Callable[["Parts"], float],
    open_folder: OpenFolder = run_folder,
    planned: Team | None = None,
) -> Training:
    """Builds all that `Trainer` needs for one attempt at a run, and writes nothing. All workers call it together.

    A dry run passes a folder that only looks, and for a forecast the team that it is `planned` for. `choose_lr` is
    called for a new run with `--lr auto`.
    """
    team, notices = worker.team, Notices()
    default_output = functools.partial(
        defaults.output, config, overrides, worker.storage, team.cluster.group, claims=not worker.is_dry_run
    )
    start = find_start(config, worker, default_output, notices, cleanup, open_folder)
    if planned:
        worker = dataclasses.replace(worker, team=planned)
    components = assemble(
        start.config,
        overrides,
        team,
        worker.storage,
        notices,
        training=True,
        resumed=start.origin,
        planned=worker.team.cluster,
    )
    features = FeatureCache(components, overrides, notices, has_callbacks=bool(callbacks))
    parts = Parts(worker, start, components, overrides, features, notices)
    if start.config.lr == "auto":
        chosen = with_peak(components.config, choose_lr(parts), is_searched=not worker.is_dry_run)
        parts = parts._replace(components=dataclasses.replace(components, config=chosen))
    return parts.build(callbacks, cleanup)


class Parts(NamedTuple):
    """All that a `Training` is built from. The trials of `--lr auto` build theirs from the run's parts."""

    worker: Worker
    start: Start
    components: Components
    overrides: Overrides
    features: FeatureCache
    notices: Notices

    def build(self, callbacks: Sequence[Callback], cleanup: contextlib.ExitStack) -> Training:
        """Builds the session and the training step. All workers call it together."""
        return self.worker.team.each(lambda: self._build(callbacks, cleanup))

    def _build(self, callbacks: Sequence[Callback], cleanup: contextlib.ExitStack) -> Training:
        components, has_own_optimizer = self.components, self.overrides.optimizer is not None
        assert components.data.train
        session = Session(
            self.worker,
            self.start,
            components.config,
            train_split=components.data.train,
            prefetcher=components.prefetcher,
            notices=self.notices,
            cleanup=cleanup,
        )
        train_step = assemble_step(components, self.overrides, session)
        cleanup.callback(train_step.close)
        return Training(session, components, train_step, callbacks, self.features, has_own_optimizer=has_own_optimizer)
