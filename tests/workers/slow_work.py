"""Runs in which something takes longer than the stall timeout. The last one is ended for it."""

import os
import time
from pathlib import Path
from unittest import mock

import torch

from hvdtrain import Callback, Loop, TrainConfig, Trainer, checkpoint, gather
from hvdtrain.cluster.stalls import verdict
from hvdtrain.data.formats import image_files
from tests.support import pictures, toy

TIMEOUT, LONG = 2, 4.5


def slowly(function):
    """As on a slow file system: mostly waiting, with a little work in between."""
    is_first = [True]

    def slow(*arguments, **options):
        deadline = time.monotonic() + LONG * bool(is_first and is_first.pop())
        while time.monotonic() < deadline:
            time.sleep(0.3)
        return function(*arguments, **options)

    return slow


class Sleep(Callback):
    def on_step(self, trainer):
        time.sleep(LONG * (trainer.step == trainer.rank == 1))


if __name__ == "__main__":
    rank = Trainer().rank
    data = pictures.data_set(Path(f"data{rank}"))
    os.environ["HVDTRAIN_CACHE"] = "cache"
    model = torch.compile(toy.model(), backend=slowly(lambda graph, _: graph))
    gather([rank])  # with the flag, a worker that is late for the run would count
    config = TrainConfig(data=data, arch="small_cnn", image_size=8, epochs=1, stall_timeout=TIMEOUT, output="honest")
    with (
        mock.patch.object(image_files, "_walk", slowly(image_files._walk) if rank else image_files._walk),
        mock.patch.object(checkpoint, "write", slowly(checkpoint.write)),
    ):
        Trainer(config).fit()
        toy.trainer("compiled", net=model, max_steps=1, stall_timeout=TIMEOUT).fit()
    with mock.patch.object(verdict, "DEFAULT_SECONDS", TIMEOUT):
        toy.trainer("callback", max_steps=2, callbacks=[Sleep()]).fit()
    with Loop(TrainConfig(stall_timeout=TIMEOUT, output="strict"), toy.Images()) as loop:
        for _ in loop.epochs():
            time.sleep(60 * rank)
