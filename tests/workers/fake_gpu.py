"""Whole runs on a fake GPU. Each rank saves what it has seen in rank<R>.pt."""

import os
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from hvdtrain import Callback, Loop, TrainConfig, Trainer
from hvdtrain.cluster import buckets, launcher
from hvdtrain.cluster.ending import Failure
from hvdtrain.cluster.start import connect
from hvdtrain.data.loading.prefetch import one_ahead
from hvdtrain.install import doctor
from hvdtrain.system import deterministic
from tests.support import fake_cuda, toy
from tests.support.fake_cuda import GPU, waits

SETTINGS = {"device": "cuda", "log_every": 100, "loader_workers": 0, "max_steps": 7, "tensorboard": False}
RECIPE = {"ema_decay": 0.9, "mixup_alpha": 0.2, "cutmix_alpha": 1, "label_smoothing": 0.1, "clip_grad_norm": 1}
VARIANTS = {
    "fp32": {"precision": "fp32", "max_steps": 20},
    "bf16, EMA and mixup": RECIPE | {"num_classes": 7},
    "fp16": {"precision": "fp16", "clip_grad_norm": 1, "fp16_allreduce": True},
    "AdamW": {"optimizer": "adamw", "lr": 0.001},
    "adaptive": {"adaptive_batch": 64, "batches_per_allreduce": 2},
}


class Watch(Callback):
    """The first step follows the start, and is logged. So it is the second to the seventh that must not wait."""

    def __init__(self):
        self.waits = []

    def on_step(self, trainer):
        self.waits += waits if 1 < trainer.step <= 7 else []
        waits.clear()


def fit(name, settings, **parts):
    config = TrainConfig(**toy.SETTINGS | SETTINGS | settings, output=name)
    fake_cuda.operators.clear()
    trainer = Trainer(config, callbacks=[watch := Watch()], **parts)
    result = trainer.fit()
    state = {name: tensor.cpu() for name, tensor in trainer.model.state_dict().items()}
    return {"waits": watch.waits, "state": state, "total": result.validation.total, "ran": sorted(fake_cuda.operators)}


def waits_of_validation(size):
    trainer = toy.trainer(val=toy.Images(size, augment=False), **SETTINGS)
    waits.clear()
    assert trainer.validate().total == size
    return len(waits)


def own_loop():
    model, seen, found = toy.model(), set(), []
    model[4].momentum = 0.1  # with None, torch's own layer reads its count of batches from the device
    with Loop(TrainConfig(**toy.SETTINGS | SETTINGS, output="loop"), toy.Images()) as loop:
        optimizer = loop.optimizer(model, torch.optim.SGD(model.parameters(), momentum=0.9), schedule=True)

        def look(layer, inputs):
            seen.add((layer.training, len(inputs[0]), torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32))

        model.register_forward_pre_hook(look)
        for _ in loop.epochs():
            for step in loop.steps():
                waits.clear()
                for x, y in step:
                    optimizer.backward(F.cross_entropy(model(x), y))
                optimizer.step()
                found += waits
            for x, _ in loop.shard(toy.Images(45)):
                model.eval()(x)
    return {"waits": found, "kernels": sorted(seen)}


def pooling_models():
    """Takes a deterministic backward pass through each, and returns how far its gradients are from the CPU's."""
    sizes = {"alexnet": 96, "vgg11": 64, "googlenet": 96}  # at which their pooling's windows overlap
    errors = {}
    for name, size in sizes.items():
        options = {"init_weights": False, "dropout_aux": 0} if name == "googlenet" else {}
        model, images = torchvision.models.get_model(name, dropout=0, **options), torch.randn(2, 3, size, size)
        if name != "googlenet":
            model.classifier = nn.Identity()  # it has most of the weights, and comes after the pooling

        def gradient(device, model=model, images=images):
            outputs = model.to(device)(inputs := images.to(device).requires_grad_())
            loss = sum(x.square().mean() for x in (outputs if isinstance(outputs, tuple) else [outputs]))
            return torch.autograd.grad(loss, inputs)[0].cpu()

        expected = gradient("cpu")
        deterministic.turn_on(fills_new_tensors=False)
        errors[name] = ((gradient(GPU) - expected).norm() / expected.norm()).item()
        deterministic.undo()
    return errors


