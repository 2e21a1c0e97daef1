"""Trains a model with adaptive pooling. The arguments are the device, "exact" or "deterministic", and run folders."""

import sys

from tests.support import toy

if __name__ == "__main__":
    device, mode, *outputs = sys.argv[1:]
    for output in outputs:
        toy.trainer(output, net=toy.pooling_model(), device=device, **{mode: True}).fit()
