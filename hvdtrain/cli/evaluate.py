"""hvdtrain eval"""

from collections.abc import Sequence

from hvdtrain.cli.parsing import parse_config, require_weights
from hvdtrain.system.resources import quick_imports


def main(words: Sequence[str]) -> int:
    config = require_weights(parse_config("eval", words))
    with quick_imports():
        from hvdtrain.cluster.start import connect
        from hvdtrain.cluster.team import Team
        from hvdtrain.inference.evaluate import evaluate

    evaluate(config, Team(connect(device=config.device)))
    return 0
