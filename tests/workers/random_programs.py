"""Trains each loss of tests/support/random_programs.py, plainly and with --exact across a resume."""

import torch

from hvdtrain.cluster import launcher
from tests.support.random_programs import LOSSES, Program, outcome

SEEDS = range(1000, 1000 + len(LOSSES))


def main():
    ended = {}
    for seed in SEEDS:
        program = Program.of(seed)
        program.trainer(5, f"exact{seed}", exact=True, max_steps=4).fit()
        exact = outcome(program.trainer(5, f"exact{seed}", exact=True))
        ended[seed] = outcome(program.trainer(7, f"plain{seed}")), exact
    torch.save(ended, f"rank{launcher.rank()}.pt")


if __name__ == "__main__":
    main()
