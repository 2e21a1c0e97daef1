"""Trains several variants in one launch, and saves what this worker ends with."""

import dataclasses
import os

import torch
from torch import nn

from hvdtrain import Callback
from tests.support import toy
from tests.workers import own_task


class Branching(nn.Module):
    """`rare` is used by only some micro-batches, and `view` rules out channels_last unless `flat` is off."""

    def __init__(self, flat):
        super().__init__()
        self.common, self.rare, self.never = (nn.Conv2d(3, 4, 3) for _ in range(3))
        self.head = nn.Linear(64, 7)
        self.flat = flat

    def forward(self, x):
        x = self.common(x) + (self.rare(x) if self.training and x[0].mean() > 1.5 else 0)
        return self.head(x.view(len(x), -1) if self.flat else x.flatten(1))


class Counter(Callback):
    steps = 0

    def on_step(self, trainer):
        self.steps += 1


def main():
    own = os.getpid() if toy.trainer().rank else 0  # every worker but rank 0 starts from other weights

    def branching(flat):
        torch.manual_seed(own)
        return Branching(flat)

    variants = {
        "dropout": {"net": toy.model(seed=own)},
        "plain": {"net": toy.model(0, seed=own), "train": toy.Images(augment=False)},
        "branching": {"net": branching(flat=False)},
        "view": {"net": branching(flat=True), "optimizer": lambda p: torch.optim.AdamW(p, eps=1e-3), "lr": 0.01},
        "fp16": {"net": toy.model(seed=own), "precision": "fp16"},
        "exact": {"net": toy.model(seed=own), "exact": True},
    }
    ended = {}
    for name, options in variants.items():
        counter = Counter()
        trainer = toy.trainer(name, max_steps=20, callbacks=[counter], **options)
        result = trainer.fit()
        assert (result.step, counter.steps) == (20, 20)
        ended[name] = {"state": trainer.model.state_dict(), "validation": dataclasses.asdict(result.validation)}

    for _ in range(3 * (trainer.rank == 0)):  # after fit, a backward pass of the user's own sends nothing
        trainer.model.eval()(toy.Images().images[:2]).sum().backward()
    for size in (45, 2):
        images = toy.Images(size, augment=False, seed=1)
        scorer = toy.trainer(net=toy.model(seed=own), val=images)
        ended[f"score {size}"] = dataclasses.asdict(scorer.validate())
        ended[f"predict {size}"] = scorer.predict(images)
    if trainer.world_size <= len(own_task.LENGTHS):
        ended["own task"] = own_task.results()
    torch.save(ended, f"rank{trainer.rank}.pt")


if __name__ == "__main__":
    main()
