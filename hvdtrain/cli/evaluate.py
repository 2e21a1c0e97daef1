"""The `hvdtrain eval` command, which scores weights on a validation set."""

from collections.abc import Sequence

from hvdtrain.cli.parsing import parse_config, require_weights
from hvdtrain.cluster import launcher
from hvdtrain.system.resources import quick_imports
from hvdtrain.system.terminal import note


def main(words: Sequence[str]) -> int:
    config = require_weights(parse_config("eval", words))
    if not (config.data or config.train_dir or config.val_dir or launcher.rank()):
        note("No data is named, so the weights are scored on the demo's images. Give --data or --val-dir for your own.")
    with quick_imports():
        from hvdtrain.cluster.stalls.watchdog import watching
        from hvdtrain.cluster.start import connect
        from hvdtrain.cluster.team import Team
        from hvdtrain.inference.evaluate import evaluate

    team = Team(connect(device=config.device, stall_timeout=config.stall_timeout))
    with watching(team.cluster, config.stall_timeout):
        evaluate(config, team)
    return 0