def refusal_of(**settings):
    try:
        toy.trainer(**SETTINGS | settings).fit()
    except RuntimeError as error:
        failure = Failure.of(error)
        return failure.exit_code, failure.trace + failure.message


def on_a_v100():
    with mock.patch.multiple(fake_cuda.properties, major=7):
        return {"training": refusal_of(), "doctor": tuple(doctor._gpus(1))}


def convolutions_after_a_script_chose_tf32():
    fake_cuda.convolutions.clear()
    torch.backends.fp32_precision = "tf32"
    toy.trainer(**SETTINGS | {"precision": "fp32", "max_steps": 1}).fit()
    torch.backends.fp32_precision = "none"
    return sorted(fake_cuda.convolutions)


def planted_faults():
    """What the fake must notice, or the rest proves nothing."""

    def error_of(fault):
        try:
            fault()
        except RuntimeError as error:
            return str(error)

    def race():
        with torch.cuda.stream(torch.cuda.Stream()):
            early = torch.ones(2, device=GPU)
        return early + 1

    def atomic_additions():
        torch.use_deterministic_algorithms(True)
        try:
            F.adaptive_avg_pool2d(torch.ones(1, 3, 3, device=GPU, requires_grad=True), 2).sum().backward()
        finally:
            torch.use_deterministic_algorithms(False)

    x = torch.ones(2, device=GPU)
    waits.clear()
    x.sum().item(), x.cpu(), x[x > 0], x.nonzero(), torch.ones(2).to(GPU), torch.tensor([1.0], device=GPU)
    found = {"waits": len(waits), "mixed": error_of(lambda: x + torch.ones(2)), "race": error_of(race)}
    return found | {"atomics": error_of(atomic_additions)}


def prefetched(in_thread):
    streams = set()

    def prepare(number):
        streams.add(torch.cuda.current_stream())
        return torch.full([3], number).to(GPU, non_blocking=True) * 2

    sums = [batch.sum().item() for _ in range(2) for batch in one_ahead(prepare, range(3), GPU, in_thread=in_thread)]
    return sums, len(streams - {torch.cuda.current_stream()})


def main():
    fake_cuda.install()
    os.environ["NCCL_HOSTID"] = str(launcher.rank())  # so that the workers may share the one GPU
    cluster = connect()
    # Horovod, which has no NCCL here, sums the same memory as a CPU's.
    channel, cluster.reduces_on_gpus, buckets._SMALLEST = cluster.channel, True, 256
    cluster.channel = lambda flat, *rest: channel(fake_cuda.on_cpu(flat), *rest)
    ended = {}
    for name, settings in VARIANTS.items():
        data = {"train_data": toy.Images(augment=False), "val_data": toy.Images(45, augment=False, seed=1)}
        ended[name] = fit(name, settings, model=toy.model(0), **data)
    files = {"data": Path("data"), "arch": "small_cnn", "batch_size": 2, "global_batch_size": 4, "loader_workers": 1}
    ended["files"] = fit("files", files | RECIPE)
    ended["exact"] = fit("exact", VARIANTS["fp32"] | {"exact": True}, model=toy.model(0), **data)
    ended["exact pooling"] = fit("pooling", {"precision": "fp32", "exact": True}, model=toy.pooling_model(), **data)
    ended["max pooling"] = refusal_of(net=toy.pooling_model(nn.AdaptiveMaxPool2d), deterministic=True)
    ended["nvls"] = os.environ.get("NCCL_NVLS_ENABLE")
    with mock.patch.object(cluster, "rounds_integers_on_gpus", True):
        ended["fused exact"] = refusal_of(exact=True)
    ended["pooling models"] = pooling_models() if cluster.rank == 0 else None
    ended["v100"] = on_a_v100()
    ended["tf32"] = convolutions_after_a_script_chose_tf32()
    ended["validation"] = [waits_of_validation(size) for size in (32, 320)]
    ended["loop"] = own_loop()
    ended["planted"] = planted_faults()
    ended["prefetched"] = [prefetched(in_thread) for in_thread in (False, True)]
    torch.save(ended, f"rank{cluster.rank}.pt")


if __name__ == "__main__":
    main()
