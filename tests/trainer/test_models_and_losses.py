"""Models of real libraries, and the corners of modes, losses and schedulers."""

import copy
import importlib
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import TensorDataset

from hvdtrain import Callback, InputError, Mean, TrainConfig, Trainer
from tests.support import jobs, toy

SETTINGS = {
    **{"epochs": 4, "batch_size": 24, "lr": 0.1, "momentum": 0, "weight_decay": 0, "warmup_epochs": 0},
    **{"schedule": "constant", "loader_workers": 0, "tensorboard": False, "device": "cpu", "output": "run"},
}


def images():
    torch.manual_seed(0)
    labels = torch.arange(24) % 3
    return TensorDataset(torch.randn(24, 3, 16, 16) + labels.view(-1, 1, 1, 1), labels)


def trainer(model, data=None, parts=None, **settings):
    data = data or images()
    return Trainer(TrainConfig(**SETTINGS | settings), model=model, train_data=data, val_data=data, **parts or {})


def small_resnet():
    transformers = importlib.import_module("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3, hidden_act="gelu")
    transformers.ResNetForImageClassification(config).save_pretrained("saved")
    return transformers.ResNetForImageClassification.from_pretrained("saved")


def with_loralib():
    lora = importlib.import_module("loralib")
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), lora.Linear(12, 8, r=2), nn.Tanh(), nn.Linear(8, 3))


def with_peft():
    peft = importlib.import_module("peft")
    settings = peft.LoraConfig(r=2, target_modules=["convolution"], modules_to_save=["classifier"])
    return peft.get_peft_model(small_resnet(), settings)


class OnABackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = small_resnet().resnet, nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.backbone(x).pooler_output.flatten(1))


def scores_of(outputs):
    return getattr(outputs, "logits", outputs)


@pytest.mark.parametrize("make", [with_loralib, with_peft, OnABackbone])
def test_models_of_other_libraries_train_as_in_a_plain_loop_also_across_a_resume(make):
    inputs, labels = images().tensors
    reference, first, second = (copy.deepcopy(model) for model in [make()] * 3)
    before = copy.deepcopy(reference.state_dict())
    trainer(first, max_steps=2).fit()
    result = trainer(second).fit()
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        F.cross_entropy(scores_of(reference.train()(inputs)), labels).backward()
        optimizer.step()
        loss = F.cross_entropy(scores_of(reference.eval()(inputs)), labels).item()
    expected = reference.train().state_dict()
    torch.testing.assert_close(second.state_dict(), expected, rtol=0, atol=1e-4)
    assert result.validation.loss == pytest.approx(loss, abs=1e-4)
    learnt = [name for name, parameter in reference.named_parameters() if parameter.requires_grad]
    assert any(not torch.equal(before[name], expected[name]) for name in learnt if "lora_B" in name or "conv" in name)
    assert trainer(make().eval(), weights="run/last.pt").validate().loss == pytest.approx(loss, abs=1e-4)


def test_a_language_models_own_loss_counts_each_token_once():
    transformers = importlib.import_module("transformers")
    torch.manual_seed(0)
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    sizes = {"vocab_size": 9, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropout))
    tokens = torch.randint(9, (24, 8))
    labels = tokens.masked_fill(torch.arange(8) > torch.randint(1, 8, (24, 1)), -100)
    reference = copy.deepcopy(model)
    step = {"step": lambda model, batch: model(batch[0], labels=batch[1]).loss}
    result = trainer(model, TensorDataset(tokens, labels), step, epochs=1, batch_size=5, global_batch_size=24).fit()
    reference(tokens, labels=labels).loss.backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-5)
    assert result.validation.loss == pytest.approx(reference(tokens, labels=labels).loss.item(), abs=1e-5)


def flat():
    torch.manual_seed(1)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))


