"""Logs a run to MLflow from a thread of its own, so that a slow or absent server never holds up training."""

import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hvdtrain.errors import HvdtrainError, Stopped, extra, one_line
from hvdtrain.redaction.output import redacting
from hvdtrain.reporting.dashboards import Dashboard
from hvdtrain.system import files
from hvdtrain.system.terminal import note

_LONGEST_VALUE, _MOST_PARAMETERS_AT_ONCE, _MOST_METRICS_AT_ONCE = 500, 100, 1000
_MOST_UNSENT = 1_000_000  # values; beyond that, an outage loses the oldest
_RETRY_SECONDS = 5.0
_SECONDS_TO_CLOSE = 30.0  # how long a run that has ended waits for a server that takes nothing


class Mlflow(Dashboard):
    """Logs to the MLflow server in MLFLOW_TRACKING_URI through its own client, and leaves any active run alone.

    During an outage the values wait in memory, and are sent when the server is back. A refusal ends the logging.
    """

    def __init__(self, folder: Path, experiment: str, settings: Mapping[str, Any]) -> None:
        self._folder, self._experiment, self._settings = folder, experiment, settings
        self._unsent: deque[Any] = deque(maxlen=_MOST_UNSENT)
        self._has_news, self._is_abandoned = threading.Event(), threading.Event()
        self._final_status: str | None = None
        self._requests_done = 0
        self._sender = threading.Thread(target=self._attempt, args=[self._send_all], name="mlflow", daemon=True)

    def open(self, step: int) -> None:
        self._mlflow = extra("mlflow", "mlflow", "--mlflow")
        # The client's retries would draw from Python's global generator, which the run has seeded for its own use.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        self._sender.start()

    def log(self, step: int, values: Mapping[str, float]) -> None:
        now = round(time.time() * 1000)
        for name, value in values.items():
            allowed_name = re.sub(r"[^\w\-. :/]", "_", name)
            self._unsent.append(self._mlflow.entities.Metric(allowed_name, float(value), now, step))
        self._has_news.set()

    def close(self, exit_code: int) -> None:
        self._final_status = {0: "FINISHED", Stopped.exit_code: "KILLED"}.get(exit_code, "FAILED")
        self._has_news.set()
        done_before = None
        while self._sender.is_alive() and self._requests_done != done_before:
            done_before = self._requests_done
            self._sender.join(_SECONDS_TO_CLOSE)
        if self._sender.is_alive():
            self._is_abandoned.set()
            note("MLflow does not answer, so it lacks the end of this run. metrics.jsonl has all the values.")

    def _send_all(self) -> None:
        """Runs in the sending thread until the run has ended there, or the server refuses, or `close` gives up."""
        self._persist(self._connect)
        while not self._is_abandoned.is_set():
            self._has_news.wait()
            self._has_news.clear()
            status = self._final_status  # read first, since no value is logged after it is set
            while self._unsent:
                batch = [self._unsent.popleft() for _ in range(min(len(self._unsent), _MOST_METRICS_AT_ONCE))]
                self._persist(partial(self._send, batch))
            if status:
                self._persist(partial(self._terminate, status))
                return

    def _persist(self, request: Callable[[], None]) -> None:
        """Repeats a request for as long as the server is out of reach. Any other error is raised."""
        is_noted = False
        while not self._is_abandoned.is_set():
            try:
                request()
            except self._mlflow.MlflowException as error:
                if error.get_http_status_code() in (401, 403):
                    raise HvdtrainError(
                        f"The server denies access to the experiment {self._experiment} ({one_line(error)}). Check "
                        "MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and its password, and your permissions."
                    ) from None
                if not _is_outage(error):
                    raise
                if not is_noted:
                    note(f"MLflow is out of reach, and gets the values when it is back: {one_line(error)}")
                is_noted = True
                self._is_abandoned.wait(_RETRY_SECONDS)
            else:
                self._requests_done += 1
                return

    def _connect(self) -> None:
        client = self._client = self._mlflow.MlflowClient()
        if not (name := self._folder / "mlflow-id").exists():
            run = os.environ.get("MLFLOW_RUN_ID") or self._new_run()
            if self._is_abandoned.is_set():  # the folder may belong to another job by now
                return
            files.write_text(name, run)
        self._id = name.read_text().strip()
        client.update_run(self._id, "RUNNING")
        known = client.get_run(self._id).data.params
        values = {key: str(value)[:_LONGEST_VALUE] for key, value in self._settings.items() if value is not None}
        new = [self._mlflow.entities.Param(key, value) for key, value in values.items() if key not in known]
        for start in range(0, len(new), _MOST_PARAMETERS_AT_ONCE):
            client.log_batch(self._id, params=new[start : start + _MOST_PARAMETERS_AT_ONCE])
        for key, value in values.items():
            if known.get(key, value) != value:  # a parameter cannot change, as a setting may on a resume
                client.set_tag(self._id, f"resumed.{key}", value)

    def _new_run(self) -> str:
        name = Path(self._settings.get("output") or self._folder).resolve().name
        return self._client.create_run(self._experiment_id(), run_name=name).info.run_id

    def _experiment_id(self) -> str:
        if found := self._client.get_experiment_by_name(self._experiment):
            return found.experiment_id
        try:
            return self._client.create_experiment(self._experiment)
        except self._mlflow.MlflowException:
            if found := self._client.get_experiment_by_name(self._experiment):  # another job has just made it
                return found.experiment_id
            raise

    def _send(self, metrics: list[Any]) -> None:
        self._client.log_batch(self._id, metrics)

    def _terminate(self, status: str) -> None:
        with redacting():  # the client prints the server's address, possibly after the run has stopped waiting
            self._client.set_terminated(self._id, status)


def _is_outage(error: Any) -> bool:
    """Returns whether an MlflowException may pass by itself.

    The client reports a failed connection as a server's internal error, even if the cause is a wrong certificate or
    address. The error that it was raised from tells them apart.
    """
    from requests import exceptions

    if isinstance(error.__context__, exceptions.SSLError | exceptions.InvalidURL):
        return False
    return error.get_http_status_code() == 429 or error.get_http_status_code() >= 500
