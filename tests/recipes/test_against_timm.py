"""The same inputs give the same numbers as timm's own parts."""

import copy

import numpy as np
import pytest
import scipy.stats
import timm
import torch
from PIL import Image
from timm.data.mixup import one_hot
from timm.data.random_erasing import RandomErasing

from hvdtrain import TrainConfig, Trainer
from hvdtrain.config.schema import part
from hvdtrain.data.augmentation import warping
from hvdtrain.data.split import Batch
from hvdtrain.data.targets.base import LossSettings
from hvdtrain.data.targets.one_label import OneLabel
from hvdtrain.models import catalogue
from hvdtrain.plan import randomness
from hvdtrain.plan.steps import BatchRequest
from hvdtrain.run.data import open_images
from hvdtrain.schedule import Schedule, ScheduleSettings, peak_lr
from hvdtrain.step import groups, losses, mixing
from hvdtrain.step.task import Task
from hvdtrain.system.seeding import seed_generators
from tests.support import jobs, pictures, recipes, timm_parts, toy
from tests.support.tiers import cases, extended
from tests.support.timm_parts import SOURCES

each_recipe = pytest.mark.parametrize("recipe", SOURCES)


def by_name(model, parameter_groups):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names[parameter]: (group["weight_decay"], pytest.approx(group.get("lr_scale", 1)))
        for group in parameter_groups
        for parameter in group["params"]
    }


@each_recipe
@pytest.mark.parametrize("layer_decay", [None, 0.65])
def test_parameters_have_timms_weight_decay_and_scale(recipe, layer_decay):
    config = recipes.resolved(recipe=recipe, layer_decay=layer_decay)
    with torch.device("meta"):
        model = timm.create_model(SOURCES[recipe]["model"])
    theirs = timm_parts.optimizer(model, SOURCES[recipe], layer_decay=layer_decay).param_groups
    assert config.arch == f"timm:{SOURCES[recipe]['model']}"
    assert by_name(model, groups.decay_groups(model, part(config, groups.GroupSettings))) == by_name(model, theirs)


@each_recipe
def test_each_epoch_starts_at_timms_learning_rate(recipe):
    of_lr = part(recipes.resolved(recipe=recipe), ScheduleSettings)
    ours, optimizer = Schedule.of(of_lr, peak_lr(of_lr)[0]), timm_parts.optimizer(toy.model(), SOURCES[recipe])
    scheduler = timm_parts.scheduler(optimizer, SOURCES[recipe])
    assert of_lr.epochs == 300
    for epoch in range(300):
        scheduler.step(epoch)
        assert ours.lr(epoch) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-9, abs=1e-15)


def timms_targets(labels, ours, smoothing):
    """For the same partners and the same share."""
    classes = ours.shape[1]
    share, off = ours[0, labels[0]], smoothing / classes
    first, second = (one_hot(x, classes, 1 - smoothing + off, off) for x in (labels, labels.roll(1)))
    return share * first + (1 - share) * second


@each_recipe
def test_the_loss_on_mixed_targets_is_timms(recipe):
    config, source, labels = recipes.resolved(recipe=recipe), SOURCES[recipe], torch.arange(6)
    loss, mix = (
        losses.Losses(OneLabel, part(config, LossSettings)).training,
        mixing.augmentations(part(config, mixing.MixSettings), 9)[-1],
    )
    for seed in range(40):
        torch.manual_seed(seed)
        scores, targets = 3 * torch.randn(6, 9), mix(Batch(torch.zeros(6, 3, 16, 16), labels, 6)).targets
        expected = timm_parts.loss(source)(scores, timms_targets(labels, targets, source["smoothing"]))
        assert loss(scores, targets).item() == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize(("threshold", "is_summed"), [(None, False), (None, True), (0.2, False)])
def test_the_binary_loss_of_plain_labels_is_timms(threshold, is_summed):
    scores, labels = torch.randn(5, 7, generator=torch.Generator().manual_seed(0)), torch.arange(5)
    theirs = timm.loss.BinaryCrossEntropy(0.1, threshold, sum_classes=is_summed)
    ours = losses.Losses(OneLabel, LossSettings("bce", 0.1, threshold, is_summed)).training
    assert ours(scores, labels).item() == pytest.approx(theirs(scores, labels).item(), abs=1e-6)


