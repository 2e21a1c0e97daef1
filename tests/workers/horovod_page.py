"""Runs the programs of docs/horovod.md one after another in one job, and saves the weights that each ends with."""

import contextlib
import re
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import horovod.torch as hvd
import torch
from torch.utils.data import DistributedSampler

from hvdtrain.plan.steps import Plan, Progress
from tests.support import toy
from tests.support.needs import ROOT

SCRIPT, TRAINER, LOOP, IN_SCRIPT_ORDER = re.findall(
    r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/horovod.md").read_text()
)
PROGRAMS = {"script": SCRIPT, "trainer": TRAINER, "loop": LOOP}
BATCH_SIZE = 32


class Case(NamedTuple):
    """A variant of the page's programs. Each program's dict maps a piece of its text to what replaces it."""

    script: dict[str, str]
    trainer: dict[str, str] | None = None  # None leaves the program out
    loop: dict[str, str] | None = None
    samples: int = 192
    in_script_order: bool = False  # otherwise hvdtrain shuffles as always, and the script's sampler is given that order


SGD = "torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)"
ADAM = "torch.optim.Adam(net.parameters(), lr=0.01, eps=1e-3)"  # BatchNorm leaves some biases only rounding as gradient
SCHEDULE = "learning_rate(epoch + index / len(train_loader))"
SCHEDULER = "torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)"
BACKWARD = "F.cross_entropy(net(x.to(device)), y.to(device)).backward()"
WRAPPING = "named_parameters=net.named_parameters()"
NO_FIRST_STEP = {"hvd.broadcast_optimizer_state(optimizer, root_rank=0)": ""}
DECAY = {"momentum=0.9)": "momentum=0.9, weight_decay=0.01)"}
CONSTANT = {"base_lr=0.01": "lr=0.03", "warmup_epochs=2": "warmup_epochs=0", "milestones=(6, 8)": "schedule='constant'"}
ACCUMULATING = {
    "batch_size=32": "batch_size=16, batches_per_allreduce=2",
    "base_lr=0.01": "lr=0.02, warmup_start_lr=0.01",
}
DROP_LAST = {"batch_size=32": "batch_size=32, drop_last=True"}

AS_PRINTED = {"as printed": Case({}, {}, {})}
AGREEING = {
    "in the script's order": Case({}, {}, {}, in_script_order=True),
    "a constant rate that is not multiplied": Case({SCHEDULE: "0.03"}, CONSTANT, CONSTANT),
    "a torch scheduler": Case(
        {
            "def learning_rate": f"scheduler = {SCHEDULER}\ndef learning_rate",
            f'optimizer.param_groups[0]["lr"] = {SCHEDULE}': "",
            "            optimizer.step()\n": "            optimizer.step()\n        scheduler.step()\n",
        },
        {
            "base_lr=0.01": "lr=0.01",
            "warmup_epochs=2,": "",
            "milestones=(6, 8)": "scheduler_interval='step'",
            "model=net": f"model=net, scheduler=lambda optimizer: {SCHEDULER}",
        },
    ),
    "weight decay": Case(DECAY | NO_FIRST_STEP, {"weight_decay=0,": "weight_decay=0.01,"}, DECAY),
    "Adam": Case(
        {SGD: ADAM} | NO_FIRST_STEP,
        {"model=net": f"model=net, optimizer=lambda parameters: {ADAM.replace('net.parameters()', 'parameters')}"},
        {SGD: ADAM},
    ),
    "accumulation": Case(
        {
            WRAPPING: f"{WRAPPING}, backward_passes_per_step=2",
            BACKWARD: "for a, b in zip(x.chunk(2), y.chunk(2)): (F.cross_entropy(net(a), b) / 2).backward()",
        },
        ACCUMULATING,
        ACCUMULATING,
        in_script_order=True,
    ),
    "a sum": Case(
        {WRAPPING: f"{WRAPPING}, op=hvd.Sum"} | DECAY | NO_FIRST_STEP,
        {"base_lr=0.01": "base_lr=0.02", "weight_decay=0,": "weight_decay=0.005,", "norm=1.0": "norm=0.5"},
    ),
    "drop_last": Case({"sampler=train_sampler": "sampler=train_sampler, drop_last=True"}, DROP_LAST, DROP_LAST, 210),
}
DIFFERING = {
    "hvdtrain's own weight decay": Case({}, {"weight_decay=0,": ""}),
    "no clipping": Case({}, {"clip_grad_norm=1.0,": ""}),
    "the step in broadcast_optimizer_state": Case(DECAY, {"weight_decay=0,": "weight_decay=0.01,"}),
}


def val_set():
    return toy.Images(45, augment=False, seed=1)


def hvdtrains_order(sampler):
    """Stands in for DistributedSampler's shuffle: it yields the samples that hvdtrain would give this worker."""
    plan = Plan(len(sampler.dataset), BATCH_SIZE, BATCH_SIZE * sampler.num_replicas, epochs=sampler.epoch + 1)
    for request in plan.requests(Progress(sampler.epoch), sampler.rank, sampler.num_replicas):
        yield from request.indices.tolist()


def edited(code, changes):
    for old, new in changes.items():
        assert code.count(old) == 1, f"the page no longer has {old!r} once"
        code = code.replace(old, new)
    return code


def weights_after(program, case):
    code = edited(PROGRAMS[program], getattr(case, program))
    net = toy.model(dropout=0, seed=hvd.rank())  # so each program has to bring rank 0's weights to the other worker
    net[4].momentum = 0.1
    names = {"net": net, "train_set": toy.Images(case.samples, augment=False), "val_set": val_set(), "torch": torch}
    with contextlib.ExitStack() as stack:
        if case.in_script_order and program != "script":
            code = IN_SCRIPT_ORDER + code
        if not case.in_script_order and program == "script":
            stack.enter_context(mock.patch.object(DistributedSampler, "__iter__", hvdtrains_order))
        exec(code, names)
    return net.state_dict()


def main(cases):
    hvd.init()
    results = {}
    for name, case in cases.items():
        Path(name).mkdir(exist_ok=True)
        with contextlib.chdir(name):
            programs = [program for program in PROGRAMS if getattr(case, program) is not None]
            results[name] = {program: weights_after(program, case) for program in programs}
    torch.save(results, f"rank{hvd.rank()}.pt")


if __name__ == "__main__":
    main({"printed": AS_PRINTED, "variants": AGREEING | DIFFERING}[sys.argv[1]])
