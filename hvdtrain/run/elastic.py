"""What an elastic job needs beyond any other: a snapshot in memory to go back to, and a folder that all hosts see."""

import secrets
import time
from pathlib import Path

from hvdtrain.checkpoint import Checkpoint
from hvdtrain.cluster.team import Team
from hvdtrain.errors import HvdtrainError, InputError
from hvdtrain.system.address import Address

_MOST_LOSSES_WITHOUT_PROGRESS = 3


class LastCommit:
    """Holds a worker's latest snapshot of the run, from which an elastic job goes on when its workers change."""

    def __init__(self) -> None:
        self._checkpoint: Checkpoint | None = None
        self._losses = 0  # how often workers have died since the run last got further

    def replace(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint = checkpoint

    def after_lost_worker(self, first_step: int) -> Checkpoint | None:
        """Counts a worker's death in an attempt that began at `first_step`, and returns the snapshot to go back to."""
        if self._checkpoint:
            made_progress = self._checkpoint["step"] != first_step
            self._losses = 1 if made_progress else self._losses + 1
        return self._checkpoint

    def newest(self, team: Team) -> Checkpoint | None:
        """Gives all workers the newest snapshot that any has. A death during a commit leaves some with an older one."""
        mine = self._checkpoint
        held = team.gather((mine["step"], mine["validated_step"], self._losses) if mine else (-1, -1, 0))
        step, _, self._losses = max(held)
        if self._losses >= _MOST_LOSSES_WITHOUT_PROGRESS:
            team.fail_together(
                f"Workers died {self._losses} times in a row without getting past step {step}, so the cause is not "
                "chance. The launcher's output shows how they ended. Fix that, and run the same command again.",
                HvdtrainError,
            )
        if step < 0:
            return None
        root = held.index(max(held))
        if team.cluster.rank != root:
            mine = self._checkpoint = None  # so that this worker never holds two
        self._checkpoint = team.cluster.broadcast(mine, root)
        return self._checkpoint


def require_shared_folder(output: Path | Address, team: Team) -> None:
    """Refuses an output folder that some host cannot see, since any host of an elastic job may become rank 0."""
    if isinstance(output, Address):
        return
    token = output / team.lead(lambda: f".shared-{secrets.token_hex(8)}")

    def wait_for_token() -> None:
        deadline = time.monotonic() + 5  # network file systems cache listings
        while not token.exists():
            if time.monotonic() > deadline:
                raise InputError(
                    f"This host does not see rank 0's {output}. An elastic job needs --output on a file system "
                    "that all hosts share."
                )
            time.sleep(0.1)

    try:
        team.lead(token.touch)
        team.each(wait_for_token)
    finally:
        if team.is_leader:
            token.unlink(missing_ok=True)
