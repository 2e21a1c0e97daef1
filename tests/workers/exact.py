"""Exact runs of many kinds. Under "same", each rank saves what must be the same, to the bit, in every launch.

The argument is "toy" for the quick cases, or "slow" for the others.

All that may differ between launches does: the buckets' sizes, when checkpoints are written, and where runs are resumed.
"""

import contextlib
import itertools
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from hvdtrain import Callback, InputError, Loop, Mean, TrainConfig, Trainer
from hvdtrain.cluster import buckets, send_order
from hvdtrain.exact import platform, sums
from tests.support import jobs, needs, toy
from tests.workers import any_model

FASHION = {"arch": "small_cnn", "auto_augment": "trivial", "random_erase": 0.2, "mixup_alpha": 0.2, "ema_decay": 0.9}
_TIMES = ("time", "world_size", "images_per_s", "data_wait", "compute", "communication_wait")
_SPIKES = {4: 1e9, 5: 1e-9, 9: 1e-4, 10: 1e-8}


def outcome(folder):
    """All of a run but its times."""
    saved = jobs.load(Path(folder, "last.pt"))
    kept = ("state_dict", "state_dict_ema", "optimizer", "scaler", "scheduler", "step", "best_step", "best")
    events = (jobs.records(folder, event) for event in ("step", "validation", "validation_ema"))
    records = [{name: x for name, x in record.items() if name not in _TIMES} for record in itertools.chain(*events)]
    return {name: saved.get(name) for name in kept} | {"records": records}


def fit(name, settings, **parts):
    workers = Trainer().world_size
    varying = {"checkpoint_every": workers + 1, "tensorboard": False}
    result = Trainer(TrainConfig(**varying | settings, exact=True, output=f"exact {name}"), **parts).fit()
    return outcome(result.output) | {"digest": result.model_digest}


def toy_run(name, parts=None, **settings):
    usual = {"model": toy.model(), "train_data": toy.Images(), "val_data": toy.Images(45, augment=False, seed=1)}
    return fit(name, toy.SETTINGS | {"epochs": 2, "log_every": 3} | settings, **usual | (parts or {}))


def spiking():
    """Only some micro-batches take part in a spike."""
    model, steps = toy.model(), [0]

    class Count(Callback):
        def on_step(self, trainer):
            steps[0] = trainer.step

    def loss(outputs, targets):
        factor = _SPIKES.get(steps[0], 1)
        return F.cross_entropy(outputs, targets) * (factor if factor < 1e-5 or targets[0] % 2 else 1)

    return {"model": model, "loss": loss, "callbacks": [Count()]}


