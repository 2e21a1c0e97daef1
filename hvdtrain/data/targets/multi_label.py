"""--multi-label. A class is answered where its probability is above a half. The metrics are scikit-learn's."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hvdtrain.cluster.team import Team
from hvdtrain.data.targets.findings import Findings
from hvdtrain.reporting.classes import LabelResult
from hvdtrain.reporting.mistakes import Wrong
from hvdtrain.system import heartbeat, limits


def average_precision(scores: NDArray[np.floating], is_positive: NDArray[np.bool_]) -> float:
    """The mean over the positives of the precision among all that score at least as high. 0 without any."""
    every, positives = np.sort(scores), np.sort(scores[is_positive])
    above, positives_above = (len(x) - np.searchsorted(x, positives) for x in (every, positives))
    return math.fsum(positives_above / above) / max(1, len(positives))


class SeveralLabels:
    def __init__(self) -> None:
        self._rows: list[int] = []
        self._batches: list[tuple[Tensor, Tensor]] = []

    def add(self, rows: Sequence[int], scores: Tensor | None, targets: Tensor) -> None:
        if scores is not None and scores.shape == getattr(targets, "shape", None):
            self._rows += rows
            self._batches.append((scores.float(), targets > 0.5))

    def finish(self, team: Team) -> Findings:
        """Ranking needs all scores in one place: rank 0."""
        mine = [torch.tensor(self._rows), *(torch.cat(x).cpu() for x in zip(*self._batches, strict=True))]
        needed = 3 * sum(team.gather(sum(x.nbytes for x in mine)))
        team.lead(lambda: limits.require_memory(needed, "Ranking the validation set", "Validate on fewer images."))
        parts = []
        for root in range(team.cluster.size):
            theirs = team.cluster.broadcast(mine, root)
            parts += [theirs] if team.is_leader and len(theirs[0]) else []
        found = team.each(lambda: _findings(*map(torch.cat, zip(*parts, strict=True))) if parts else Findings())
        found.labelled, found.metrics = team.cluster.broadcast((found.labelled, found.metrics))
        return found


@heartbeat.doing("working", "ranking the validation set")
def _findings(rows: Tensor, logits: Tensor, marks: Tensor) -> Findings:
    scores, truths = logits.numpy(), marks.numpy()
    answers = scores > 0
    counts = (x.sum(0).tolist() for x in (truths, answers, truths & answers))
    precisions = map(average_precision, scores.T, truths.T)
    labels = [LabelResult(*values) for values in zip(*counts, precisions, strict=True)]
    total, answered, correct, _ = map(sum, zip(*labels, strict=True))
    metrics = {
        "mAP": 100 * math.fsum(label.average_precision for label in labels) / len(labels),
        "micro_f1": LabelResult(total, answered, correct, 0).f1,
        "macro_f1": math.fsum(label.f1 for label in labels) / len(labels),
    }
    sureness = torch.from_numpy(np.where(truths != answers, abs(scores), -1).max(1))  # of its worst decision
    ranked = [at for at in np.lexsort((rows.numpy(), -sureness.numpy())).tolist() if sureness[at] >= 0]
    wrong = [
        Wrong(
            int(rows[at]),
            truths[at].nonzero()[0].tolist(),
            answers[at].nonzero()[0].tolist(),
            float(sureness[at].sigmoid()),
        )
        for at in ranked
    ]
    return Findings(labelled=len(rows), metrics=metrics, labels=labels, wrong=wrong)
