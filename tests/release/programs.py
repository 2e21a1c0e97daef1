"""Programs and an inventory that use only what is public, so that they run on a release as on today's code.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/release/programs.py tests/fixtures/release-N

writes a release's fixtures, once.
"""

import argparse
import contextlib
import importlib.metadata
import inspect
import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import hvdtrain
from hvdtrain import Accumulator, Loop, TrainConfig, Trainer

main = importlib.metadata.entry_points(group="console_scripts")["hvdtrain"].load()

COMMANDS = (
    *("train", "eval", "predict", "export", "report"),
    *("check-data", "pack", "calibrate", "doctor", "install-horovod"),
)
SETTINGS = {"batch_size": 4, "global_batch_size": 8, "epochs": 2, "lr": 0.05, "schedule": "cosine", "device": "cpu"}
STOPPED_AFTER = 2  # of an epoch's five steps
FLAGS = ["--arch", "programs:net", "--image-size", "8", "--mean", "0.5", "-b", "3", "--epochs", "2", "--device", "cpu"]


class Rows(torch.utils.data.Dataset):
    """A sample's first number is its index, and its second the draw of an augmentation."""

    def __len__(self):
        return 37

    def __getitem__(self, index):
        return torch.tensor([index / 37, torch.rand(()), index % 3]), index % 3


def watched_model():
    torch.manual_seed(0)
    model, seen = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.2), nn.Linear(5, 3)), []
    model.register_forward_pre_hook(lambda model, inputs: seen.append(inputs[0]) if model.training else None)
    return model, seen


def with_trainer(output, max_steps=None):
    model, seen = watched_model()
    model[0].bias.requires_grad_(False)
    config = TrainConfig(**SETTINGS, ema_decay=0.9, max_steps=max_steps, output=output)
    Trainer(config, model=model, train_data=Rows(), val_data=Rows()).fit()
    return {"batches": seen, "state": model.state_dict()}


def with_loop(output, max_steps=None):
    model, seen = watched_model()
    with Loop(TrainConfig(**SETTINGS, max_steps=max_steps, output=output), Rows()) as loop:
        optimizer = loop.optimizer(model, torch.optim.SGD(model.parameters(), momentum=0.9), schedule=True)
        loop.keep(losses=(losses := Accumulator()))
        for _ in loop.epochs():
            for step in loop.steps():
                for x, y in step:
                    optimizer.backward(loss := F.cross_entropy(model(x), y))
                    losses.add(len(x), loss=loss)
                optimizer.step()
    return {"batches": seen, "state": model.state_dict(), "means": losses.means()}


def net(num_classes):
    return nn.Sequential(nn.Conv2d(3, 2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, num_classes))


def last_validation(folder):
    record = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
    return {name: record[name] for name in ("total", "correct_top1", "loss")}


def _signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        f"{one.name} {one.kind.name}{'' if one.default is one.empty else f'={one.default!r}'}" for one in parameters
    ]


def _members(kind):
    """Pydantic's are not part of the interface."""
    own = {name: x for base in kind.__mro__[::-1] if "hvdtrain" in base.__module__ for name, x in vars(base).items()}
    public = {name: x for name, x in own.items() if name == "__init__" or not name.startswith(("_", "model_"))}
    return {name: _signature(x) if inspect.isfunction(x) else [] for name, x in public.items()}


def _flags(command):
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit) as parse:
        with contextlib.suppress(SystemExit):
            main([command])
        actions = parse.call_args.args[0]._actions
    return {flag: [x.dest, x.nargs] for x in actions for flag in x.option_strings or [x.dest]}


def inventory():
    with tempfile.TemporaryDirectory() as folder, Loop(TrainConfig(output=folder, device="cpu"), Rows()) as loop:
        model = nn.Linear(1, 1)
        optimizer = loop.optimizer(model, torch.optim.SGD(model.parameters()))
    names = {name: getattr(hvdtrain, name) for name in hvdtrain.__all__}
    members = {name: _members(x) if inspect.isclass(x) else {"__call__": _signature(x)} for name, x in names.items()}
    members["Loop.optimizer()"] = {name: x for name, x in _members(type(optimizer)).items() if name != "__init__"}
    for name, instance in {"Loop": loop, "Loop.optimizer()": optimizer}.items():
        members[name] |= {attribute: [] for attribute in vars(instance) if not attribute.startswith("_")}
    return {
        "members": members,
        "settings": TrainConfig().model_dump(mode="json"),
        "flags": {command: _flags(command) for command in COMMANDS},
    }


def write(fixtures):
    expected = {}
    for train in (with_trainer, with_loop):
        train(name := train.__name__, STOPPED_AFTER)
        shutil.copy(f"{name}/last.pt", fixtures / f"{name}.pt")
        expected[name] = train(name)
    for number in range(12):
        (folder := Path("data", "train" if number < 9 else "val", "abc"[number % 3])).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (12, 10), (80 * (number % 3), 20 * number, 99)).save(folder / f"{number}.png")
    assert main(["pack", "data", "pack", "--size", "10"]) == main(["--data", "pack", *FLAGS, "--output", "run"]) == 0
    exported = str(fixtures / "export.safetensors")
    assert main(["export", "--weights", "run/last.pt", "--arch", "programs:net", "--output", exported]) == 0
    shutil.copytree("pack", fixtures / "pack")
    (fixtures / "config.yaml").write_text(Path("run/config.yaml").read_text().replace(f"{Path.cwd()}/", ""))
    torch.save(expected | {"run": last_validation("run")}, fixtures / "expected.pt")
    lines = (f' "{part}": {json.dumps(content)}' for part, content in inventory().items())
    (fixtures / "inventory.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    (target := Path(sys.argv[1]).resolve()).mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write(target)
