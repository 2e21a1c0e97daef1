"""--lr auto chooses a rate, stores it, and leaves no trace in the run."""

import os
import signal
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from hvdtrain import Callback, InputError, Loop, TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.errors import HvdtrainError
from hvdtrain.run import defaults
from tests.support import jobs, pictures, toy
from tests.support.flags import parse_config


def stored(folder):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


def fit(output, settings=None, **parts):
    config = TrainConfig(**toy.SETTINGS | {"lr": "auto", "loader_workers": 0} | (settings or {}), output=output)
    return Trainer(config, **{"model": toy.model(), "train_data": toy.Images()} | parts).fit()


class Steps(Callback):
    def __init__(self):
        self.seen = []

    def on_step(self, trainer):
        self.seen.append(trainer.step)


class Remembering(nn.Module):
    """Keeps state in each way that is not a parameter, and lets all of it change its output."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.calls, self.history, self.plain = 0, [], torch.zeros(())
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.history.append(1)
            self.plain += 1
            self.mean.lerp_(x.detach().mean(), 0.1)
        noise = torch.rand((), generator=self.generator)
        return x * (1 + (self.calls + len(self.history) + self.plain + noise) / 1000) - self.mean.clone()


@pytest.mark.parametrize(
    "more",
    [
        {"ema_decay": 0.9},
        {"exact": True, "optimizer": "adamw", "mixup_alpha": 0.2, "num_classes": 7},
        {"freeze_backbone": True, "num_classes": 7, "drop_last": True, "repeats": 2},
    ],
)
def test_the_run_is_that_of_the_chosen_rate(more):
    def run(output, lr):
        steps, net = Steps(), nn.Sequential(Remembering(), toy.model())
        result = fit(output, more | {"lr": lr}, model=net, callbacks=[steps], val_data=toy.Images(20, augment=False))
        return result.model_digest, result.validation, steps.seen, jobs.load(f"{output}/last.pt").get("state_dict_ema")

    *searched, searched_ema = run("auto", "auto")
    *given, given_ema = run("given", stored("auto")["lr"])
    assert searched == given
    torch.testing.assert_close(searched_ema, given_ema, rtol=0, atol=0)


def test_a_loss_that_refers_to_the_model_leaves_no_trace_either():
    def run(output, lr):
        net = toy.model()

        def loss(scores, targets):
            return nn.functional.cross_entropy(scores, targets) + net[0].weight.square().sum()

        return fit(output, {"lr": lr}, model=net, loss=loss).model_digest

    assert run("auto", "auto") == run("given", stored("auto")["lr"])


def test_the_choice_is_shown_and_stored_and_a_resume_does_not_search(capsys):
    whole = fit("whole")
    rate = stored("whole")["lr"]
    assert stored("whole")["lr_searched"] is True
    assert f"{rate:g} (chosen by --lr auto)" in capsys.readouterr().out
    fit("parts", {"max_steps": 7})
    assert "trials" in capsys.readouterr().out
    assert fit("parts").model_digest == whole.model_digest
    resumed = capsys.readouterr().out
    assert "trials" not in resumed and "chosen by --lr auto" in resumed
    assert not parse_config("train", ["--config", "whole/config.yaml", "--lr", "0.3"]).lr_searched


def test_a_run_with_a_given_rate_is_not_resumed_with_auto():
    fit("run", {"lr": 0.05, "max_steps": 1})
    assert "lr_searched" not in stored("run")
    with pytest.raises(InputError, match=r"--lr auto \(the run has --lr 0.05\)"):
        fit("run")


def test_the_trials_read_no_validation_sample():
    read = []

    class Watched(toy.Images):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    fit("auto", val_data=Watched(20))
    with_search = len(read)
    fit("given", {"lr": stored("auto")["lr"]}, val_data=Watched(20))
    assert len(read) == 2 * with_search


@pytest.mark.parametrize("exact", [False, True])
def test_a_trial_that_diverges_is_only_a_bad_trial(exact, capsys):
    def explosive(scores, targets):
        return 100 * (scores[:, 0] - targets).pow(2).mean()

    net = nn.Sequential(nn.Flatten(), nn.Linear(108, 1))
    fit("run", {"exact": exact, "epochs": 30, "max_steps": 2, "log_every": 50}, model=net, loss=explosive)
    assert "diverged" in capsys.readouterr().out
    assert stored("run")["lr"] < 1e-3


def test_a_loss_that_is_never_finite_is_explained():
    with pytest.raises(HvdtrainError, match="no rate with a finite loss"):
        fit("run", loss=lambda scores, _: scores.mean() * float("nan"))


def test_a_stop_signal_ends_the_search_and_leaves_the_model_as_it_was(capsys):
    net, calls = toy.model(), []

    def loss(scores, targets):
        calls.append(1)
        if len(calls) == 10:
            os.kill(os.getpid(), signal.SIGTERM)
        return nn.functional.cross_entropy(scores, targets)

    with pytest.raises(SystemExit) as stopped:
        fit("run", model=net, loss=loss)
    assert stopped.value.code == 143 and "Stopped during the search" in capsys.readouterr().out
    assert not Path("run").exists()
    toy.assert_same_state(net.state_dict(), toy.model().state_dict(), parameters=0, statistics=0)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        images = toy.Images(augment=False)
        return (images[index] for index in range(len(images)))


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"optimizer": torch.optim.Adam}, "rules out optimizer="),
        ({"scheduler": torch.optim.lr_scheduler.ConstantLR}, "rules out optimizer= and scheduler="),
        ({"train_data": Stream()}, "a stream has none"),
        ({"train_data": toy.Images(5)}, "8 training images or more"),
    ],
)
def test_what_cannot_be_tried_is_refused(parts, reason):
    with pytest.raises(InputError, match=reason):
        fit("run", **parts)


def test_a_loop_refuses_it():
    with pytest.raises(InputError, match="your own loop"), Loop(TrainConfig(lr="auto"), toy.Images()):
        pass


def test_a_mistyped_rate_names_auto():
    with pytest.raises(InputError, match="a valid number, or auto"):
        TrainConfig(lr="atuo")


@pytest.mark.parametrize("script", ["torchvision", "timm", "deit", "convnext"])
def test_other_scripts_command_lines_take_it(script):
    assert parse_config("train", ["--defaults-of", script, "--model", "resnet18", "--lr", "auto"]).lr == "auto"


def test_a_transformers_search_starts_from_the_lowered_rate_with_the_faster_head():
    config = TrainConfig(recipe="finetune", optimizer="adamw", lr=5e-4)
    lowered = defaults.for_model(config, {"lr": "auto"}, nn.LayerNorm(4))
    assert (lowered.lr, lowered.head_lr_factor) == (2e-5, 25)


def test_a_dry_run_says_what_the_search_would_cost(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("hvdtrain.forecast.timed_steps.SECONDS", 0.05)
    words = f"--data {pictures.data_set(tmp_path / 'data')} --arch small_cnn --loader-workers 0 --lr auto --dry-run"
    assert not main(words.split())
    assert "--lr auto would first take" in "".join(capsys.readouterr())


def test_a_regression_searches_too(tmp_path):
    pictures.class_folders(tmp_path / "data", 6)
    rows = [f"{path},{len(path.name)}" for path in sorted(tmp_path.glob("data/*/*.jpg"))]
    Path("values.csv").write_text("\n".join(["file,label", *rows]))

    def run(output, lr):
        config = TrainConfig(data="values.csv", regression=True, arch="small_cnn", epochs=2, loader_workers=0)
        return Trainer(config.replace(lr=lr, output=output)).fit().model_digest

    assert run("auto", "auto") == run("given", stored("auto")["lr"])


@pytest.mark.launch
@pytest.mark.extended
def test_workers_agree_and_an_exact_search_is_the_same_on_any_number(tmp_path):
    results = {}
    for launch in ("1", "2"):
        (tmp_path / launch).mkdir()
        results[launch] = jobs.results_of("tests.workers.lr_auto", launch=launch, folder=tmp_path / launch)
    (alone,), (first, second) = results.values()
    assert alone["exact"] == first["exact"] == second["exact"]
    assert first["auto"] == second["auto"] == first["given"]
    toy.assert_same_state(first["cached"], alone["cached"])
