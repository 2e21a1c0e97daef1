"""hvdtrain on the same task, with its default settings but for `task.settings`."""

import torch
import torch.nn.functional as F

from benchmarks.peers import common
from benchmarks.peers.common import task
from hvdtrain import Callback, TrainConfig, Trainer


class Timing(Callback):
    def on_step(self, trainer):
        clock.stepped(trainer.step)

    def on_validation(self, trainer, result):
        clock.validated()


class Ready(torch.utils.data.Dataset):
    """Samples that cost nothing, since `step` trains on one batch that is on the device already, as the peers do."""

    def __init__(self, batches):
        self._length = batches * task.batch * task.workers

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        return 0


def step(model, _):
    images, targets = common.ready_batch(next(model.parameters()).device)
    outputs = model(images.float().sub_(115).div_(57))
    return F.cross_entropy(outputs, targets), outputs


clock = common.Clock()
settings = {"arch": task.arch, "image_size": task.size, "batch_size": task.batch, "epochs": 1, "lr": task.lr}
if task.data:
    settings, parts = settings | {"data": task.data}, {}
else:
    settings |= {"num_classes": task.classes}
    parts = {"train_data": Ready(task.steps), "val_data": Ready(task.val_batches), "step": step}
Trainer(TrainConfig(**settings | task.settings, output="."), callbacks=[Timing()], **parts).fit()