@pytest.mark.parametrize("how", ["compiled", "fp16_allreduce"])
def test_a_weighted_loss_adds_up_when_it_is_compiled_or_sent_in_half_precision(how):
    loss = nn.CrossEntropyLoss(torch.tensor([0.1, 1.0, 9.0]))
    whole, pieces = flat(), flat()
    trainer(whole, parts={"loss": loss}).fit()
    parts = {"loss": torch.compile(loss, backend="eager") if how == "compiled" else loss}
    is_half = how == "fp16_allreduce"
    trainer(pieces, parts=parts, output="pieces", batch_size=3, global_batch_size=24, fp16_allreduce=is_half).fit()
    torch.testing.assert_close(pieces.state_dict(), whole.state_dict(), rtol=0, atol=1e-6)


def test_a_loss_that_is_one_weighted_mean_costs_no_extra_pass():
    model, passes = flat(), []
    model.register_forward_hook(lambda model, *_: passes.append(model.training))
    loss = nn.CrossEntropyLoss(torch.tensor([0.1, 1.0, 9.0]))
    trainer(model, parts={"loss": loss}, epochs=1, batch_size=6, global_batch_size=24).fit()
    assert passes == [True] * 4 + [False] * 4


def test_a_loss_that_the_model_computes_adds_up_and_measuring_leaves_no_trace():
    class WithLoss(nn.Sequential):
        calls = 0

        def forward(self, images, labels):
            self.calls += self.training
            scores = super().forward(images)
            return {"loss": F.cross_entropy(scores, labels, torch.tensor([0.1, 1.0, 9.0])) + scores.square().mean()}

    data, parts = TensorDataset(*images().tensors, images().tensors[1]), {"loss": lambda outputs, _: outputs["loss"]}
    whole, pieces = WithLoss(flat()), WithLoss(flat())
    expected = trainer(whole, data, parts).fit().validation.loss
    result = trainer(pieces, data, parts, output="pieces", batch_size=4, global_batch_size=24).fit()
    torch.testing.assert_close(pieces.state_dict(), whole.state_dict(), rtol=0, atol=1e-6)
    assert (result.validation.loss, pieces.calls) == (pytest.approx(expected, abs=1e-6), 4 * 6)


def test_a_second_stage_trains_the_norms_that_the_first_has_frozen():
    model = nn.Sequential(nn.BatchNorm2d(3), flat())
    trainer(model, freeze_backbone=True).fit()
    assert model[0].num_batches_tracked == 0
    trainer(model.requires_grad_(True), output="second").fit()
    assert model[0].num_batches_tracked == 4


def test_a_summed_loss_is_refused():
    with pytest.raises(InputError, match="reduction='mean'"):
        trainer(flat(), parts={"loss": nn.CrossEntropyLoss(reduction="sum")}).fit()


def test_no_trial_pass_calls_a_step_function():
    calls = []

    def step(model, batch):
        calls.append((model.training, len(batch[0])))
        return F.cross_entropy(model(batch[0]), batch[1])

    trainer(nn.Sequential(nn.Conv2d(3, 3, 1), flat()), parts={"step": step}, epochs=1).fit()
    assert calls == [(True, 24), (False, 24)]


def test_an_overridden_train_is_asked_again_in_each_epoch():
    class Thawing(nn.Sequential):
        is_frozen = True

        def train(self, mode=True):
            super().train(mode)[0].train(mode and not self.is_frozen)
            return self

    class Thaw(Callback):
        def on_validation(self, trainer, result):
            trainer.model.is_frozen = trainer.epoch < 3

    model = Thawing(nn.BatchNorm2d(3), flat())
    trainer(model, parts={"callbacks": [Thaw()]}).fit()
    assert model[0].num_batches_tracked == 1


def test_a_frozen_backbones_statistics_survive_a_callback_that_calls_train():
    class Peek(Callback):
        def on_step(self, trainer):
            trainer.model.eval().train()

    model = toy.model()
    toy.trainer("run", net=model, callbacks=[Peek()], freeze_backbone=True, num_classes=7, loader_workers=0).fit()
    assert not model[1].running_mean.any()


def regression():
    return TensorDataset(images().tensors[0], torch.randn(24, 3))