class Sampling(nn.Sequential):
    """It draws random numbers when it is scored too, and has buffers of its own that its outputs depend on."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(108, 7)))
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, x):
        self.centre = self.centre.lerp(x.mean(), 0.1)
        return super().forward(x - self.centre + 0.1 * torch.randn_like(x))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(toy.Images().__getitem__, range(toy.SIZE))


def noisy_collate(samples):
    images, labels = torch.utils.data.default_collate(samples)
    return images + torch.rand(()), labels


def gan():
    config = TrainConfig(**toy.SETTINGS | {"epochs": 1}, exact=True, output="exact gan", tensorboard=False)
    with Loop(config, torch.linspace(-1, 1, 2 * toy.SIZE).view(-1, 2)) as loop:
        generator = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
        critic = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 8)), nn.ReLU(), nn.Linear(8, 1))
        first, second = (loop.optimizer(net, torch.optim.Adam(net.parameters(), 0.01)) for net in (critic, generator))
        for _ in loop.epochs():
            for step in loop.steps():
                for real in step:
                    first.backward((critic(generator(torch.randn_like(real)).detach()) - critic(real)).mean())
                first.step()
                for real in step:
                    second.backward(-critic(generator(torch.randn_like(real))).mean())
                second.synchronize()
                nn.utils.clip_grad_norm_(generator.parameters(), 0.01)
                second.step()
    return generator.state_dict(), critic.state_dict()


def any_models(workers):
    found, calling = {}, (any_model.CallsBatchNormTwiceOrNever, any_model.CallsBatchNormByTheData)
    for case in (*any_model.CASES, *calling):
        for train in (any_model.with_trainer, any_model.with_loop)[: 1 + case.loops]:
            output = f"exact {case.__name__} {train.__name__}"
            if case.resumes and workers > 1:
                train(case(), output, exact=True, batch_size=8, max_steps=2 + workers)
            train(model := case(), output, exact=True, batch_size=8)
            found[case.__name__, train.__name__] = model.state_dict()
    return found


def sends(steps):
    """For each step: how many buckets left during a backward pass, and whether it needed a second sum."""
    early, second, found = [], [], []
    send, sum_extras = sums._Bucket.send, sums.ExactSums._sum_extras

    class Note(Callback):
        def on_step(self, trainer):
            found.append((sum(early), bool(second)))
            early.clear(), second.clear()

    with (
        mock.patch.object(
            sums._Bucket, "send", lambda b: (early.append(torch._C._current_graph_task_id() >= 0), send(b))
        ),
        mock.patch.object(sums.ExactSums, "_sum_extras", lambda *given: (second.append(1), sum_extras(*given))[1]),
    ):
        toy_run("sends", {"callbacks": [Note()]}, max_steps=steps)
    return found


def refusal(run):
    try:
        run()
    except InputError as error:
        return str(error)


def refusals(rank):
    class Own(Stream):
        def __iter__(self):
            return itertools.islice(super().__iter__(), rank, None)

    describe = platform.describe
    with mock.patch.object(platform, "describe", lambda x: describe(x) | ({"torch": "1.0"} if rank == 1 else {})):
        unlike = refusal(lambda: toy_run("unlike"))
    lopsided = refusal(lambda: any_model.with_trainer(any_model.Lopsided(), "exact lopsided", exact=True))
    return {"unlike": unlike, "own": refusal(lambda: toy_run("own", {"train_data": Own()})), "lopsided": lopsided}


@contextlib.contextmanager
def buckets_that_depend_on(workers):
    with (
        mock.patch.multiple(buckets, _SMALLEST=50 * workers, _GROWTH=1),
        mock.patch.object(send_order, "_IDLE_STEPS", workers),
    ):
        yield


def toy_cases(rank, workers):
    plateau = {"scheduler": lambda x: torch.optim.lr_scheduler.ReduceLROnPlateau(x, patience=0, threshold=0.2)}
    metrics = {"metrics": {"margin": Mean(lambda outputs, _: outputs.amax(1))}}
    with buckets_that_depend_on(workers):
        same = {
            "plain": toy_run(
                "plain",
                {"model": toy.model(0), "train_data": toy.Images(augment=False)},
                epochs=3,
                max_steps=20,
                log_every=1,
            ),
            "AdamW, EMA and a metric": toy_run("adamw", metrics, optimizer="adamw", lr=0.01, ema_decay=0.9),
            "Muon, flips and a polynomial": toy_run("muon", optimizer="muon", lr=0.01, flip_tta=True, schedule="poly"),
            "fp16 and clipping": toy_run("fp16", precision="fp16", clip_grad_norm=0.5),
            "bf16": toy_run("bf16", precision="bf16"),
            "spikes": toy_run("spikes", spiking(), clip_grad_norm=1),
            "plateau and patience": toy_run("plateau", plateau, epochs=9, patience=1, best_metric="loss", lr=0.3),
            "own buffers": toy_run("buffers", {"model": Sampling()}),
            "a shared stream": toy_run(
                "stream", {"train_data": Stream(), "val_data": Stream(), "collate": noisy_collate}
            ),
            "a GAN in a loop": gan(),
        }
        return {"same": same, "sends": sends(12), "refusals": refusals(rank) if workers > 1 else {}}


def slow_cases(workers):
    same = {}
    if workers <= 2:
        with buckets_that_depend_on(workers):
            same["any model"] = any_models(workers)
    return {"same": same | on_real_images(workers)}


def on_real_images(workers):
    same, short = {}, {"batch_size": 4, "global_batch_size": 12, "epochs": 2, "log_every": 1, "loader_workers": 0}
    real = {
        "train_dir": "real/train",
        "val_dir": "real/val",
        "arch": "resnet18",
        "image_size": 32,
        "optimizer": "adamw",
    }
    Trainer()._team.lead(lambda: needs.real_data_set(Path("real")))
    resnet = fit("resnet18", short | real | {"epochs": 1, "checkpoint_every": 100})
    same["ResNet-18 on real images"] = {name: resnet[name] for name in ("records", "digest")}
    fashion = {
        "data": needs.fashion_mnist(),
        "max_steps": 6,
        "val_batch_size": 250,
        "loader_workers": int(workers == 2),
    }
    same["Fashion-MNIST"] = fit("fashion", short | FASHION | fashion | {"warmup_epochs": 0})
    return same


if __name__ == "__main__":
    rank, workers = Trainer().rank, Trainer().world_size
    torch.save(toy_cases(rank, workers) if sys.argv[1] == "toy" else slow_cases(workers), f"rank{rank}.pt")
