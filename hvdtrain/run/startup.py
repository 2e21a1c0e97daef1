"""Finds what a run starts from: nothing, the checkpoint in its folder, or in an elastic job the last commit."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint import Checkpoint
from hvdtrain.cluster.ending import reported_once
from hvdtrain.cluster.stalls.watchdog import Watchdog
from hvdtrain.cluster.start import connect
from hvdtrain.cluster.stopping import StopRequests
from hvdtrain.cluster.team import Team
from hvdtrain.config import resolve
from hvdtrain.config.schema import TrainConfig, flag, given
from hvdtrain.config.secrets import require_no_secrets
from hvdtrain.models import factory
from hvdtrain.models.weights import Origin
from hvdtrain.plan.steps import Progress
from hvdtrain.reporting.records import STATUS
from hvdtrain.run import start_weights
from hvdtrain.run.bucket_folder import run_folder
from hvdtrain.run.elastic import LastCommit
from hvdtrain.run.folder import RunFolder, next_default_path, status_of
from hvdtrain.storage.access import Storage
from hvdtrain.system import seeding
from hvdtrain.system.address import Address, is_address
from hvdtrain.system.notices import Notices

# After a regrouping, the former rank 0 may be slow to notice, and a network file system slower to free
# the lock of a host that has died.
_HANDOVER_SECONDS = 120

OpenFolder = Callable[[str | Path, float], RunFolder]  # from --output, and the seconds to wait for its lock


@dataclass(frozen=True)
class Worker:
    """What this process keeps for as long as it trains, also when an elastic job restarts with other workers."""

    team: Team
    storage: Storage
    stop: StopRequests
    watchdog: Watchdog
    is_dry_run: bool = False
    last_commit: LastCommit = field(default_factory=LastCommit)

    @contextlib.contextmanager
    def recording_stalls(
        self,
        output: Path | Address,
        folder: RunFolder | None,
        progress: Callable[[], Progress],
        owns_status: Callable[[], bool],
    ) -> Iterator[None]:
        """Lets the watchdog write the run's status.json if it has to end a job that has stalled."""
        if self.is_dry_run:
            yield
            return
        place = folder.path if folder else output

        def status(state: str, code: int, message: str) -> tuple[Path, dict[str, Any]] | None:
            # Until this run owns the status, one that is in the folder is another run's.
            if not isinstance(place, Path) or (not owns_status() and os.path.lexists(place / STATUS)):
                return None
            return place / STATUS, status_of(state, code, progress(), message)

        self.watchdog.status = status
        self.watchdog.publish = folder.publish if folder else None
        try:
            yield
        finally:
            # The watchdog outlives this block. It keeps the last values, and not the run that they came from.
            progress, owns_status = partial(Progress, *progress()), partial(bool, owns_status())
            self.watchdog.publish = None


@dataclass(frozen=True)
class Start:
    """Where a run is stored and what it begins with. It may hold a whole checkpoint, so do not keep it for long."""

    config: TrainConfig  # the settings that were given, over those of the checkpoint
    output: Path | Address
    folder: RunFolder | None  # on rank 0
    checkpoint: Checkpoint | None  # unless it is an elastic job's commit, only rank 0 has its tensors' values
    is_regrouped: bool  # whether an elastic job is going on from its last commit
    weights_digest: str | None  # of the --weights with which the run first began
    origin: Origin | None  # what the checkpoint of a Trainer says about its model


def join(config: TrainConfig, comm: Any) -> Team:
    """Connects this process to the other workers of its job, if a launcher has started any."""
    require_no_secrets(config)
    cluster = connect(
        deterministic=config.deterministic, device=config.device, comm=comm, stall_timeout=config.stall_timeout
    )
    return Team(cluster)


@contextlib.contextmanager
def working(config: TrainConfig, team: Team, *, is_dry_run: bool = False) -> Iterator[Worker]:
    """Catches stop signals and watches for stalls. Afterwards signal handlers and random generators are as before."""
    with (
        reported_once(),
        StopRequests() as stop,
        seeding.preserved(),
        Watchdog(config.stall_timeout, stop) as watchdog,
    ):
        yield Worker(team, Storage(config.cache_size), stop, watchdog, is_dry_run)
    if not config.output:
        next_default_path()


def find_start(
    config: TrainConfig,
    worker: Worker,
    default_output: Callable[[], Path],
    notices: Notices,
    cleanup: contextlib.ExitStack,
    open_folder: OpenFolder = run_folder,
) -> Start:
    """Opens the run's folder and reads what there is to resume from. All workers must call it together."""
    team = worker.team
    worker.watchdog.meet(team.cluster)
    committed = worker.last_commit.newest(team)
    configs = team.gather(config)
    team.each(lambda: resolve.require_same(configs))

    chosen = committed["settings"]["output"] if committed else config.output
    chosen = team.lead(lambda: chosen or default_output())
    output = Address(chosen) if is_address(chosen) else Path(chosen)
    folder = None
    with team.guard():
        if team.is_leader:
            folder = open_folder(chosen, _HANDOVER_SECONDS if committed else 0)
            cleanup.callback(folder.close)
    team.check()

    saved = committed or team.cluster.outline(team.each(lambda: folder.latest(notices) if folder else None))
    if saved:
        run_config = _resumed_config(config, saved, output, team, notices, is_regrouped=bool(committed))
        weights_digest = saved["weights_digest"]
    else:
        run_config = config
        weights_digest = team.lead(lambda: start_weights.digest(config.weights))
    cleanup.enter_context(worker.recording_stalls(output, folder, Progress, partial(bool, bool(saved))))
    return Start(
        config=run_config.replace(output=output),
        output=output,
        folder=folder,
        checkpoint=saved,
        is_regrouped=bool(committed),
        weights_digest=weights_digest,
        origin=Origin.of_run(saved) if saved and "classes" in saved else None,
    )


def _resumed_config(
    asked: TrainConfig, saved: Checkpoint, output: Path | Address, team: Team, notices: Notices, *, is_regrouped: bool
) -> TrainConfig:
    """Merges the command's settings with the checkpoint's, and refuses those that a resume cannot change."""
    without_weights = asked.replace(weights=None)  # the run goes on naming the weights that it began with
    config = team.each(lambda: resolve.resumed(without_weights, saved["settings"], output, notices))
    if not is_regrouped:
        team.lead(lambda: start_weights.require_same(asked.weights, saved, output, notices))
    if "classes" in saved:  # a Trainer's checkpoint, which could name a module to import as its model
        for name in ("arch", "teacher"):
            if name not in given(asked):
                team.each(partial(factory.refuse_unasked, getattr(config, name), f"The run in {output}", flag(name)))
    return config