def test_there_is_no_accuracy_without_classes():
    result = trainer(flat(), regression(), {"loss": F.mse_loss}).fit()
    assert result.validation.metrics.keys() == {"loss"}
    assert "acc1" not in jobs.records("run", "validation")[-1]
    with pytest.raises(InputError, match="best_metric is macro_f1"):
        trainer(flat(), regression(), {"loss": F.mse_loss}, best_metric="macro_f1", output="other").fit()


def test_the_training_accuracy_leaves_out_ignored_samples():
    data = images()
    data.tensors[1][::2] = -100
    result = trainer(flat(), data, lr=0, epochs=1).fit()
    hits = (flat()(data.tensors[0]).argmax(1) == data.tensors[1]).sum().item()
    assert jobs.records("run", "step")[0]["acc1"] == result.validation.metrics["acc1"] == 100 * hits / 12 > 0


@pytest.mark.parametrize(
    ("mode", "settings", "watched"),
    [
        ("min", {"best_metric": "balanced_acc"}, "loss"),
        ("max", {"best_metric": "balanced_acc"}, "balanced_acc"),
        ("max", {"best_metric": "loss"}, "acc1"),
        ("min", {"best_metric": "spread", "best_mode": "min"}, "spread"),
        ("min", {"best_metric": "spread", "best_mode": "max"}, "loss"),
        ("max", {"best_metric": "spread", "best_mode": "min"}, "acc1"),
    ],
)
def test_a_plateau_scheduler_watches_what_improves_in_its_direction(mode, settings, watched):
    made = []
    parts = {
        "scheduler": lambda optimizer: made.append(ReduceLROnPlateau(optimizer, mode)) or made[0],
        "metrics": {"spread": Mean(lambda outputs, _: outputs.std(1))},
    }
    uneven = TensorDataset(*images()[[0, 1, 2, 3, 6, 9, 12]])
    metrics = trainer(flat(), uneven, parts, epochs=1, **settings).fit().validation.metrics
    assert [name for name in metrics if metrics[name] == made[0].best] == [watched]


def test_a_rising_plateau_scheduler_is_refused_where_nothing_rises():
    parts = {"loss": F.mse_loss, "scheduler": lambda optimizer: ReduceLROnPlateau(optimizer, "max")}
    with pytest.raises(InputError, match="mode='min'"):
        trainer(flat(), regression(), parts).fit()


@pytest.mark.parametrize("part", ["step", "loss"])
def test_a_loss_that_the_model_begins_to_compute_in_mid_run_is_weighed_by_its_divisor(part):
    class Late(nn.Linear):
        has_loss = False

        def forward(self, x):
            scores, targets = super().forward(x.mean((2, 3))), x.mean((1, 2, 3)).round().long()
            return scores, F.cross_entropy(scores, targets, ignore_index=0) if self.has_loss else 0

    def loss(outputs, targets):
        return F.cross_entropy(outputs[0], targets) + outputs[1]

    class Begin(Callback):
        def on_step(self, trainer):
            trainer.model.has_loss = trainer.step >= 2

    def trained(batch_size):
        torch.manual_seed(0)
        parts = {"loss": loss} if part == "loss" else {"step": lambda net, batch: loss(net(batch[0]), batch[1])}
        model, output = Late(3, 3), f"run{batch_size}"
        trainer(
            model, None, parts | {"callbacks": [Begin()]}, batch_size=batch_size, global_batch_size=24, output=output
        ).fit()
        return model.state_dict()

    whole = trained(24)
    for batch_size in (4, 20):
        toy.assert_same_state(trained(batch_size), whole)


def test_a_step_may_copy_its_model_and_read_its_signature():
    copies = []

    def step(model, batch):
        loss = F.cross_entropy(model(batch[0].mean((2, 3))), batch[1])
        copies.append((copy.deepcopy(model), list(inspect.signature(model.forward).parameters)))
        return loss

    trainer(nn.Linear(3, 3), parts={"step": step}).fit()
    assert copies and all(vars(x).keys() == vars(nn.Linear(3, 3)).keys() and names == ["input"] for x, names in copies)
