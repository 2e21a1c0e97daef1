"""The busiest worker's CPU time in Muon's step, as a share of a lone worker's. The exchange is not in it.

python -m benchmarks.muon_share
"""

import argparse
import time
from statistics import median

import timm
import torch

from hvdtrain.cluster.team import Team
from hvdtrain.forecast.stand_in import StandIn
from hvdtrain.step.muon import Muon, hidden_matrices
from hvdtrain.system.resources import keep_freed_memory

SMALL_VIT = {"img_size": 28, "patch_size": 7, "embed_dim": 64, "depth": 4, "num_heads": 4, "mlp_ratio": 2}
MODELS = {"the small ViT": SMALL_VIT, "ViT-Ti": {}}
ROUNDS = 7


def optimizer_of(model: torch.nn.Module, rank: int, workers: int) -> Muon:
    cluster = StandIn(workers, workers)
    cluster.rank = rank
    return Muon([{"params": list(model.parameters()), "lr": 1e-4}], hidden_matrices(model), Team(cluster), momentum=0.9)


def seconds(optimizer: Muon) -> float:
    began = time.thread_time()
    optimizer.step()
    return time.thread_time() - began


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    torch.set_num_threads(1)
    keep_freed_memory(large_blocks=True)
    for name, arguments in MODELS.items():
        model = timm.create_model("vit_tiny_patch16_224", num_classes=10, **arguments)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizers = [optimizer_of(model, *place) for place in ((0, 1), (0, 2), (1, 2))]
        _, *rounds = ([seconds(optimizer) for optimizer in optimizers] for _ in range(1 + ROUNDS))
        shares = [max(of_two) / alone for alone, *of_two in rounds]
        alone, spread = median(times[0] for times in rounds), f"{min(shares):.0%}-{max(shares):.0%}"
        print(f"{name}: {1000 * alone:.0f} ms alone; on 2 workers {median(shares):.0%} ({spread})")
