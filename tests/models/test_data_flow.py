"""A user's classifier is found, wherever the model defines it."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset

from hvdtrain import InputError, TrainConfig, Trainer
from hvdtrain.models import data_flow, heads, layers
from hvdtrain.step.muon import hidden_matrices
from tests.support import toy


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 7)
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(108, 20), nn.Tanh(), nn.Linear(20, 16), nn.Tanh())

    def forward(self, images):
        return self.fc(self.body(images))


class SpareLayerLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(108, 16), nn.Tanh())
        self.fc = nn.Linear(16, 7)
        self.spare = nn.Linear(16, 16)

    def forward(self, images):
        return self.fc(self.body(images))


@pytest.mark.parametrize(
    ("kind", "classes"), [(HeadFirst, "abcdefg"), (HeadFirst, ""), (SpareLayerLast, "abcdefg"), (SpareLayerLast, "")]
)
def test_a_step_is_that_of_a_plain_loop_with_a_group_for_the_head(kind, classes, capsys):
    torch.manual_seed(0)
    model, data = kind(), toy.Images(16, augment=False)
    data.classes, plain = list(classes), copy.deepcopy(model)
    config = TrainConfig(epochs=1, batch_size=16, lr=0.1, head_lr_factor=3, warmup_epochs=0, weight_decay=0)
    Trainer(config, model=model, train_data=data).fit()
    F.cross_entropy(plain(data.images), data.labels).backward()
    torch.optim.SGD([{"params": plain.body.parameters()}, {"params": plain.fc.parameters(), "lr": 0.3}], 0.1).step()
    toy.assert_same_state(model.state_dict(), plain.state_dict())
    assert re.search(r"3 times that for the head \([^)]*\bfc\b", capsys.readouterr().out)


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.Tanh())


class Gated(nn.Module):
    """Its first block and its gate are as wide as its head."""

    def __init__(self, order, outputs=7):
        super().__init__()
        torch.manual_seed(0)
        body = nn.Sequential(block(3, 7), block(7, 12), block(12, 7))
        parts = {"body": body, "gate": nn.Conv2d(7, 7, 1), "fc": nn.Linear(7, outputs)}
        for name in order.split():
            setattr(self, name, parts[name])

    def forward(self, images):
        maps = self.body(images)
        return self.fc((maps * self.gate(maps).sigmoid()).mean((2, 3)))


def named(classes="abcdefg"):
    data = toy.Images(16, augment=False)
    data.classes = list(classes)
    return data


def fitted(model, data, **settings):
    config = TrainConfig(epochs=1, batch_size=8, lr=0.01, warmup_epochs=0, **settings)
    return Trainer(config, model=model, train_data=data).fit()


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"freeze_backbone": True},
        {"head_init_std": 0.5},
        {"head_lr_factor": 10},
        {"layer_decay": 0.5},
        {"optimizer": "muon"},
        {"weights": "start", "new_head": True},
        {"weights": "start"},
    ],
    ids=" ".join,
)
def test_the_order_of_definition_changes_nothing(settings, is_wrapped):
    fitted(Gated("body gate fc"), named("gfedcba"), output="start")
    usual, unusual = Gated("body gate fc"), Gated("fc body gate")
    fitted(usual, named(), output="usual", **settings)
    fitted(unusual, Subset(named(), range(16)) if is_wrapped else named(), output="unusual", **settings)
    for name, tensor in usual.state_dict().items():
        torch.testing.assert_close(unusual.state_dict()[name], tensor, rtol=0, atol=1e-6, msg=name)


def test_a_frozen_backbone_leaves_only_the_head_to_learn():
    model = Gated("fc body gate")
    before = copy.deepcopy(model.state_dict())
    fitted(model, Subset(named(), range(16)), freeze_backbone=True)
    changed = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert changed == {"fc.weight", "fc.bias"}


def test_a_head_with_more_outputs_than_classes_beats_a_hidden_layer_with_as_many(capsys):
    fitted(Gated("body gate fc", outputs=10), named(), head_lr_factor=10)
    assert "for the head (model.fc)" in capsys.readouterr().out


def test_a_model_that_cannot_be_tried_has_its_assumed_head_named(capsys):
    model = Gated("body gate fc")
    model.register_forward_hook(lambda *_: None)
    fitted(model, named(), freeze_backbone=True)
    assert "head is taken to be its layer 'fc'" in "".join(capsys.readouterr())


def test_a_head_that_also_feeds_another_head_is_still_one():
    model = nn.ModuleDict({"coarse": nn.Linear(4, 3), "fine": nn.Linear(3, 9)})
    data_flow.remember(model, data_flow.trace(model, lambda m: (x := m.coarse(torch.ones(4)), m.fine(x))))
    assert heads.last_layer(model, 3) == ("coarse", model.coarse)


class Cosine(HeadFirst):
    def forward(self, images):
        return F.linear(F.normalize(self.body(images)), F.normalize(self.fc.weight))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.mix = nn.Linear(16, 7), nn.Linear(16, 16)

    def forward(self, images):
        return self.fc(self.mix(F.embedding(images.flatten(1).argmax(1) % 7, self.fc.weight)))


@pytest.mark.parametrize("kind", [HeadFirst, SpareLayerLast, Cosine, Tied])
def test_the_head_is_the_layer_that_gives_the_outputs(kind):
    model = kind()
    data_flow.remember(model, data_flow.trace(copy.deepcopy(model), lambda trial: trial(torch.randn(2, 3, 6, 6))))
    assert heads.last_layer(model, 0) == ("fc", model.fc)


def traced(model):
    data_flow.remember(model, data_flow.trace(copy.deepcopy(model), lambda trial: trial(torch.randn(2, 3, 6, 6))))
    return model


class EarlyCosine(Gated):
    def forward(self, images):
        weight = F.normalize(self.fc.weight)
        return F.linear(F.normalize(self.body(images).mean((2, 3))), weight)


def test_a_weight_is_placed_where_it_meets_the_data():
    model = traced(EarlyCosine("body fc"))
    depths = layers.depths_below_head(model)
    assert [depths[f"{name}.weight"] for name in ("body.0.0", "body.1.0", "body.2.0", "fc")] == [3, 2, 1, 0]
    assert heads.tensor_names(model, 7) == ["fc.weight", "fc.bias"]


def test_muon_leaves_out_the_layer_that_runs_first():
    model = traced(HeadFirst())
    assert hidden_matrices(model) == {model.body[3].weight}


class Projecting(HeadFirst):
    def __init__(self, width, is_first):
        super().__init__()
        self.proj, self.is_first = nn.Sequential(nn.Linear(16, 12), nn.Tanh(), nn.Linear(12, width)), is_first

    def forward(self, images):
        features = self.body(images)
        scores, projection = self.fc(features), self.proj(features)
        return (projection, scores) if self.is_first else (scores, projection)


def learners(model, loss=None, **settings):
    data, before = toy.Images(16, augment=False), copy.deepcopy(model.state_dict())
    data.classes = []
    config = TrainConfig(epochs=1, batch_size=8, lr=0.01, warmup_epochs=0, freeze_backbone=True, **settings)
    Trainer(config, model=model, train_data=data, loss=loss).fit()
    return {name.rpartition(".")[0] for name, x in model.state_dict().items() if not torch.equal(x, before[name])}


@pytest.mark.parametrize("num_classes", [None, 7])
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("width", [4, 10])
def test_the_classifier_learns_beside_a_projection(width, is_first, num_classes):
    def loss(outputs, targets):
        return F.cross_entropy(outputs[is_first], targets) + outputs[not is_first].square().mean()

    found = learners(Projecting(width, is_first), loss, num_classes=num_classes)
    assert found == ({"fc"} if num_classes else {"fc", "proj.2"})


class Embedding(HeadFirst):
    def forward(self, images):
        return super().forward(images) if self.training else self.body(images)


def test_a_classifier_that_is_used_only_in_training_is_the_head():
    assert learners(Embedding()) == {"fc"}


class Discriminating(HeadFirst):
    def __init__(self, width):
        super().__init__()
        self.discriminator = nn.Linear(7, width)

    def forward(self, images):
        scores = super().forward(images)
        return scores, self.discriminator(scores.softmax(1))


def loss_of_two(outputs, targets):
    return F.cross_entropy(outputs[0], targets) + outputs[1].square().mean()


@pytest.mark.parametrize("width", [1, 2])
def test_scores_that_feed_another_output_need_the_number_of_classes(width):
    with pytest.raises(InputError, match=r"'fc' and 'discriminator'.*Set num_classes"):
        learners(Discriminating(width), loss_of_two)
    assert learners(Discriminating(width), loss_of_two, num_classes=7) == {"fc"}


class WithFeatures(HeadFirst):
    def forward(self, images):
        features = self.body(images)
        return self.fc(features), features


def test_features_beside_the_scores_are_no_head():
    assert learners(WithFeatures(), loss_of_two) == {"fc"}


@pytest.mark.parametrize("make", [lambda: Projecting(4, False), lambda: Discriminating(2)])
def test_a_subset_keeps_its_classes_if_any_output_fits_them(make):
    model = make()
    config = TrainConfig(epochs=1, batch_size=8, freeze_backbone=True, output="run")
    Trainer(config, model=model, train_data=Subset(named(), range(16)), loss=loss_of_two).fit()
    assert torch.load("run/last.pt")["classes"] == list("abcdefg")
    assert list(heads.of_every_task(model, 7)) == ["fc"]


class Concatenating(HeadFirst):
    def __init__(self):
        super().__init__()
        self.fc = nn.ModuleList([nn.Linear(16, 3), nn.Linear(16, 4)])

    def forward(self, images):
        features = self.body(images)
        return torch.cat([part(features) for part in self.fc], 1)


def test_concatenated_heads_all_learn():
    assert learners(Concatenating()) == {"fc.0", "fc.1"}


class BareHead(HeadFirst):
    def __init__(self):
        super().__init__()
        self.fc = nn.Parameter(torch.randn(7, 16))

    def forward(self, images):
        return F.normalize(self.body(images)) @ F.normalize(self.fc).T


@pytest.mark.parametrize("settings", [{"freeze_backbone": True}, {"head_lr_factor": 10}], ids=" ".join)
@pytest.mark.parametrize("classes", ["", "abcdefg"])
def test_the_layer_before_a_bare_parameter_does_not_pass_for_the_head(classes, settings):
    with pytest.raises(InputError, match="its classifier cannot be found"):
        fitted(BareHead(), named(classes), **settings)
