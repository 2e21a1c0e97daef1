"""Trains with each speed option, and saves what this worker ends with.

The arguments are the device, and the options to pick. Without any, all run but "compiled", which takes far longer.
"""

import sys
import time

import torch
from torch import nn

from hvdtrain import InputError
from hvdtrain.cluster import buckets
from tests.support import toy
from tests.workers.any_model import Overlap

VARIANTS = {
    "clipped": {"clip_grad_norm": 0.2},
    "clipped fp16": {"clip_grad_norm": 0.2, "precision": "fp16"},
    "predivided": {"gradient_predivide_factor": 3},
    "fp16 allreduce": {"fp16_allreduce": True, "gradient_predivide_factor": 2},
    "adasum": {"use_adasum": True},
    "sync_bn": {"sync_bn": True},
    "profiled": {"profile": True},
    "compiled": {"compile": True},
}
REFUSED = {
    "sync_bn, uneven": {"sync_bn": True, "global_batch_size": 24},
    "sync_bn, short step": {"sync_bn": True, "global_batch_size": 48, "batch_size": 12},
    "sync_bn, compiled": {"sync_bn": True, "compile": True},
}


class Blocks(nn.Sequential):
    """Notes, halfway through a backward pass, whether the last layers' bucket gets summed meanwhile."""

    def __init__(self, overlap):
        layers = toy.model(0)
        super().__init__(layers[:3], layers[3:])
        self.overlap = overlap

    def forward(self, x):
        x = self[0](x)
        self.passes = getattr(self, "passes", 0) + self.training
        if self.training and self.passes == 4:  # the second step's last micro-batch
            x.register_hook(self.overlap.look)
        return self[1](x)


def main(device, *only):
    ended, buckets._SMALLEST = {}, 256  # so that even this model has several
    known = VARIANTS | REFUSED
    for name in only or [name for name in known if name != "compiled"]:
        options = known[name]
        overlap = Overlap()
        net = Blocks(overlap) if name in ("compiled", "profiled") else toy.model(0)
        settings = {"max_steps": 20, "device": device, "precision": "fp32"} | options
        trainer = toy.trainer(name, net=net, train=toy.Images(augment=False), **settings)
        try:
            with overlap.watching:
                trainer.fit()
        except InputError as error:
            ended[name] = str(error)
            continue
        ended[name] = {".".join(key.split(".")[-2:]): x.cpu() for key, x in net.state_dict().items()}
        ended[f"{name} overlapped"] = overlap.is_summed_early
    ended["graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    net = toy.model()
    net.register_forward_pre_hook(lambda *_: time.sleep(0.15 * (trainer.rank == 1 and net.training)))
    if not only:
        toy.trainer("slow", net=net, device=device, epochs=6).fit()
    torch.save(ended, f"rank{trainer.rank}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
