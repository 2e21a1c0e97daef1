"""The user's own data sets give what they would in a plain loop, with loaders and without."""

import importlib
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset
from torchvision.transforms import v2

from hvdtrain import Callback, InputError, Loop, TrainConfig, Trainer
from hvdtrain.data.loading import copies
from hvdtrain.data.own import changes
from tests.support import jobs
from tests.support.tiers import cases, extended

SETTINGS = {"epochs": 3, "batch_size": 4, "lr": 0.01, "tensorboard": False, "device": "cpu", "output": "run"}
MODULE_GENERATOR = np.random.default_rng(3)


class Level(Dataset):
    """Each sample is its level: from an attribute, a transform, a long table or the class."""

    of_class = 0

    def __init__(self):
        self.level, self.transforms, self.table = 0, [{"add": 0}], np.zeros(100_000)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full([2], self.level + self.transforms[0]["add"] + self.table[-1] + self.of_class).float(), 0


CHANGES = {
    "attribute": lambda data, level: setattr(data, "level", level),
    "transform": lambda data, level: data.transforms[0].update(add=level),
    "table": lambda data, level: data.table.fill(level),
    "class": lambda data, level: setattr(Level, "of_class", level),
}


def first_values(train, val=None, callbacks=(), **settings):
    """Returns each batch's first values, in training and in validation."""
    seen = {True: [], False: []}

    def step(model, batch):
        seen[model.training].append(batch[0].flatten(1)[:, 0].tolist())
        return model(batch[0].flatten(1)[:, :2].float()).square().mean()

    config = TrainConfig(**SETTINGS | settings)
    Trainer(config, model=nn.Linear(2, 2), train_data=train, val_data=val, step=step, callbacks=callbacks).fit()
    return seen[True], seen[False]


@pytest.mark.launch
@pytest.mark.parametrize("change", cases(["transform"], CHANGES))
def test_a_change_between_epochs_reaches_the_loaders(change, monkeypatch):
    monkeypatch.setattr(Level, "of_class", 0)
    monkeypatch.setattr(copies, "_FIRST_PAUSE", 0)  # so that new loaders start at once
    data = Level()

    class Raise(Callback):
        def on_validation(self, trainer, result):
            if trainer.epoch == 1:
                CHANGES[change](data, 5)

    trained, scored = first_values(data, data, [Raise()], loader_workers=1)
    assert trained == [[0] * 4] * 4 + [[5] * 4] * 8
    assert scored == [[0] * 4] * 4 + [[5] * 4] * 8


@pytest.mark.launch
def test_a_change_after_a_step_holds_from_the_next_step():
    data = Level()

    class Raise(Callback):
        def on_step(self, trainer):
            data.level = trainer.step

    assert first_values(data, None, [Raise()], loader_workers=1)[0] == [[step] * 4 for step in range(12)]


@pytest.mark.extended
@pytest.mark.launch
def test_a_change_in_an_own_loop_reaches_the_loaders():
    data, seen, net = Level(), [], nn.Linear(2, 2)
    with Loop(TrainConfig(**SETTINGS, loader_workers=1), data) as loop:
        optimizer = loop.optimizer(net, torch.optim.SGD(net.parameters()))
        for epoch in loop.epochs():
            data.level = epoch
            for step in loop.steps():
                for x, _ in step:
                    seen.append(x[0, 0].item())
                    optimizer.backward(net(x).mean())
                optimizer.step()
    assert seen == [0] * 4 + [1] * 4 + [2] * 4


def test_a_change_of_length_is_refused():
    data = Subset(Level(), list(range(8)))

    class Grow(Callback):
        def on_step(self, trainer):
            data.indices.append(9)

    with pytest.raises(InputError, match="had 8 samples and now has 9"):
        first_values(data, None, [Grow()], loader_workers=0)


class Drawing(Dataset):
    """A sample's first value mixes a draw of each kind of generator."""

    def __init__(self):
        hidden, self.lazy = np.random.RandomState(1), None
        self.draws = [random.Random(2).random, lambda: hidden.rand()]
        self.of_torch = torch.Generator().manual_seed(4)

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.lazy = self.lazy or np.random.default_rng(5)
        draws = [draw() for draw in self.draws], MODULE_GENERATOR.random(), self.lazy.random()
        mixed = sum(draws[0]) + draws[1] + draws[2] + torch.rand((), generator=self.of_torch).item()
        return torch.full([2], mixed, dtype=torch.float64), 0


def augmented_by_albumentations():
    albumentations = importlib.import_module("albumentations")
    steps = [albumentations.RandomBrightnessContrast(p=1), albumentations.OneOf([albumentations.GaussNoise(p=1)], p=1)]

    class Augmented(Dataset):
        transform = albumentations.Compose(steps, seed=7)

        def __len__(self):
            return 16

        def __getitem__(self, index):
            return self.transform(image=np.full((4, 4, 3), 0.5, np.float32))["image"], 0

    return Augmented()


@pytest.mark.launch
@pytest.mark.parametrize("make", [Drawing, extended(augmented_by_albumentations)])
def test_own_generators_follow_the_sample_on_any_loaders_and_across_a_resume(make, capsys):
    alone = first_values(make(), loader_workers=0, exact=True)[0]
    before = first_values(make(), loader_workers=2, exact=True, output="other", max_steps=5)[0]
    assert "loads for itself" not in capsys.readouterr().err
    assert before + first_values(make(), loader_workers=0, exact=True, output="other")[0] == alone
    inside = [value for batch in alone for value in batch if value not in (0, 1)]  # which clipping gives
    assert len(set(inside)) == len(inside) > 24


