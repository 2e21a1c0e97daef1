"""Each image has one class. The metrics are scikit-learn's, from exact counts."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from hvdtrain.cluster.team import Team
from hvdtrain.data.targets.findings import Findings
from hvdtrain.metrics import true_classes
from hvdtrain.reporting.mistakes import Wrong


def class_metrics(confusion: Mapping[tuple[int, int], int]) -> dict[str, float]:
    """Recall is over the classes that have images, and F1 over those that have images or answers."""
    images, answers = Counter[int](), Counter[int]()
    for (truth, answer), count in confusion.items():
        images[truth] += count
        answers[answer] += count
    recalls = [confusion.get((c, c), 0) / images[c] for c in images]
    f1s = [2 * confusion.get((c, c), 0) / (images[c] + answers[c]) for c in images.keys() | answers.keys()]
    return {name: 100 * math.fsum(x) / len(x) for name, x in (("balanced_acc", recalls), ("macro_f1", f1s)) if x}


class OneLabel:
    def __init__(self) -> None:
        self._rows: list[int] = []
        self._batches: list[Tensor] = []  # for each image: its class, the answer, its confidence, and a top-5 hit

    def add(self, rows: Sequence[int], scores: Tensor | None, targets: Tensor) -> None:
        truths = true_classes(scores, targets)
        if scores is not None and truths is not None and len(scores) == len(rows):
            truths = truths.long()
            truths = truths.where(truths < scores.shape[1], -1)  # such as 255, which a loss is told to ignore
            best = scores.topk(min(5, scores.shape[1])).indices
            confidence = scores.float().softmax(1).gather(1, best[:, :1])[:, 0]
            columns = truths, best[:, 0], confidence, (best == truths[:, None]).any(1)
            self._rows += rows
            self._batches.append(torch.stack([column.double() for column in columns], 1))

    def finish(self, team: Team) -> Findings:
        truths, answers, confidences, hits = (
            torch.cat(self._batches).cpu().numpy() if self._batches else np.empty((0, 4))
        ).T
        is_labelled = truths >= 0  # torch's losses pass over -100
        pairs = Counter(zip(*(x[is_labelled].astype(int).tolist() for x in (truths, answers)), strict=True))
        wrong = np.stack([self._rows, truths, answers, confidences], 1)[is_labelled & (truths != answers)]
        counted, top5, mistakes = zip(*team.gather((pairs, int(hits.sum()), wrong)), strict=True)
        confusion: Counter[tuple[int, int]] = Counter()
        for theirs in counted:
            confusion.update(theirs)
        wrong = np.concatenate(mistakes) if team.is_leader else wrong[:0]
        ranked = wrong[np.lexsort((wrong[:, 0], -wrong[:, 3]))].tolist()
        return Findings(
            labelled=confusion.total(),
            correct_top1=sum(count for (truth, answer), count in confusion.items() if truth == answer),
            correct_top5=sum(top5),
            metrics=class_metrics(confusion),
            confusion=confusion,
            wrong=[Wrong(int(row), [int(truth)], [int(answer)], sure) for row, truth, answer, sure in ranked],
        )
