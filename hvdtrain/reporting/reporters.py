"""Creates the reporters that a run's settings ask for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hvdtrain.reporting.console import Console
from hvdtrain.reporting.dashboards import TensorBoard, Wandb
from hvdtrain.reporting.events import Reporter
from hvdtrain.reporting.mlflow_dashboard import Mlflow
from hvdtrain.reporting.profile import TRACE, Profile
from hvdtrain.reporting.records import Records


def reporters(settings: Mapping[str, Any], folder: Path, *, has_bar: bool) -> list[Reporter]:
    chosen = [Console(has_bar=has_bar), Records(folder)]
    if settings["tensorboard"]:
        chosen.append(TensorBoard(Path(settings["log_dir"] or folder / "tensorboard")))
    if settings["wandb"]:
        chosen.append(Wandb(folder, settings["wandb"], settings))
    if settings["mlflow"]:
        chosen.append(Mlflow(folder, settings["mlflow"], settings))
    if settings["profile"]:
        chosen.append(Profile(folder / TRACE))
    return chosen
