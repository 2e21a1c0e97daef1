"""What the peers share: a usual PyTorch training script, with mixed precision and channels_last on a GPU."""

import functools
import json
import os
import sys
import time
from types import SimpleNamespace

import torch
import torch.nn.functional as F
import torchvision
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import transforms as T

from benchmarks import thin

task = SimpleNamespace(**json.loads(sys.argv[1]))
ON_GPU = torch.cuda.is_available()
CORES = max(1, len(os.sched_getaffinity(0)) // task.workers)


def claim(local_rank):
    torch.set_num_threads(1 if ON_GPU else CORES)
    if not ON_GPU:
        return torch.device("cpu")
    torch.cuda.set_device(local_rank)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", local_rank)


def _builder():
    if task.arch.startswith("timm:"):
        import timm

        return functools.partial(timm.create_model, task.arch.removeprefix("timm:"))
    return thin.resnet50 if ":" in task.arch else torchvision.models.get_model_builder(task.arch)


def model_and_optimizer(device, channels_last=ON_GPU, **options):
    model = _builder()(num_classes=task.classes).to(device)
    if channels_last:
        model.to(memory_format=torch.channels_last)
    return model, torch.optim.SGD(model.parameters(), task.lr, momentum=0.9, weight_decay=1e-4, **options)


@functools.cache
def ready_batch(device):
    images = torch.randint(256, (task.batch, task.size, task.size, 3), dtype=torch.uint8, device=device)
    return images.permute(0, 3, 1, 2), torch.randint(task.classes, [task.batch], device=device)


def _plain_crops():
    as_floats = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    return {
        "train": T.Compose([T.RandomResizedCrop(task.size), T.RandomHorizontalFlip(), *as_floats]),
        "val": T.Compose([T.Resize(round(task.size / 0.875)), T.CenterCrop(task.size), *as_floats]),
    }


def loaders(rank=None, crops=None, *, is_tuned=False, **reading):
    """With a rank, they are sharded. With no data, each is one batch over and over."""
    if not task.data:
        images, targets = ready_batch(torch.device("cuda" if ON_GPU else "cpu"))
        batch = images if is_tuned else images.contiguous() / 255, targets
        yield from ([batch] * task.steps, [batch] * task.val_batches)
        return
    for split, transform in (crops or _plain_crops()).items():
        images = torchvision.datasets.ImageFolder(f"{task.data}/{split}", transform, **reading)
        order = {"shuffle": split == "train"}
        if rank is not None and (split == "train" or task.shards_validation or is_tuned):
            order = {"sampler": DistributedSampler(images, task.workers, rank, **order)}
        # Where no core is free, an expert starts no loader process.
        processes = max(int(not is_tuned), min(16, CORES - 1) if ON_GPU else CORES // 8)
        yield DataLoader(images, task.batch, num_workers=processes, pin_memory=ON_GPU, **order)


class Clock:
    """Notes when each phase has ended, in a file. It waits for a GPU only then."""

    def __init__(self):
        self._phases = {"first_step": 1, "warm": task.warm_steps, "last_step": task.steps}
        self._times = {}

    def _note(self, phase):
        if ON_GPU:
            torch.cuda.synchronize()
        self._times[phase] = time.time()

    def stepped(self, step):
        for phase, last in self._phases.items():
            if step == last:
                self._note(phase)

    def validated(self):
        self._note("validated")
        with open("times.jsonl", "a") as file:
            file.write(json.dumps(self._times) + "\n")


def fit(model, optimizer, train, val, device, *, total, save, backward=torch.Tensor.backward, prepare=lambda x: x):
    """One epoch and its validation. `total` sums a tensor over the workers."""

    def outputs_and_targets(batches):
        for images, targets in batches:
            with torch.autocast(device.type, torch.bfloat16, enabled=ON_GPU and model.training):
                outputs = model(prepare(images.to(device, non_blocking=True)))
            yield outputs.float(), targets.to(device, non_blocking=True)

    clock = Clock()
    for step, (outputs, targets) in enumerate(outputs_and_targets(train), 1):
        backward(F.cross_entropy(outputs, targets))
        optimizer.step()
        optimizer.zero_grad()
        clock.stepped(step)
    model.eval()
    with torch.no_grad():
        correct = sum((outputs.argmax(1) == targets).sum() for outputs, targets in outputs_and_targets(val))
    print(f"{total(correct).item()} correct")
    clock.validated()
    save({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def torch_total(tensor):
    torch.distributed.all_reduce(tensor)
    return tensor


def saver(rank):
    return lambda state: torch.save(state, "last.pt") if rank == 0 else None