@each_recipe
def test_ten_updates_are_timms(recipe, monkeypatch):
    source = SOURCES[recipe] | {"epochs": 12, "warmup_epochs": 2}
    small, seen, loss_of = timm_parts.small_model(recipe), [], Task.loss
    data = torch.utils.data.TensorDataset(
        torch.randn(8, 3, 64, 64, generator=torch.Generator().manual_seed(0)), torch.arange(8)
    )
    mix = Task.mix

    def recording_mix(task, batch):
        seen.append([batch.targets])
        return mix(task, batch)

    def recording_loss(task, model, batch, *, training, means):
        if training:
            seen[-1] += [batch.inputs.clone(), batch.targets, torch.get_rng_state(), copy.deepcopy(model.state_dict())]
        return loss_of(task, model, batch, training=training, means=means)

    monkeypatch.setattr(Task, "mix", recording_mix)
    monkeypatch.setattr(Task, "loss", recording_loss)
    short = {"epochs": 12, "warmup_epochs": 2, "max_steps": 10, "lr": source["lr"], "repeats": 1, "log_every": 1}
    config = TrainConfig(recipe=recipe, model_kwargs=small, image_size=64, num_classes=9, channels_last=False, **short)
    (trainer := Trainer(config.replace(global_batch_size=8, output="run"), train_data=data)).fit()

    small = small | ({"img_size": 64} if recipe == "deit-small" else {})
    model = timm.create_model(source["model"], num_classes=9, drop_path_rate=source["drop_path"], **small)
    model.load_state_dict(seen[0][-1])
    scheduler = timm_parts.scheduler(optimizer := timm_parts.optimizer(model, source), source)
    for epoch, (labels, inputs, targets, generator, _) in enumerate(seen):
        scheduler.step(epoch)
        torch.set_rng_state(generator)  # for the same dropped paths
        loss = timm_parts.loss(source)(model(inputs), timms_targets(labels, targets, source["smoothing"]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert jobs.records("run", "step")[epoch]["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert len(seen) == 10
    assert max((x - seen[0][-1][name]).abs().max() for name, x in model.named_parameters()) > 1e-3
    toy.assert_same_state(trainer.model.state_dict(), model.state_dict())


def assert_alike(ours, theirs):
    """Each column is a statistic, and each row a sample."""
    for column in range(np.shape(ours)[1]):
        assert scipy.stats.ks_2samp(np.array(ours)[:, column], np.array(theirs)[:, column]).pvalue > 1e-3, column


def looks(pixels):
    """Brightness, contrast, detail, colour, the filled share, and where the light is."""
    x = pixels.astype(float)
    detail, filled = abs(np.diff(x, axis=1)).mean(), (abs(x - (124, 116, 104)).max(2) < 1).mean()
    return x.mean(), x.std(), detail, x.std(2).mean(), filled > 0.02 and filled, x[:, :16].mean() - x[:, -16:].mean()


@pytest.mark.parametrize("recipe", ["rsb-a2", extended("deit-small"), extended("timm's defaults")])
def test_augmented_images_are_distributed_like_timms(recipe):
    photo = pictures.encoded(pictures.photo(96, 72), "PNG")
    pictures.write("data/train", {"a/a.png": photo, "b/b.png": photo})
    own = (
        {"recipe": recipe}
        if recipe in SOURCES
        else {"color_jitter": 0.4, "train_interpolation": "random", "vflip": 0.3}
    )
    config = recipes.resolved(**own, image_size=48).replace(data="data", hold_out=0)
    request = BatchRequest(np.zeros(1200, np.int64), randomness.sequence(0, range(1200)))
    ours = open_images(config, training=True).train.load(request).inputs.numpy()
    seed_generators(0)
    plain = timm.data.create_transform(48, is_training=True, vflip=0.3, interpolation="random", use_prefetcher=True)
    transform = timm_parts.transform(SOURCES[recipe], 48) if recipe in SOURCES else plain
    image = Image.open("data/train/a/a.png")
    theirs = [np.asarray(transform(image)).transpose(1, 2, 0) for _ in ours]
    assert_alike(list(map(looks, ours)), list(map(looks, theirs)))


@pytest.mark.parametrize("name", ["ShearX", "ShearY", "TranslateXRel", "TranslateYRel", "Rotate"])
@pytest.mark.parametrize("mode", [Image.BILINEAR, Image.BICUBIC])
def test_geometric_operations_give_timms_pixels(name, mode):
    ours, theirs = (timm.data.auto_augment.AugmentOp(name, 1, 7, {"interpolation": mode}) for _ in range(2))
    warping.speed_up([ours])
    for seed in range(4):
        image, results = pictures.photo(80, 60, seed), []
        for operation in (ours, theirs):
            seed_generators(seed)
            results.append(np.asarray(operation(image)).astype(int))
        errors = abs(results[0] - results[1])
        assert errors.mean() < 1 < abs(results[0] - image).mean()
        assert (errors > 6).mean() < 0.005  # ties at the edge of the fill


@pytest.mark.parametrize("recipe", cases(["deit-small"], SOURCES))
def test_erasing_and_mixing_are_distributed_like_timms(recipe):
    source, labels = SOURCES[recipe], torch.arange(2)
    config = recipes.resolved(recipe=recipe, mixup_prob=0.8, mixup_switch_prob=0.3)
    augmentations = mixing.augmentations(part(config, mixing.MixSettings), 2)
    task = Task(losses.Losses(OneLabel, part(config, LossSettings)), None, None, 2, augmentations=augmentations)
    erase, mix = (
        RandomErasing(source["reprob"], mode="pixel", device="cpu"),
        timm_parts.mixup(source | {"smoothing": 0}, 2),
    )
    mix.mix_prob, mix.switch_prob = 0.8, 0.3

    def images():
        return torch.tensor([10.0, 20.0]).view(2, 1, 1, 1).repeat(1, 3, 64, 64)

    def outcome(inputs, targets):
        share = targets[0, 0] if targets.ndim == 2 else torch.tensor(1.0)
        return [round(float(x), 1) for x in (10 * share, inputs[0].mean(), inputs[0].std(), inputs[0].min())]

    seed_generators(0)
    ours = [outcome(*task.mix(Batch(images(), labels, 2))[:2]) for _ in range(1000)]
    assert_alike(ours, [outcome(*mix(erase(images()), labels)) for _ in ours])


@pytest.mark.parametrize(
    "arch", ["resnet18", extended("convnext_tiny"), extended("vit_b_32"), extended("regnet_x_400mf"), "timm:resnet18"]
)
def test_drop_path_changes_training_alone(arch):
    plain, dropping = (catalogue.build(arch, 3, 64, 0, drop_path=chance) for chance in (0, 0.9))
    for model in (plain, dropping):
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)  # some branches and heads start at zero
    images = torch.randn(4, 3, 64, 64)
    with torch.no_grad():
        assert torch.equal(plain.eval()(images), dropping.eval()(images))
        assert torch.equal(plain.train()(images), plain(images))
        assert not torch.allclose(dropping.train()(images), dropping(images))
