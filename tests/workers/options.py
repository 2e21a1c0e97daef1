"""Trains with each speed option, and saves what this worker ends with.

The arguments are the device, and the options to pick. Without any, all run but the compiled ones, which take longer.
"""

import itertools
import sys
import time
from unittest import mock

import torch
from torch import nn

from hvdtrain import InputError
from hvdtrain.cluster import buckets
from hvdtrain.run import step_assembly
from hvdtrain.step.compiling import CompileSettings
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
    "compiled on hosts": {"compile": True},
}
REFUSED = {
    "sync_bn, uneven": {"sync_bn": True, "global_batch_size": 24},
    "sync_bn, short step": {"sync_bn": True, "global_batch_size": 48, "batch_size": 12},
    "sync_bn, compiled": {"sync_bn": True, "compile": True},
}


def halfway(overlap):
    """Returns an identity whose backward pass, even in compiled code, notes whether a bucket is summed meanwhile."""
    passes = itertools.count(1)

    @torch.library.custom_op(f"options::look{id(overlap)}", mutates_args=())
    def look(x: torch.Tensor, is_backward: bool) -> torch.Tensor:
        if is_backward and next(passes) == 4:  # the second step's last micro-batch
            overlap.look(x)
        return x.clone()

    look.register_fake(lambda x, is_backward: x.clone())
    look.register_autograd(lambda _, gradient: (look(gradient, True), None))
    return lambda x: look(x, False)


class Blocks(nn.Sequential):
    def __init__(self, overlap):
        layers = toy.model(0)
        super().__init__(layers[:3], layers[3:])
        self.halfway = halfway(overlap)

    def forward(self, x):
        return self[1](self.halfway(self[0](x)))


def on_hosts(several):
    return mock.patch.object(
        step_assembly, "CompileSettings", lambda **given: CompileSettings(**given | {"has_several_hosts": several})
    )


def main(device, *only):
    ended, buckets._SMALLEST = {}, 1024  # so that even this model has two
    known = VARIANTS | REFUSED
    for name in only or [name for name in known if not name.startswith("compiled")]:
        options = known[name]
        overlap = Overlap()
        net = Blocks(overlap) if name.startswith(("compiled", "profiled")) else toy.model(0)
        settings = {"max_steps": 20, "device": device, "precision": "fp32"} | options
        trainer = toy.trainer(name, net=net, train=toy.Images(augment=False), **settings)
        try:
            with overlap.watching, on_hosts(several=name.endswith("on hosts")):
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
