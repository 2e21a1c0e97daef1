"""The `hvdtrain calibrate` command, which checks and times a cluster's workers and network."""

from collections.abc import Sequence
from pathlib import Path

from hvdtrain.cli.parsing import DATA_SETTINGS, Parser
from hvdtrain.config import TrainConfig
from hvdtrain.system.resources import quick_imports

_SETTINGS = ("data", *DATA_SETTINGS, "image_size", "channels", "bands", "device", "precision", "threads")


def parse(words: Sequence[str]) -> tuple[TrainConfig, Path]:
    parser = Parser("calibrate", "Run it under the launcher of your job. Exits with 1 if a sum is wrong.")
    path = Path("calibration.json")
    parser.add_argument("--output", "-o", dest="file", type=Path, default=path, help=f"for --calibration ({path})")
    config, options = parser.parse_settings(words, _SETTINGS)
    return config, options["file"]


def main(words: Sequence[str]) -> int:
    config, file = parse(words)
    with quick_imports():
        from hvdtrain.cluster.stalls.watchdog import watching
        from hvdtrain.forecast.calibrate import calibrate
        from hvdtrain.run.startup import join

    team = join(config, None)
    with watching(team.cluster, config.stall_timeout):
        calibrate(config.replace(skip_unreadable=True), file, team)
    return 0
