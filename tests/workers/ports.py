"""A short run, during which rank 0 lists the sockets of its network namespace in `sockets.json`."""

import json
import sys
from pathlib import Path

import psutil

import hvdtrain
from tests.support import toy


class Look(hvdtrain.Callback):
    def __init__(self, folder):
        self.path = folder / "sockets.json"

    def on_step(self, trainer):
        if (trainer.rank, trainer.step) == (0, 1):
            assert trainer.world_size == 2
            found = [x for x in psutil.net_connections("tcp") if x.pid]
            self.path.write_text(json.dumps([(psutil.Process(x.pid).name(), x.laddr.ip, x.status) for x in found]))


def train(folder, config=None):
    data = {"train_data": toy.Images(64), "val_data": toy.Images(8)}
    config = config or hvdtrain.TrainConfig(**toy.SETTINGS | {"epochs": 1}, loader_workers=0)
    hvdtrain.Trainer(config, model=toy.model(), **data, callbacks=[Look(folder)]).fit()


if __name__ == "__main__":
    here = Path.cwd()
    match sys.argv[1:]:
        case ["launch"]:
            hvdtrain.launch(train, 2, args=[here])
        case ["tune"]:
            from ray.tune import grid_search

            settings = hvdtrain.TrainConfig(batch_size=8, epochs=1, best_metric="loss", loader_workers=0, device="cpu")
            space = {"lr": grid_search([0.1])}
            hvdtrain.tune(settings, space, train=lambda config: train(here, config), workers=2, cpus_per_worker=0.5)
        case ["mpi4py"]:
            from mpi4py import MPI  # noqa: F401

            train(here)
        case _:
            train(here)
