"""Finds what a run starts from: nothing, its folder's checkpoint, or in an elastic job a worker's last commit."""

import contextlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hvdtrain.checkpoint import Checkpoint
from hvdtrain.cluster.ending import reported_once
from hvdtrain.cluster.stalls.watchdog import Watchdog
from hvdtrain.cluster.start import connect
from hvdtrain.cluster.stopping import StopRequests
from hvdtrain.cluster.team import Team
from hvdtrain.config import TrainConfig
from hvdtrain.config.resolve import require_same
from hvdtrain.config.secrets import require_no_secrets
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.plan.steps import Progress
from hvdtrain.run.bucket_folder import run_folder
from hvdtrain.run.folder import RunFolder, next_default_path, status_of
from hvdtrain.run.run_files import STATUS
from hvdtrain.storage import remote_tree
from hvdtrain.system import seeding
from hvdtrain.system.address import Address, is_address

# After a regrouping, the former rank 0 may be slow to notice, and a network file system slower to free
# the lock of a host that has died.
_HANDOVER_SECONDS = 120
_MOST_LOSSES_WITHOUT_PROGRESS = 3


@dataclass
class LastCommit:
    """What a worker of an elastic job carries from one attempt to the next."""

    checkpoint: Checkpoint | None = None
    losses: int = 0  # of workers, since the last commit that got further

    def newest(self, team: Team) -> Checkpoint | None:
        """Of all workers. A death during a commit can leave some with the one before."""
        mine = self.checkpoint
        held = team.gather((mine["step"], mine["validated_step"], self.losses) if mine else (-1, -1, 0))
        step, _, self.losses = max(held)
        if self.losses >= _MOST_LOSSES_WITHOUT_PROGRESS:
            team.fail_together(
                f"Workers died {self.losses} times in a row without getting past step {step}, so the cause is not "
                "chance. The launcher's output shows how they ended. Fix that, and run the same command again.",
                HvdtrainError,
            )
        if step < 0:
            return None
        if team.cluster.rank != (root := held.index(max(held))):
            mine = self.checkpoint = None  # so that it never holds two
        self.checkpoint = team.cluster.broadcast(mine, root)
        return self.checkpoint


@dataclass
class Launch:
    """What all of this process's attempts at a run share."""

    config: TrainConfig
    team: Team
    stop: StopRequests
    default_output: Callable[[], Path]
    last_commit: LastCommit
    watchdog: Watchdog

    def take_folder(
        self, cleanup: contextlib.ExitStack, committed: Checkpoint | None
    ) -> tuple[Path | Address, RunFolder | None]:
        """Only rank 0 gets the second."""
        configs = self.team.gather(self.config)
        self.team.each(lambda: require_same(configs))
        output = committed["settings"]["output"] if committed else self.config.output
        output = self.team.lead(lambda: output or self.default_output())
        make = partial(self.open_folder, output, _HANDOVER_SECONDS if committed else 0)
        folder = self.team.each(
            lambda: cleanup.enter_context(contextlib.closing(make())) if self.team.is_leader else None
        )
        return Address(output) if is_address(output) else Path(output), folder

    def open_folder(self, output: str | Path, lock_patience: float) -> RunFolder:
        return run_folder(output, lock_patience=lock_patience)

    @contextlib.contextmanager
    def telling_stalls(
        self,
        output: Path | Address,
        folder: RunFolder | None,
        progress: Callable[[], Progress],
        has_begun: Callable[[], bool],
    ) -> Iterator[None]:
        """Has the watchdog write the run's status. It outlives the block, and must not keep the model alive."""
        place = folder.path if folder else output if isinstance(output, Path) else None

        def status(state: str, code: int, message: str) -> tuple[Path, dict[str, Any]] | None:
            # Until this run has begun, a status in the folder is another run's.
            if not place or (not has_begun() and os.path.lexists(place / STATUS)):
                return None
            return place / STATUS, status_of(state, code, progress(), message)

        self.watchdog.status, self.watchdog.publish = status, folder.publish if folder else None
        try:
            yield
        finally:
            progress, has_begun = partial(Progress, *progress()), partial(bool, has_begun())
            self.watchdog.publish = None


def join(config: TrainConfig, comm: Any) -> Team:
    require_no_secrets(config)
    return Team(
        connect(deterministic=config.deterministic, device=config.device, comm=comm, stall_timeout=config.stall_timeout)
    )


@contextlib.contextmanager
def launching(
    config: TrainConfig, team: Team, default_output: Callable[[], Path], kind: type[Launch] = Launch
) -> Iterator[Launch]:
    """It leaves the process's signals and generators as they were."""
    remote_tree.begin(config.cache_size)
    with reported_once(), StopRequests() as stop, seeding.preserved(), Watchdog(config.stall_timeout, stop) as dog:
        yield kind(config, team, stop, default_output, LastCommit(), dog)
    if not config.output:
        next_default_path()


def require_shared_folder(path: Path | Address, team: Team) -> None:
    """Any host of an elastic job may become rank 0."""
    if isinstance(path, Address):
        return
    token = path / team.lead(lambda: f".shared-{secrets.token_hex(8)}")

    def look() -> None:
        deadline = time.monotonic() + 5  # network file systems cache listings
        while not token.exists():
            if time.monotonic() > deadline:
                raise InputError(
                    f"This host does not see rank 0's {path}. An elastic job needs --output on a file system "
                    "that all hosts share."
                )
            time.sleep(0.1)

    try:
        team.lead(token.touch)
        team.each(look)
    finally:
        if team.is_leader:
            token.unlink(missing_ok=True)
