"""The forecast's arithmetic for ResNet-50 on 8 to 1,024 A100s, from NVIDIA's published rate. It measures nothing.

    python -m benchmarks.scale_on_paper

The buckets are the real ones. Each is ready when the layers after it have done their share of the backward pass, by
their operations, and that pass is two thirds of the time.
"""

import itertools

import torch
import torchvision

from hvdtrain.cluster.buckets import cut
from hvdtrain.forecast import scaling
from hvdtrain.forecast.estimate import FOR_GPUS
from hvdtrain.plan.steps import Plan

IMAGES_PER_S, IMAGENET = 2470, 1_281_167


def layers():
    """Each parameter's bytes and its operations, in the order in which gradients appear."""
    found = []

    def note(module, _, output):
        for parameter in module.parameters(recurse=False):
            found.append((parameter.nbytes, parameter.numel() * output[0, 0].numel() * (parameter.ndim > 1)))

    with torch.device("meta"):
        model = torchvision.models.resnet50()
        for module in model.modules():
            module.register_forward_hook(note)
        model(torch.empty(2, 3, 224, 224))
    return zip(*reversed(found), strict=True)


def cell(workers, batch, gbits, sizes, operations):
    done = list(itertools.accumulate(operations))
    backward = 2 / 3 * batch / IMAGES_PER_S
    buckets = [
        scaling.SentBucket(sum(sizes[n] for n in group), backward * (1 - done[group[-1]] / done[-1]))
        for group in cut(sizes, [None] * len(sizes))
    ]
    network = FOR_GPUS._replace(bandwidth=gbits * scaling.GBIT)
    pace = scaling.Pace(1 / IMAGES_PER_S, 0, scaling.communication(buckets, 0, network, workers).exposed)
    plan = Plan(IMAGENET, batch, batch * workers, 90)
    return f"{pace.efficiency(plan, workers):.0%}, {pace.epoch(plan, workers):.3g} s"


if __name__ == "__main__":
    model = list(layers())
    print("| GPUs | Global batch 8,192: a GPU's | 100 Gbit/s | 25 Gbit/s | 256 for each GPU: 100 Gbit/s | 25 Gbit/s |")
    print("|--:|--:|--:|--:|--:|--:|")
    for gpus in (8, 32, 64, 128, 256, 512, 1024):
        cells = [cell(gpus, batch, gbits, *model) for batch in (8192 // gpus, 256) for gbits in (100, 25)]
        print(f"| {gpus:,} | {8192 // gpus:,} | {' | '.join(cells)} |")
