"""Keeps how far the model has leant away from each training image's label, by which wrong labels can be found.

A wrong label is learnt late or never, so its mean margin over the whole run stands out (Pleiss et al., arXiv
2001.10528). The workers exchange their sightings now and then, and apply them in one order, whoever has made them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hvdtrain.cluster.team import Team
from hvdtrain.data.split import Batch
from hvdtrain.data.targets.base import ClassTargets

_MOST_WAITING, _MOST_WAITING_SCORES = 64, 1 << 22  # micro-batches and values that are kept, to be judged together
_IMAGES_BETWEEN_EXCHANGES = 1 << 16


class _Pass(NamedTuple):
    rows: NDArray[np.int64]
    scores: Tensor
    targets: Tensor
    mixed: Tensor | None  # the targets after mixup or CutMix


class Suspects(NamedTuple):
    """The training images that have been seen, with the most doubtful labels first."""

    rows: NDArray[np.int64]
    scores: NDArray[np.float32]  # the mean of the strongest rival's logit less the label's
    rivals: NDArray[np.int32]  # the class that has most contradicted the label


class Margins:
    """Holds 16 bytes for each image, on rank 0 and on all workers of an elastic job."""

    _of_step: list[_Pass]
    _waiting: list[tuple[int, _Pass]]  # each with its step
    _judged: list[tuple[NDArray[np.int64], NDArray[np.int64], Tensor]]
    _waiting_scores: int
    _unshared: int  # the images of all workers since the last exchange

    def __init__(self, images: int, form: type[ClassTargets], team: Team) -> None:
        self._form, self._team = form, team
        self._size = images if team.is_leader or team.cluster.elastic else 0
        self.load_state_dict(None)

    def begin_step(self) -> None:
        """Starts a step, and forgets the passes of an earlier one that was discarded."""
        self._of_step = []

    def add(self, batch: Batch, mixed: Batch, scores: Tensor | None) -> None:
        if batch.rows is not None and scores is not None and scores.ndim == 2 and len(scores) == len(batch.rows):
            soft = None if mixed.targets is batch.targets else mixed.targets
            self._of_step.append(_Pass(batch.rows, scores.detach(), batch.targets, soft))

    def end_step(self, step: int, images: int) -> None:
        """Keeps a finished step's passes. All workers must call it together."""
        self._waiting += [(step, one) for one in self._of_step]
        self._waiting_scores += sum(one.scores.numel() for one in self._of_step)
        self._of_step = []
        self._unshared += images
        if self._unshared >= _IMAGES_BETWEEN_EXCHANGES:
            self.exchange()
        elif len(self._waiting) >= _MOST_WAITING or self._waiting_scores >= _MOST_WAITING_SCORES:
            self._judge()

    def _judge(self) -> None:
        """Reduces the waiting passes to a few numbers an image, without waiting for the device."""
        waiting, self._waiting, self._waiting_scores = self._waiting, [], 0
        if not waiting:
            return
        passes = [one for _, one in waiting]
        with torch.no_grad():
            shares, own, other = (torch.cat(column) for column in zip(*map(_main_image, passes), strict=True))
            doubts, rivals = self._form.doubts(torch.cat([one.scores for one in passes]).float(), own, other)
        rows = np.concatenate([np.stack([one.rows, np.roll(one.rows, 1)], 1) for one in passes])
        steps = np.repeat([step for step, _ in waiting], [len(one.rows) for one in passes])
        self._judged.append((rows, steps, torch.stack([shares, doubts, rivals.float()])))

    def exchange(self) -> None:
        """Applies all workers' sightings since the last exchange. All must call it together."""
        if not self._unshared:
            return
        self._judge()
        mine = np.empty((5, 0))
        if self._judged:
            pairs, steps, values = zip(*self._judged, strict=True)
            rows, (shares, doubts, rivals) = np.concatenate(pairs), torch.cat(values, 1).cpu().numpy()
            main = np.where(shares >= 0.5, rows[:, 0], rows[:, 1])
            mine = np.stack([rivals, doubts, np.maximum(shares, 1 - shares), np.concatenate(steps), main])
        self._judged, self._unshared = [], 0
        everyones = np.concatenate(self._team.gather(mine[:, np.isfinite(mine[1])]), 1)
        if self._size:
            self._apply(everyones[:, np.lexsort(everyones)])

    def _apply(self, sightings: NDArray[np.float64]) -> None:
        """Takes sightings that are sorted by image and then by step. Each round applies one of each image's."""
        all_rows = sightings[4].astype(np.int64)
        rounds = np.arange(len(all_rows)) - np.searchsorted(all_rows, all_rows)
        order = np.argsort(rounds, kind="stable")
        for chosen in np.split(order, np.flatnonzero(np.diff(rounds[order])) + 1):
            rows, (rivals, doubts, weights) = all_rows[chosen], sightings[:3, chosen]
            self._totals[rows] += weights * doubts
            self._weights[rows] += weights
            # Boyer and Moore's majority vote, which needs no count for each class.
            votes = weights * (np.maximum(doubts, 0) ** 2 + 0.01)  # a clear contradiction outweighs many near ties
            leads = self._leads[rows] + np.where(self._rivals[rows] == rivals, votes, -votes)
            self._rivals[rows], self._leads[rows] = np.where(leads > 0, self._rivals[rows], rivals), abs(leads)

    def suspects(self) -> Suspects:
        seen = np.flatnonzero(self._weights)
        scores = self._totals[seen] / self._weights[seen]
        order = np.argsort(-scores, kind="stable")
        return Suspects(seen[order], scores[order], self._rivals[seen[order]])

    def state_dict(self) -> dict[str, Any]:
        parts = {"totals": self._totals, "weights": self._weights, "leads": self._leads, "rivals": self._rivals}
        return {name: torch.from_numpy(values) for name, values in parts.items()}

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        def part(name: str, dtype: type) -> NDArray[Any]:
            return saved[name].numpy().copy() if saved and self._size else np.zeros(self._size, dtype)

        self._totals, self._weights, self._leads = (part(name, np.float32) for name in ("totals", "weights", "leads"))
        self._rivals = part("rivals", np.int32)
        self._of_step, self._waiting, self._judged = [], [], []
        self._waiting_scores = self._unshared = 0


def _main_image(one: _Pass) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each sample's own share of what the model saw, the targets of the larger part, and those of the smaller.

    Mixup and CutMix blend each image with the one before it, by one share, which the mixed targets reveal.
    """
    if one.mixed is None:
        return one.scores.new_ones(len(one.rows), dtype=torch.float32), one.targets, one.targets
    own = one.targets if one.targets.ndim == 2 else F.one_hot(one.targets, one.mixed.shape[1]).float()
    before = own.roll(1, 0)
    apart = (own - before).square().sum()
    share = torch.where(apart > 0, ((one.mixed - before) * (own - before)).sum() / apart, 1).float()
    partners, is_main = one.targets.roll(1, 0), share >= 0.5
    return share.expand(len(own)), one.targets.where(is_main, partners), partners.where(is_main, one.targets)
