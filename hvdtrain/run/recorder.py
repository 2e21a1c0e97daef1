"""Passes what happens in a run to the screen, the log files, the dashboards and status.json."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from hvdtrain.cluster.team import Team
from hvdtrain.config import TrainConfig
from hvdtrain.plan.steps import Progress
from hvdtrain.reporting.events import Reporter, Started
from hvdtrain.reporting.reporters import reporters
from hvdtrain.run.folder import RunFolder


class Recorder:
    """Owns a run's reporters and its status. It does nothing on the workers other than rank 0, which have no folder."""

    def __init__(self, team: Team, folder: RunFolder | None) -> None:
        self._team, self._folder = team, folder
        self._reporters: list[Reporter] = []

    @property
    def local_folder(self) -> Path:
        """The folder in which rank 0 has the run's files. If --output is an address, they are uploaded from there."""
        assert self._folder
        return self._folder.path

    def writing(self) -> contextlib.AbstractContextManager[None]:
        """Checks that the job still owns its folder before rank 0 writes there. An error stays on this worker."""
        assert self._folder
        return self._folder.writing()

    def open(self, config: TrainConfig, progress: Progress, event: Started, *, has_bar: bool) -> None:
        """Marks the run as running, and starts the reporters that its settings ask for."""
        if self._folder:
            self._reporters = reporters(config.model_dump(), self._folder.path, has_bar=has_bar)
            self.set_status("running", None, progress)
            self.report(lambda reporter: reporter.started(event))

    def report(self, tell: Callable[[Reporter], None]) -> None:
        """Calls `tell` with each reporter. An error in it reaches all workers at their next vote."""
        if self._folder:
            with self._team.guard(), self._folder.writing():
                for reporter in self._reporters:
                    tell(reporter)

    def write(self, into: Callable[[Path], None], unless: str | None = None) -> None:
        """Has `into` write files into the run's folder, unless that has a file of this name."""
        if self._folder and not (unless and (self._folder.path / unless).exists()):
            with self._team.guard(), self._folder.writing():
                into(self._folder.path)

    def show_notice(self, text: str) -> None:
        self.report(lambda reporter: reporter.notice(text))

    def set_status(self, state: str, exit_code: int | None, progress: Progress, message: str = "") -> None:
        if self._folder:
            self._folder.set_status(state, exit_code, progress, message)

    def ensure_finished(self, progress: Progress) -> None:
        """Corrects the status of a run that was killed between its last checkpoint and its last status."""
        if self._folder and self._folder.status().get("state") != "finished":
            self.set_status("finished", 0, progress)

    def close(self, summary: list[str], exit_code: int) -> None:
        """Gives the reporters the run's closing lines and ends them. A second call does nothing."""
        open_reporters, self._reporters = self._reporters, []
        for reporter in open_reporters:
            reporter.ended(summary, exit_code)
