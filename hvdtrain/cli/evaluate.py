"""The `hvdtrain eval` command, which scores weights on a validation set."""

import os
from collections.abc import Sequence

from hvdtrain.cli.parsing import Parser, require_weights, settings_of
from hvdtrain.cluster import launcher
from hvdtrain.config import TrainConfig, yaml_file
from hvdtrain.config.schema import about, given, layered
from hvdtrain.errors import InputError
from hvdtrain.system.address import is_address
from hvdtrain.system.resources import quick_imports
from hvdtrain.system.terminal import note

_PLACES = ("data", "train_dir", "val_dir")
_OF_READING = (
    *("train_labels", "val_labels", "classes", "class_folders", "label_column", "label_pattern", "group_column"),
    *("exclude", "val_split", "skip_unreadable"),
)


def _with_data(config: TrainConfig) -> TrainConfig:
    """Says what is scored if no data is named. That is the run's own data if --weights is its folder, or the demo."""
    if any(getattr(config, name) for name in _PLACES):
        return config
    if config.weights and is_address(config.weights):
        with quick_imports():
            from hvdtrain.models.weights import file_of
        if file_of(config.weights) != config.weights:
            raise InputError(f"No data is named, and the run {config.weights} is remote. Give --data or --val-dir.")
    path = os.path.join(config.weights or "", "config.yaml")
    run = yaml_file.load(path) if config.weights and os.path.isfile(path) else {}
    of_run = {name: run[name] for name in (*_PLACES, *_OF_READING) if name in run}
    # A run's folder may be someone else's, so nothing is fetched from an address that only it names.
    if address := next((x for name, x in of_run.items() if about(name).is_input and is_address(x)), None):
        raise InputError(f"No data is named, and the run's own is at {address}. Give --data or --val-dir.")
    has_own = not of_run.keys().isdisjoint(_PLACES)
    if not launcher.rank():
        scored = "the run's validation images" if has_own else "the demo's images"
        note(f"No data is named, so the weights are scored on {scored}. Give --data or --val-dir for others.")
    return layered([of_run, given(config)]) if has_own else config


def main(words: Sequence[str]) -> int:
    parser = Parser("eval")
    parser.usage = "%(prog)s [RUN] [options]"
    parser.add_argument("--class-subset", action="store_true", help="choose only among the classes that the data has")
    if words and not words[0].startswith("-"):
        if any(word.partition("=")[0] == "--weights" for word in words):
            raise InputError(
                f"{words[0]} and --weights both name the weights. If it is the data, put --data before it."
            )
        words = ["--weights", *words]
    config, options = parser.parse_settings(words, settings_of("eval"))
    config = _with_data(require_weights(config))
    with quick_imports():
        from hvdtrain.cluster.stalls.watchdog import watching
        from hvdtrain.cluster.start import connect
        from hvdtrain.cluster.team import Team
        from hvdtrain.inference.evaluate import evaluate

    team = Team(connect(device=config.device, stall_timeout=config.stall_timeout))
    with watching(team.cluster, config.stall_timeout):
        evaluate(config, team, is_among_subset=options["class_subset"])
    return 0