def test_pipelines_that_are_seeded_alike_stay_in_step_and_their_steps_do_not():
    albumentations = importlib.import_module("albumentations")
    corners = np.arange(4, dtype=np.float32).reshape(2, 2, 1)

    class Pairs(Level):
        def __init__(self):
            flips = (albumentations.HorizontalFlip, albumentations.VerticalFlip)
            self.pipelines = [albumentations.Compose([flip() for flip in flips], seed=7) for _ in range(2)]
            self.turns = [np.random.RandomState(3) for _ in range(2)]

        def __getitem__(self, index):
            image, mask = (pipeline(image=corners)["image"][0, 0, 0] for pipeline in self.pipelines)
            is_aligned = image == mask and self.turns[0].rand() == self.turns[1].rand()
            return torch.full([2], image if is_aligned else -1), 0

    assert {value for batch in first_values(Pairs(), loader_workers=0)[0] for value in batch} == {0, 1, 2, 3}


def test_a_run_leaves_the_users_generators_as_they_were():
    state = MODULE_GENERATOR.bit_generator.state
    first_values(Drawing(), loader_workers=0)
    assert MODULE_GENERATOR.bit_generator.state == state


class Unseeded(Level):
    def __getitem__(self, index):
        return torch.from_numpy(np.random.default_rng().random(2)), 0


class Wandering(IterableDataset):
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return ((torch.from_numpy(self.generator.random(2)), 0) for _ in range(8))


@pytest.mark.parametrize("kind", [Unseeded, Wandering])
def test_exact_refuses_draws_that_it_cannot_repeat(kind):
    with pytest.raises(InputError, match="read again"):
        first_values(kind(), loader_workers=0, exact=True)
    assert first_values(kind(), loader_workers=0)[0]


def test_a_streams_generator_is_not_used_up_by_looking_at_it():
    expected = [sample[0][0].item() for sample in Wandering()]
    assert sum(first_values(Wandering(), epochs=1)[0], []) == expected  # noqa: RUF017


def named(*classes):
    data = TensorDataset(torch.randn(8, 2), torch.arange(8) % len(classes))
    data.classes = list(classes)
    return data


def fit(train, val, **settings):
    config = TrainConfig(**SETTINGS | settings, loader_workers=0)
    return Trainer(config, model=nn.Linear(2, 3), train_data=train, val_data=val).fit()


@pytest.mark.parametrize(
    "val",
    [named("ant", "cow"), named("cow", "bee", "ant"), Subset(named("bee", "cow"), [0, 1])],
    ids=["one missing", "another order", "in a subset"],
)
def test_classes_that_are_numbered_differently_are_refused(val):
    with pytest.raises(InputError, match=r"in train_data, but '(cow|bee)' in val_data"):
        fit(named("ant", "bee", "cow"), val)


def test_classes_are_compared_among_the_parts_of_one_data_set_too():
    with pytest.raises(InputError, match="Class 1 is 'bee'"):
        fit(ConcatDataset([named("ant", "bee"), named("ant", "cow")]), None)


def test_a_subset_has_the_classes_of_what_it_wraps():
    fit(Subset(named("ant", "bee", "cow"), range(6)), None)
    assert jobs.load(Path("run/last.pt"))["classes"] == ["ant", "bee", "cow"]
    config, val = TrainConfig(weights="run/last.pt", loader_workers=0), Subset(named("bee", "cow"), range(6))
    with pytest.raises(InputError, match="also scores ant"):
        Trainer(config, model=nn.Linear(2, 3), val_data=val).validate()


def test_a_change_deep_in_a_pipeline_of_modules_shows_at_a_glance():
    steps = [v2.RandomApply([v2.Resize(side)]) for side in range(1, 12)]
    (data := Level()).transform = v2.Compose(steps)
    before = changes.quick_snapshot([(wrapper := Subset(data, [0]),)])[2:]
    steps[-1].transforms[0].size = [20]
    assert changes.quick_snapshot([(wrapper,)])[2:] != before


def test_a_validation_set_may_lack_the_last_classes():
    assert fit(named("ant", "bee", "cow"), named("ant", "bee")).validation.total == 8


def test_a_resume_refuses_other_targets_that_are_no_whole_numbers():
    def run(seed, **settings):
        data = TensorDataset(torch.zeros(8, 2), torch.rand(8, 1, generator=torch.Generator().manual_seed(seed)))
        config = TrainConfig(**SETTINGS | settings, loader_workers=0)
        return Trainer(config, model=nn.Linear(2, 1), train_data=data, loss=F.mse_loss).fit()

    run(0, max_steps=1)
    with pytest.raises(InputError, match="had other targets"):
        run(1)
    assert run(0).step == 6


@pytest.mark.launch
def test_workers_with_different_samples_are_refused_whatever_their_types(tmp_path):
    jobs.run([*jobs.launcher(2), *jobs.python("tests.workers.unlike_data")], cwd=tmp_path)
    for rank in range(2):
        ended = jobs.load(tmp_path / f"rank{rank}.pt")
        refused = {name for name, outcome in ended.items() if "other samples" in outcome}
        assert refused == {"floats", "text", "no targets", "one index", "validation"}
        assert {ended[name] for name in ended.keys() - refused} == {"trained"}
        assert len(ended) == 8
