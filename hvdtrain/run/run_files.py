"""Names the files in a run's folder, and tells a training run's from those of `eval` and from the user's own."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from hvdtrain import checkpoint
from hvdtrain.config import TrainConfig
from hvdtrain.config.inputs import input_paths
from hvdtrain.errors import InputError
from hvdtrain.reporting import classes, mistakes, outcomes, suspects
from hvdtrain.reporting.profile import TRACE
from hvdtrain.reporting.records import METRICS, STARTS, STATUS
from hvdtrain.system import files, limits, outputs
from hvdtrain.system.address import Address

CONFIG = "config.yaml"
CHECKPOINTS = (checkpoint.LAST, checkpoint.PREVIOUS, checkpoint.BEST)
OUT_OF_FOLD = "out-of-fold.csv"
TABLES = (
    *(classes.TABLE, classes.CONFUSION, mistakes.TABLE, mistakes.WORST),
    *(outcomes.FILE, suspects.TABLE, suspects.WORST, OUT_OF_FOLD),
)
RECORDS = (*TABLES, METRICS, STARTS, STATUS)
DASHBOARD_IDS = ("wandb-id", "mlflow-id")
ALL_BUT_CHECKPOINTS = (CONFIG, TRACE, *DASHBOARD_IDS, *RECORDS)


class RunFiles:
    """Inspects the files in a run's folder, and refuses to overwrite the user's own. It changes nothing there."""

    def __init__(self, folder: Path, shown: Path | Address) -> None:
        self._folder, self._shown = folder, shown

    def present(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if os.path.lexists(self._folder / name)]

    def status(self) -> dict[str, Any]:
        """Returns what status.json says, or nothing if it is missing or is another program's."""
        with contextlib.suppress(OSError, ValueError, TypeError):
            status = dict(json.loads((self._folder / STATUS).read_bytes()))
            if {"state", "exit_code", "step", "epoch", "message"} <= status.keys():
                return status
        return {}

    def last_saved_step(self) -> int:
        """Returns the step at which status.json says that the run finished or was stopped with a checkpoint, or 0."""
        status = self.status()
        # A run that was stopped during a stall has not saved, and its message says so.
        return status["step"] if status.get("state") in ("finished", "stopped") and not status["message"] else 0

    def has_training(self) -> bool:
        """Tells whether a training run has ever been started in this folder."""
        return bool(self.status()) or self._first_record(STARTS).keys() >= {"step", "world_size", "time"}

    def _has_own_metrics(self) -> bool:
        record = self._first_record(METRICS)
        return record.keys() >= {"event", "step", "time"} and bool(
            record.keys() & {"model_digest", "data_wait", "values"}
        )

    def _first_record(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads(outputs.beginning(self._folder / name).partition(b"\n")[0]))
        return {}

    def has_generated_config(self) -> bool:
        """Returns whether config.yaml is as a run writes it, with no comment or other sign of the user's hand."""
        with contextlib.suppress(InputError, yaml.YAMLError, RecursionError):
            text = files.read_text(self._folder / CONFIG, "", limits.CONFIG_BYTES)
            rewritten = yaml.safe_dump(yaml.safe_load(text), sort_keys=False, allow_unicode=True)
            return text.startswith("format_version:") and text == rewritten
        return False

    def require_regular(self) -> None:
        """Refuses a folder, a pipe or a device that has the name of a run's file. Reading a pipe would never end."""
        for name in (*ALL_BUT_CHECKPOINTS, *CHECKPOINTS):
            if os.path.exists(path := self._folder / name) and not path.is_file():
                raise InputError(f"{self._shown / name} is not a regular file. Move it, or choose another --output.")

    def require_no_inputs(self, config: TrainConfig) -> None:
        """Refuses a command that reads one of the records that it would replace."""
        for name in self.present(RECORDS):
            if any(files.is_same(source, self._folder / name) for source in input_paths(config)):
                raise InputError(
                    f"{self._shown / name} is an input of this command, and would be replaced. "
                    "Copy it elsewhere and name the copy, or choose another --output."
                )

    def require_room_for_a_new_run(self) -> None:
        """Refuses a folder that has the user's files under our names, or a saved run without its checkpoints."""
        if step := self.last_saved_step():
            raise InputError(
                f"{self._shown} holds the records of a run of {step:,} steps, but not its checkpoints. "
                f"Put {checkpoint.LAST} back to resume it, or choose another --output."
            )
        if not self.has_training():
            self._require_none_foreign([STARTS, STATUS])
            self.require_room_for_scores()

    def require_room_for_scores(self) -> None:
        """Refuses a folder in which metrics.jsonl or a table is the user's own."""
        if not (self.has_training() or self._has_own_metrics()):
            self._require_none_foreign([METRICS, *TABLES])

    def _require_none_foreign(self, names: Iterable[str]) -> None:
        for name in self.present(names):
            if (path := self._folder / name).is_symlink() or path.stat().st_size:
                raise InputError(
                    f"{self._shown / name} is not a record of hvdtrain's, and would be overwritten. "
                    "Move it, or choose another --output."
                )
