"""The recipes against their sources, and their ingredients against the trainer's guarantees."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from hvdtrain import Callback, InputError, TrainConfig
from hvdtrain.cli import main
from hvdtrain.config.schema import part
from hvdtrain.data.augmentation.transforms import Augmentation
from hvdtrain.models import surgery
from hvdtrain.models.small_cnn import small_cnn
from hvdtrain.plan.steps import BatchRequest, Plan, Progress
from hvdtrain.schedule import Schedule, ScheduleSettings, peak_lr
from hvdtrain.step.groups import decay_groups
from hvdtrain.system.notices import Notices
from tests.support import jobs, needs, pictures, toy
from tests.support.recipes import resolved as resolved_config
from tests.workers import ingredients, recipes

SGD = {"optimizer": "sgd", "momentum": 0.9}
RESNET = SGD | {"arch": "resnet50", "image_size": 224, "resize_size": 256}
PLAIN = {"label_smoothing": 0, "mixup_alpha": 0, "auto_augment": "none", "ema_decay": 0}
RSB = {
    "arch": "timm:resnet50", "optimizer": "lamb", "global_batch_size": 2048, "warmup_epochs": 5, "min_lr": 1e-6,
    "loss": "bce", "bce_target_thresh": 0.2, "cutmix_alpha": 1, "interpolation": "bicubic", "resize_size": 236,
    "epochs": 300, "peak": 5e-3, "weight_decay": 0.02, "auto_augment": "rand-m7-mstd0.5-inc1", "mixup_alpha": 0.1,
    "label_smoothing": 0, "drop_path": 0.05, "repeats": 3, "train_size": None,
}  # fmt: skip
DEIT = {
    "epochs": 300, "optimizer": "adamw", "opt_eps": 1e-8, "weight_decay": 0.05, "auto_augment": "rand-m9-mstd0.5-inc1",
    "random_erase": 0.25, "erase_mode": "pixel", "mixup_alpha": 0.8, "cutmix_alpha": 1, "label_smoothing": 0.1,
    "drop_path": 0.1, "resize_size": 256, "global_batch_size": 1024, "peak": 1e-3, "warmup_epochs": 5, "first": 1e-6,
    "min_lr": 1e-5, "repeats": 3,
}  # fmt: skip
SOURCES = {
    "goyal": RESNET | PLAIN | {
        "epochs": 90, "batch_size": 32, "peak": 0.1, "nesterov": True, "weight_decay": 1e-4, "norm_weight_decay": 0,
        "bias_weight_decay": None, "zero_init_residual": True, "head_init_std": 0.01, "milestones": (30, 60, 80),
    },
    "torchvision-v1": RESNET | PLAIN | {
        "epochs": 90, "global_batch_size": 256, "peak": 0.1, "warmup_epochs": 0, "milestones": (30, 60),
        "weight_decay": 1e-4, "norm_weight_decay": None, "nesterov": False,
    },
    "torchvision-v2": RESNET | {
        "epochs": 600, "global_batch_size": 1024, "peak": 0.5, "first": 0.005, "schedule": "cosine", "warmup_epochs": 5,
        "weight_decay": 2e-5, "norm_weight_decay": 0, "label_smoothing": 0.1, "mixup_alpha": 0.2, "cutmix_alpha": 1,
        "auto_augment": "trivial", "random_erase": 0.1, "repeats": 4, "train_size": 176, "resize_size": 232,
        "ema_every": 32, "ema_decay": pytest.approx((1 - 2e-5 * 1024 * 32 / 600) ** (1 / 32), abs=1e-7),
    },
    "mobilevit": SGD | PLAIN | {
        "arch": "timm:mobilevit_s", "image_size": 256, "peak": 0.05, "weight_decay": 5e-5, "schedule": "cosine",
    },
    "fast": SGD | {
        "epochs": 16, "peak": 1.7 / 4, "label_smoothing": 0.1, "weight_decay": 1e-4, "norm_weight_decay": 0,
        "image_size": 256, "sides": [160] * 12 + [176] + [192] * 3, "blur_pool": True,
    },
    "lars-32k": RESNET | {
        "optimizer": "lars", "global_batch_size": 32768, "peak": pytest.approx(2**5), "first": 0, "warmup_epochs": 14,
        "epochs": 90, "schedule": "poly", "poly_power": 2, "weight_decay": 1e-4, "norm_weight_decay": 0,
        "bias_weight_decay": 0, "label_smoothing": 0.1,
    },
    "rsb-a1": RSB | {"epochs": 600, "weight_decay": 0.01, "mixup_alpha": 0.2, "label_smoothing": 0.1},
    "rsb-a2": RSB,
    "rsb-a3": RSB | {
        "epochs": 100, "peak": 8e-3, "train_size": 160, "auto_augment": "rand-m6-mstd0.5-inc1", "drop_path": 0,
        "repeats": 1,
    },
    "deit-small": DEIT | {"arch": "timm:deit_small_patch16_224"},
    "deit-base": DEIT | {"arch": "timm:deit_base_patch16_224"},
    "convnext-tiny": DEIT | {
        "global_batch_size": 4096, "peak": 4e-3, "warmup_epochs": 20, "first": 0, "min_lr": 1e-6, "repeats": 1,
        "ema_decay": 0.9999,
    },
    "finetune-vit": {"pretrained": True, "new_head": True, "layer_decay": 0.65, "peak": 5e-4, "drop_path": 0.1},
    "finetune": {"pretrained": True, "new_head": True, "freeze_backbone": False, "resize_size": 232},
}  # fmt: skip


def resolved(workers=8, **given):
    config = resolved_config(workers, **given)
    schedule = Schedule.of(of_lr := part(config, ScheduleSettings), peak_lr(of_lr)[0])
    sides = [
        part(config, Augmentation).crop_side(n, config.train_size or config.image_size) for n in range(config.epochs)
    ]
    return config.model_dump() | {"peak": schedule.peak, "first": schedule.lr(0), "sides": sides}


@pytest.mark.parametrize("recipe", SOURCES)
def test_on_eight_workers_a_recipe_has_its_sources_values(recipe):
    found = resolved(recipe=recipe)
    assert {name: found[name] for name in SOURCES[recipe]} == SOURCES[recipe]


@pytest.mark.parametrize(("workers", "first", "peak"), [(2, 0.025, 0.025), (8, 0.1, 0.1), (256, 0.1, 3.2)])
def test_goyal_warms_up_only_above_256(workers, first, peak):
    found = resolved(workers, recipe="goyal")
    assert (found["first"], found["peak"], found["warmup_epochs"]) == (first, peak, 5)


@pytest.mark.parametrize(("workers", "epochs"), [(8, 600), (2, 600), (8, 100)])
def test_torchvisions_average_follows_the_batch_and_the_epochs(workers, epochs):
    found = resolved(workers, recipe="torchvision-v2", epochs=epochs)
    assert 1 - found["ema_decay"] ** 32 == pytest.approx(2e-5 * workers * 128 * 32 / epochs)
    assert resolved(workers, recipe="torchvision-v2", ema_decay=0)["ema_decay"] == 0


@pytest.mark.parametrize(("batch", "exponent"), [(512, 2), (1024, 2.5), (4096, 3.5), (8192, 4)])
def test_lars_has_its_sources_rate_at_other_batches(batch, exponent):
    assert resolved(recipe="lars-32k", global_batch_size=batch)["peak"] == pytest.approx(2**exponent)


def test_given_settings_beat_the_recipe_and_its_sizes_follow_the_image_size():
    found = resolved(recipe="torchvision-v2", lr=0.3, warmup_start_lr=0.1, image_size=112, mixup_alpha=0)
    assert [found[name] for name in ("peak", "first", "resize_size", "train_size", "mixup_alpha")] == [
        0.3,
        0.1,
        116,
        88,
        0,
    ]
    with pytest.raises(InputError, match="Did you mean goyal"):
        resolved(recipe="goyle")


@pytest.mark.extended
@pytest.mark.launch
def test_every_recipe_trains_on_real_images_and_resumes_to_one_model_on_any_workers():
    needs.resnet18_weights()
    save_file(small_cnn(3).state_dict(), "teacher.safetensors")
    data = needs.real_data_set(Path("data"))
    for workers, *words in ((2, "plain", 2), (1, "alone", 5), (2, "resumed", 2), (3, "resumed", 5)):
        jobs.run([*jobs.launcher(workers), *jobs.python("tests.workers.recipes", data, *words)], timeout=280)
    assert set(recipes.SMALL) == {path.stem for path in (needs.ROOT / "hvdtrain/recipes").glob("*.yaml")}
    for recipe in recipes.SMALL:
        steps = jobs.records(f"resumed/{recipe}", "step")
        assert [record["world_size"] for record in steps] == [2, 2, 3, 3, 3]
        assert all(0 < record["loss"] < math.inf for record in steps + jobs.records(f"plain/{recipe}", "step"))
        alone, resumed = (jobs.records(f"{run}/{recipe}", "validation") for run in ("alone", "resumed"))
        assert alone[-1]["model_digest"] == resumed[-1]["model_digest"] != resumed[0]["model_digest"], recipe
    assert jobs.records("plain/torchvision-v2", "validation_ema")
    published, tuned = load_file(needs.resnet18_weights()), jobs.load("resumed/finetune/last.pt")["state_dict"]
    assert [name for name in tuned if not torch.equal(tuned[name], published[name])] == ["fc.weight", "fc.bias"]


def test_goyals_initialisation_and_decay():
    model, config = (
        torchvision.models.resnet50(),
        TrainConfig(zero_init_residual=True, head_init_std=0.01, norm_weight_decay=0),
    )
    surgery.prepare(model, part(config, surgery.StartSettings), 1000, Notices())
    zeros = [name for name, x in model.named_parameters() if name.endswith("weight") and not x.any()]
    assert len(zeros) == 16
    assert all(name.endswith("bn3.weight") for name in zeros)
    assert model.fc.weight.std().item() == pytest.approx(0.01, rel=0.01)
    groups = {group["weight_decay"]: len(group["params"]) for group in decay_groups(model, config)}
    assert groups == {1e-4: 53 + 2, 0: 2 * 53}


@pytest.fixture(scope="module")
def with_everything(tmp_path_factory):
    root = tmp_path_factory.mktemp("ingredients")
    for split, count in (("train", 41), ("val", 6)):
        photos = {f"{'abc'[n % 3]}/{n}.jpg": pictures.encoded(pictures.photo(60, 50, n)) for n in range(count)}
        pictures.write(root / "data" / split, photos)
    for workers in (1, 2):
        (root / str(workers)).mkdir()
        jobs.run(
            [*jobs.launcher(workers), *jobs.python("tests.workers.ingredients", root / "data")], cwd=root / str(workers)
        )
    return lambda workers, name: jobs.load(root / str(workers) / name / "last.pt")


@pytest.mark.extended
@pytest.mark.parametrize("weights", ["state_dict", "state_dict_ema"])
@pytest.mark.parametrize("optimizer", ingredients.VARIANTS)
def test_all_ingredients_resume_exactly_and_ignore_the_worker_count(with_everything, optimizer, weights):
    whole, resumed = (with_everything(2, f"{optimizer}-{name}") for name in ("whole", "resumed"))
    toy.assert_same_state(resumed[weights], whole[weights], parameters=0)
    toy.assert_same_state(with_everything(1, f"{optimizer}-whole")[weights], whole[weights])
    assert not torch.allclose(whole["state_dict"]["8.weight"], whole["state_dict_ema"]["8.weight"], atol=1e-4)


def test_the_average_is_torchs_own():
    class Reference(Callback):
        average = None

        def on_step(self, trainer):
            if trainer.step <= 7:  # the warmup
                rule = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
                self.average = torch.optim.swa_utils.AveragedModel(trainer.model, None, None, rule, use_buffers=True)
            self.average.update_parameters(trainer.model)

    reference = Reference()
    toy.trainer("run", ema_decay=0.8, callbacks=[reference]).fit()
    saved, expected = jobs.load("run/last.pt")["state_dict_ema"], reference.average.module.state_dict()
    toy.assert_same_state(saved, expected | {name: x for name, x in saved.items() if "tracked" in name})


def test_best_pt_is_scored_with_whichever_weights_won():
    class Ruin(Callback):
        def on_step(self, trainer):
            if trainer.step == 14:
                trainer.model[7].weight.data.neg_()

    result = toy.trainer("run", ema_decay=0.3, max_steps=14, validate_every=2, callbacks=[Ruin()]).fit()
    assert result.best.correct_top1 > result.validation.correct_top1
    assert toy.trainer(weights="run/best.pt").validate() == result.best
    assert toy.trainer(weights="run/best.pt", ema=False).validate() == result.validation


def test_mixup_and_smoothing_reach_the_loss():
    def first_step(**options):
        seen, net = [], toy.model(0)
        net.register_forward_hook(
            lambda net, inputs, outputs: seen.append((inputs[0], outputs)) if net.training else None
        )
        data = toy.Images(8, augment=False)
        result = toy.trainer(net=net, train=data, max_steps=1, num_classes=7, **options).fit()
        inputs, outputs = seen[0]
        # Each input as a blend of the images, and so its target as the same blend of their labels.
        blend = torch.linalg.lstsq(data.images.flatten(1).T, inputs.flatten(1).T).solution.T
        targets = blend @ nn.functional.one_hot(data.labels, 7).float()
        return blend, outputs, targets, jobs.records(result.output, "step")[0]["loss"]

    blend, outputs, targets, loss = first_step(mixup_alpha=5, label_smoothing=0.2)
    assert (blend > 0.01).sum(1).tolist() == [2] * 8
    assert loss == pytest.approx(nn.functional.cross_entropy(outputs, targets, label_smoothing=0.2).item(), abs=1e-4)


@given(st.integers(2, 200), st.integers(1, 6), st.integers(2, 5), st.integers(1, 4))
def test_repeats_keep_the_epochs_length_and_give_each_copy_its_own_augmentation(size, batch, repeats, workers):
    plan = Plan(size, batch, batch * repeats, 1, repeats=repeats)
    requests = [order for rank in range(workers) for order in plan.requests(Progress(), rank, workers)]
    indices, seeds = (np.concatenate(column) for column in list(zip(*requests, strict=True))[:2])
    assert len(set(seeds)) == len(indices) == size
    assert len(set(indices)) == -(-size // repeats)
    assert np.bincount(indices).max() <= repeats


def test_crops_grow_and_are_distorted():
    pictures.write("data/train", {f"{name}/a.jpg": pictures.encoded(pictures.photo(60, 50)) for name in "ab"})

    def crop(epoch=0, **options):
        split = pictures.opened(data="data", hold_out=0, image_size=48, resize_size=48, epochs=4, **options).train
        return split.load(BatchRequest(np.zeros(20, np.int64), np.arange(20, dtype=np.uint64), epoch)).inputs

    assert [crop(epoch, start_size=16, grow_between=[0.25, 0.75]).shape[1] for epoch in range(4)] == [16, 16, 32, 48]
    erased = crop(random_erase=1)
    assert erased[(erased != crop()).any(3)].unique(dim=0).tolist() == [[124, 116, 104]]
    for policy in ("trivial", "rand"):
        assert (crop(auto_augment=policy) != crop()).flatten(1).any(1).sum() > 14


def test_validation_can_be_rarer_and_can_end_the_run(capsys):
    toy.trainer("rare", epochs=5, validate_every=2).fit()
    assert [record["step"] for record in jobs.records("rare", "validation")] == [14, 28, 35]

    frozen = {"net": nn.Sequential(nn.Flatten(), nn.Linear(108, 7)), "lr": 0, "epochs": 9, "patience": 2}
    toy.trainer("run", max_steps=17, **frozen).fit()
    assert toy.trainer("run", **frozen).fit().epoch == 3
    assert "stopped early" in capsys.readouterr().out
    assert toy.trainer("run", **frozen).fit().epoch == 3
    assert toy.trainer("run", **frozen | {"patience": 4}).fit().epoch == 5


def test_training_ends_by_scoring_the_best_model_on_the_test_split(capsys):
    pictures.class_folders(pictures.data_set(Path("data")) / "Test", 5)
    assert main(["pack", "data", "pack", "--size", "40"]) == 0
    for data in ("data", "pack"):
        words = ["--data", data, "--arch", "small_cnn", "--epochs", "2", "-b", "6", "--output", f"on-{data}"]
        assert main([*words, "--best-metric", "loss", "--best-mode", "max"]) == main(words) == 0
    (tested,), best = jobs.records("on-data", "test"), jobs.load("on-data/best.pt")
    assert (best["step"], tested["total"], jobs.records("on-pack", "test")[0]["total"]) == (4, 15, 15)
    assert capsys.readouterr().out.count("\ntest  top-1") == 4
    assert main(["eval", "--weights", "on-data/best.pt", "--val-dir", "data/Test", "--output", "again"]) == 0
    assert jobs.records("again", "validation")[0]["loss"] == pytest.approx(tested["loss"])
    assert not torch.equal(
        *(jobs.load(f"on-data/{name}.pt")["state_dict"]["classifier.3.bias"] for name in ("last", "best"))
    )


def test_unlabelled_test_images_are_passed_over():
    pictures.write(pictures.data_set(Path("data")), {"test/a.jpg": "red"})
    data = pictures.opened(data="data")
    assert data.test is None
    assert "The test split will not be scored" in data.notices[0]
