"""Distillation, layer decay, timm's optimizers and constructor arguments, against plain arithmetic."""

from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import save_file

from hvdtrain import Callback, InputError, TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.models import layers
from hvdtrain.models.small_cnn import small_cnn
from hvdtrain.step.task import Task
from tests.support import jobs, pictures, toy
from tests.support.tiers import extended

TINY_DEIT = {"depth": 1, "embed_dim": 12, "num_heads": 1}


@pytest.fixture
def data():
    return str(pictures.data_set(Path("data")))


@pytest.mark.parametrize(
    ("kind", "arch"), [("hard", "small_cnn"), ("soft", "small_cnn"), ("hard", "timm:deit_tiny_distilled_patch16_224")]
)
def test_distillation_is_deits(data, kind, arch, monkeypatch):
    Path("classes.txt").write_text("red\nblue\ngreen\n")
    own = {"classes": "classes.txt", "mean": 0.5, "std": 0.1}  # neither is the student's
    Trainer(TrainConfig(data=data, arch="small_cnn", epochs=3, batch_size=8, output="teacher", **own)).fit()
    (teacher := small_cnn(3).eval()).load_state_dict(jobs.load("teacher/last.pt")["state_dict"])
    seen, outputs_of = [], Task.outputs
    monkeypatch.setattr(Task, "outputs", lambda *x: seen.append((x[2], y := outputs_of(*x))) or y)
    config = TrainConfig(
        data=data, arch=arch, model_kwargs=TINY_DEIT if "deit" in arch else (), image_size=32, mean=0.4, std=0.2,
        teacher="small_cnn", teacher_weights="teacher/last.pt", distillation=kind, distillation_alpha=0.7,
        distillation_tau=3, max_steps=1, output="run",
    )  # fmt: skip
    Trainer(config).fit()

    batch, outputs = next(pair for pair in seen if pair[0].size == 24)
    of_labels, of_teacher = outputs if "deit" in arch else (outputs, outputs)
    taught = teacher((batch.inputs * 0.2 + 0.4 - 0.5) / 0.1)[:, [1, 2, 0]]
    soft = (F.softmax(taught / 3, 1) * (F.log_softmax(taught / 3, 1) - F.log_softmax(of_teacher / 3, 1))).mean() * 9
    distilled = soft if kind == "soft" else F.cross_entropy(of_teacher, taught.argmax(1))
    expected = 0.3 * F.cross_entropy(of_labels, batch.targets) + 0.7 * distilled
    assert jobs.records("run", "step")[0]["loss"] == pytest.approx(expected.item(), abs=1e-5)

    save_file(small_cnn(3).state_dict(), "other.safetensors")
    with pytest.raises(InputError, match="other teacher"):
        Trainer(config.replace(teacher_weights="other.safetensors", max_steps=2)).fit()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--teacher small_cnn", "Give --teacher-weights"),
        ("--teacher resnet81", "--teacher resnet81 is not a known model"),
        ("--teacher small_cnn --teacher-weights five.safetensors", "scores 5 classes, but the data has 3"),
        ("--teacher resnet18 --teacher-weights five.safetensors", "Give the --teacher, "),
        ("--teacher small_cnn --teacher-weights none.pt", "--teacher-weights none.pt"),
        ("--optimizer timm:adamx --lr 1", "Did you mean timm:adam"),
        ("--optimizer timm:adan", "Give --lr"),
        ("--optimizer timm:adahessian --lr 1", "second derivatives"),
        ("--optimizer adamw --opt-kwargs depth=1", "cannot be built"),
        ("--model-kwargs depth", "NAME=VALUE"),
        ("--model-kwargs depth=1", "small_cnn cannot be built with depth"),
        ("--model-kwargs checkpoint_path=x.pt", "cannot set checkpoint_path"),
        ("--drop-path 0.1", "finds no residual blocks"),
        ("--auto-augment rand-m9-std0.5", "rand-m9-mstd0.5-inc1"),
    ],
)
def test_a_wrong_ingredient_gets_one_message(data, flags, message, capsys):
    save_file(small_cnn(5).state_dict(), "five.safetensors")
    assert main(["--data", data, "--arch", "small_cnn", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_constructor_arguments_follow_the_weights(data):
    config = TrainConfig(data=data, arch="timm:deit_tiny_patch16_224", model_kwargs=TINY_DEIT, image_size=32, epochs=1)
    result = Trainer(config.replace(output="run")).fit()
    assert main(["export", "--weights", "run/last.pt", "--output", "model.safetensors"]) == 0
    for weights in ("run/last.pt", "model.safetensors"):
        assert Trainer(TrainConfig(data=data, weights=weights)).validate() == result.validation
    assert main(["--config", "run/config.yaml", "--output", "again"]) == 0
    assert jobs.records("again", "validation")[0]["model_digest"] == result.model_digest


def test_weights_without_a_head_are_fine_tuned(data, capsys):
    save_file(timm.create_model("resnet10t", num_classes=0).state_dict(), "backbone.safetensors")
    words = ["--data", data, "--arch", "timm:resnet10t", "--weights", "backbone.safetensors", "--image-size", "32"]
    assert main([*words, "--max-steps", "1"]) == 0
    assert "has no head, so the head starts afresh" in "".join(capsys.readouterr())
    assert main(["eval", *words]) == 2
    assert "lacks fc.weight" in capsys.readouterr().err


def test_torchvisions_models_decay_from_the_head_to_the_stem():
    with torch.device("meta"):
        vit, resnet = (
            layers.depths_below_head(torchvision.models.get_model(name)) for name in ("vit_b_16", "resnet18")
        )
    assert [resnet[f"{name}.weight"] for name in ("conv1", "layer1.0.bn2", "layer4.1.conv1", "fc")] == [9, 8, 1, 0]
    names = ("class_token", "encoder.pos_embedding", "encoder.layers.encoder_layer_11.ln_1.bias", "heads.head.bias")
    assert [vit[name] for name in names] == [13, 13, 1, 0]


def test_layer_decay_reaches_the_optimizer_and_layers_that_are_unfrozen_later(data):
    class Unfreeze(Callback):
        def on_step(self, trainer):
            trainer.model.requires_grad_(True)

    config = TrainConfig(
        data=data, arch="resnet18", image_size=32, layer_decay=0.5, freeze_backbone=True, lr=0.1, schedule="constant",
        warmup_epochs=0, batch_size=8, max_steps=3,
    )  # fmt: skip
    (trainer := Trainer(config, callbacks=[Unfreeze()])).fit()
    rates = {parameter: group["lr"] for group in trainer.optimizer.param_groups for parameter in group["params"]}
    assert [rates[trainer.model.fc.weight], rates[trainer.model.conv1.weight]] == [0.1, 0.1 / 2**9]


def test_the_lr_scale_of_your_own_groups_is_kept():
    net = toy.model()
    groups = [{"params": net[:3].parameters(), "lr_scale": 0.25}, {"params": net[3:].parameters()}]
    (trainer := toy.trainer(net=net, optimizer=lambda _: torch.optim.SGD(groups, 1), max_steps=1)).fit()
    slow, fast = (group["lr"] for group in trainer.optimizer.param_groups)
    assert slow == fast / 4


@pytest.mark.parametrize(
    "name", ["adan", "adafactorbv", extended("kron"), "lion", "muon", "nadamw", "rmsproptf", "sgdp"]
)
def test_timms_optimizers_resume_exactly(name):
    settings = {"optimizer": f"timm:{name}", "lr": 0.01, "max_steps": 6}

    def fit(output, **more):
        config = TrainConfig(**toy.SETTINGS | settings | more, output=output)
        return Trainer(config, model=toy.model(), train_data=toy.Images()).fit().model_digest

    halfway = fit("resumed", max_steps=3)
    assert halfway != fit("resumed") == fit("whole")
