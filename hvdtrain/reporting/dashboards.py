"""Sends the values of metrics.jsonl to dashboards such as TensorBoard and W&B. Their errors never end a run."""

import contextlib
import dataclasses
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from hvdtrain.errors import extra
from hvdtrain.redaction.text import redacted
from hvdtrain.reporting.events import Reporter, Started, Trained, Validated
from hvdtrain.system import files, heartbeat
from hvdtrain.system.terminal import note


class Dashboard(Reporter):
    """The base of reporters that log to an outside service. After its first error, a dashboard is left out."""

    _has_failed = False

    def open(self, step: int) -> None:
        """Connects to the dashboard for a run that begins after `step`. Its values for later steps are outdated."""

    def log(self, step: int, values: Mapping[str, float]) -> None: ...

    def close(self, exit_code: int) -> None: ...

    @heartbeat.doing("users", "waiting for a dashboard")
    def _attempt(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            if not self._has_failed:
                action(*arguments)
        except Exception as error:
            self._has_failed = True
            note(f"{type(self).__name__} has failed, and the run goes on without it: {' '.join(str(error).split())}")

    def started(self, event: Started) -> None:
        self._attempt(self.open, event.step)

    def logged(self, step: int, values: Mapping[str, float]) -> None:
        self._attempt(self.log, step, values)

    def trained(self, event: Trained) -> None:
        values = dataclasses.asdict(event) | event.more
        self.logged(
            event.step, {f"train/{k}": v for k, v in values.items() if k != "step" and isinstance(v, int | float)}
        )

    def validated(self, event: Validated) -> None:
        kind = f"{event.kind}_tta" if event.result.flip_tta else event.kind
        self.logged(event.step, {f"{kind}/{name}": value for name, value in event.result.metrics.items()})

    def ended(self, summary: list[str], exit_code: int) -> None:
        self._attempt(self.close, exit_code)


class TensorBoard(Dashboard):
    """Writes TensorBoard's event files directly. SummaryWriter's thread would lose errors and the last values."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open(self, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder.mkdir(parents=True, exist_ok=True)
        # Readers take the files in the order of their names.
        name = f"events.out.tfevents.{time.time():017.6f}.{socket.gethostname()}.{os.getpid()}"
        self._writer = RecordWriter((self._folder / name).open("ab", buffering=0))
        self._write(file_version="brain.Event:2")
        self._write(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})

    def close(self, exit_code: int) -> None:
        self._writer.close()


@contextlib.contextmanager
def _redacted_command_line() -> Iterator[None]:
    """Masks the secrets in `sys.argv` during the block, since W&B records it when a run starts."""
    typed, sys.argv = sys.argv, [redacted(word) for word in sys.argv]
    try:
        yield
    finally:
        sys.argv = typed


class Wandb(Dashboard):
    def __init__(self, folder: Path, project: str, settings: Mapping[str, Any]) -> None:
        self._folder, self._project, self._settings = folder, project, settings

    def open(self, step: int) -> None:
        wandb, name = extra("wandb", "wandb", "--wandb"), self._folder / "wandb-id"
        if not name.exists():
            files.write_text(name, os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6))
        with _redacted_command_line():
            self._run = wandb.init(
                project=self._project,
                id=name.read_text().strip(),
                resume="allow",
                name=os.environ.get("WANDB_NAME") or Path(self._settings.get("output") or self._folder).resolve().name,
                dir=self._folder.absolute(),  # W&B's service stays in the folder where its first run began.
                config=self._settings,
                allow_val_change=True,
                reinit="create_new",
                settings=wandb.Settings(console="off", quiet=True),
            )
        # W&B's own step cannot go back, as a resumed run does.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self, exit_code: int) -> None:
        self._run.finish(exit_code)  # or a run that failed or was stopped would show as finished
