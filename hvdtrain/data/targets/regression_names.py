"""The names of a regression's losses, columns and metrics. The command line and the report read them without torch."""

import re
from collections.abc import Sequence

from hvdtrain.data.targets.findings import TargetResult

LOSSES = ("mse", "l1", "huber")
PREDICTED = "predicted_"  # before a target's name in a table, which can then not be mistaken for the labels


def metrics_of_targets(names: Sequence[str]) -> list[list[str]]:
    """Names the metrics of each of several targets, such as `mae_age`, in characters that every dashboard takes."""
    if len(names) < 2:
        return []
    suffixes = [re.sub(r"\W+", "_", name).strip("_") for name in names]
    if len(set(suffixes) - {""}) < len(names):
        suffixes = [str(number) for number in range(1, len(names) + 1)]
    return [[f"{metric}_{suffix}" for metric in TargetResult._fields] for suffix in suffixes]
