"""A run on the user's own data set does not pretend to know how its images were prepared."""

from pathlib import Path

import pytest
import torch
import yaml
from torchvision import datasets, transforms

import hvdtrain
from hvdtrain import InputError, TrainConfig, Trainer
from hvdtrain.cli import main
from tests.support import jobs, pictures

OWN = {"image_size": 12, "resize_size": 12, "mean": 0.9, "std": 0.1}
FLAGS = [word for name, value in OWN.items() for word in (f"--{name.replace('_', '-')}", str(value))]
COMMANDS = {
    "eval": ["eval", "--data", "d", "--output", "scored", "--loader-workers", "0"],
    "predict": ["predict", "d/val", "--loader-workers", "0"],
    "export": ["export", "--output", "m.safetensors"],
}


def trained(**settings):
    if not Path("d").exists():
        pictures.data_set(Path("d"), 8, 4)
    steps = [transforms.Resize(12), transforms.CenterCrop(12), transforms.ToTensor(), transforms.Normalize(0.9, 0.1)]
    train, val = (datasets.ImageFolder(f"d/{split}", transforms.Compose(steps)) for split in ("train", "val"))
    config = TrainConfig(arch="small_cnn", epochs=8, batch_size=8, lr=0.02, loader_workers=0, output="run", **settings)
    return Trainer(config, train_data=train, val_data=val).fit()


def test_each_command_asks_and_then_gives_the_runs_own_score(capsys):
    trained(max_steps=2)
    result = trained()  # a resume, in which every setting looks as if it had been given
    assert not OWN.keys() & yaml.safe_load(Path("run/config.yaml").read_text()).keys()
    for words in COMMANDS.values():
        assert main([*words, "--weights", "run/last.pt", *FLAGS[:4]]) == 2
        assert "State it with --mean, --std" in capsys.readouterr().err
        assert main([*words, "--weights", "run/last.pt", *FLAGS]) == 0
    assert jobs.records("scored", "validation")[-1]["correct_top1"] == result.validation.correct_top1 == 12

    files = sorted(Path("d/val").glob("*/*"))
    with pytest.raises(InputError, match="image_size=, resize_size=, mean=, std="):
        hvdtrain.load("run").predict(files)
    for classifier in (hvdtrain.load("run/last.pt", **OWN), hvdtrain.load("m.safetensors")):
        assert [answer.label for answer in classifier.predict(files)] == [file.parent.name for file in files]


def test_what_the_config_states_is_kept():
    trained(**OWN)
    assert main([*COMMANDS["eval"], "--weights", "run/last.pt"]) == 0
    assert jobs.records("scored", "validation")[-1]["correct_top1"] == 12


def test_a_checkpoint_that_does_not_record_it_is_known_by_its_fingerprint(capsys):
    trained(max_steps=1)
    saved = jobs.load(Path("run/last.pt"))
    del saved["unknown_preprocessing"]
    torch.save(saved, "older.pt")
    assert main([*COMMANDS["eval"], "--weights", "older.pt"]) == 2
    teacher = ["--teacher", "small_cnn", "--teacher-weights", "older.pt"]
    assert main(["--data", "d", "--arch", "small_cnn", *teacher, "--loader-workers", "0"]) == 2
    assert capsys.readouterr().err.count("its preprocessing is unknown") == 2
