"""Trains with --lr auto: exactly, beside the chosen rate, and on a frozen backbone's cached features."""

import tempfile
from pathlib import Path

import torch
import yaml

from hvdtrain import TrainConfig, Trainer
from tests.support import pictures, toy


def run(output, **settings):
    trainer = toy.trainer(output, loader_workers=0, **settings)
    return trainer.fit().model_digest, trainer.optimizer.param_groups[0]["lr"]


if __name__ == "__main__":
    results = {"exact": run("exact", lr="auto", exact=True), "auto": run("auto", lr="auto", deterministic=True)}
    chosen = yaml.safe_load(Path("auto/config.yaml").read_text())["lr"]
    results["given"] = run("given", lr=chosen, deterministic=True)

    with tempfile.TemporaryDirectory() as folder:
        data = pictures.data_set(Path(folder))
        whole = {"resize_mode": "squash", "hflip": 0, "small_images": False, "image_size": 16, "loader_workers": 0}
        batches = {"batch_size": 4, "global_batch_size": 8, "epochs": 3}
        config = TrainConfig(data=data, arch="small_cnn", freeze_backbone=True, lr="auto", **whole, **batches)
        trainer = Trainer(config.replace(output="cached"))
        trainer.fit()
    torch.save(results | {"cached": trainer.model.state_dict()}, f"rank{trainer.rank}.pt")
