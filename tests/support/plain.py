"""The independent reference for twenty steps of the toy run."""

import math

import torch
import torch.nn.functional as F

from hvdtrain.plan.steps import Plan, Progress
from tests.support import toy


def plain_loop(micro_batch=8, combine=sum, clip=None):
    """Goyal et al. in plain PyTorch. Only the order of the images is taken from hvdtrain.

    `combine` gets the gradients of two workers, who take the micro-batches in turn.
    """
    net, data = toy.model(dropout=0), toy.Images(augment=False)
    optimizer = torch.optim.SGD(net.parameters(), lr=0, momentum=0.9, weight_decay=0.01)
    norms = {"1": net[1], "4": net[4]}
    running = {f"{name}.running_{kind}": float(kind == "var") for name in norms for kind in ("mean", "var")}
    for norm in norms.values():
        norm.momentum = 1.0  # so that the buffers show each micro-batch's own statistics
    losses = []
    for epoch, request in enumerate(Plan(toy.SIZE, toy.SIZE, toy.SIZE, epochs=3).requests(Progress(), 0, 1)):
        for start in range(0, toy.SIZE, 32):
            if len(losses) == 20:
                counts = {f"{name}.num_batches_tracked": torch.tensor(20) for name in norms}
                return net.state_dict() | running | counts, losses
            t = epoch + start / toy.SIZE
            rate = 0.0125 + (0.05 - 0.0125) * t if t < 1 else 0.025 * (1 + math.cos(math.pi * (t - 1) / 2))
            rows = torch.from_numpy(request.indices[start : start + 32])
            gradients = [[torch.zeros_like(p) for p in net.parameters()] for _ in range(2)]
            losses.append(0)
            seen = dict.fromkeys(running, 0)
            for turn, part in enumerate(rows.split(micro_batch)):
                loss = F.cross_entropy(net(data.images[part]), data.labels[part], reduction="sum")
                torch._foreach_add_(gradients[turn % 2], torch.autograd.grad(loss / 32, net.parameters()))
                losses[-1] += loss.item() / len(rows)
                for name in seen:
                    seen[name] = seen[name] + net.get_buffer(name) * len(part) / len(rows)
            for name in running:
                momentum = 0.1 if name.startswith("1") else 1 / len(losses)
                running[name] = (1 - momentum) * running[name] + momentum * seen[name]
            for parameter, *theirs in zip(net.parameters(), *gradients, strict=True):
                parameter.grad = combine(theirs)
            if clip:
                torch.nn.utils.clip_grad_norm_(net.parameters(), clip)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
