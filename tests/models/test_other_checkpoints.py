"""Checkpoints of other trainers, laid out as each writes them, load with their averages."""

import argparse
import collections
import functools
import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from timm.models import convnext
from torch import nn
from torch.optim.swa_utils import AveragedModel

from hvdtrain import InputError, TrainConfig
from hvdtrain.cli import main
from hvdtrain.models import state_dicts, weights
from hvdtrain.models.small_cnn import small_cnn
from hvdtrain.run import defaults
from hvdtrain.step.overrides import Overrides
from hvdtrain.storage.access import Storage
from hvdtrain.system.notices import Notices
from tests.support import jobs, pictures

PLAIN, AVERAGE = small_cnn(3), small_cnn(3)


def module_of(**parts):
    """Returns the state dict of a LightningModule with these attributes and a weighted loss."""
    return nn.ModuleDict({"criterion": nn.CrossEntropyLoss(torch.ones(3)), **parts}).state_dict()


def of_torchvision():
    optimizer = torch.optim.SGD(PLAIN.parameters(), 0.1)
    return {
        "model": PLAIN.state_dict(),
        "model_ema": AveragedModel(AVERAGE, use_buffers=True).state_dict(),
        "lr_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 30).state_dict(),
        "args": argparse.Namespace(weights=None),
    }


def of_deit():
    return {"model": PLAIN.state_dict(), "model_ema": timm.utils.get_state_dict(timm.utils.ModelEma(AVERAGE))}


def of_convnext():
    optimizer = torch.optim.AdamW(PLAIN.parameters())
    optimizer.param_groups[0]["lr"] = np.linspace(0, 4e-3, 5)[2]  # Its schedule is an array.
    return of_deit() | {"optimizer": optimizer.state_dict(), "args": argparse.Namespace(output_dir=Path("out"))}


def of_lightning():
    arguments = {"loss": nn.CrossEntropyLoss(), "optimizer": functools.partial(torch.optim.AdamW, lr=1e-3)}
    return {
        "state_dict": module_of(model=PLAIN, model_ema=timm.utils.ModelEmaV3(AVERAGE)),
        "hyper_parameters": arguments | {"counts": collections.defaultdict(int, red=3)},
    }


def of_lightnings_weight_averaging():
    return {"state_dict": module_of(net=AVERAGE), "current_model_state": module_of(net=PLAIN)}


def loaded(ema=None, model=None, training=False):
    """Returns the model's state after loading the file w, and what the user is told."""
    model, notices, said = model or small_cnn(3), Notices(), []
    notices.show_with(said.append)
    tensors, origin = weights.read("w", ema)
    of_head = state_dicts.load_into(model, tensors, "w", classes=3, training=training, notices=notices)
    return model.state_dict(), " ".join([*origin.notices, *said, of_head or ""])


def assert_same(state, model):
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("make", [of_torchvision, of_deit, of_convnext, of_lightning, of_lightnings_weight_averaging])
def test_a_checkpoint_loads_with_and_without_its_average(make):
    torch.save(make(), "w")
    for ema, expected in ((False, PLAIN), (True, AVERAGE), ("if-saved", AVERAGE)):
        assert_same(loaded(ema)[0], expected)
    state, said = loaded()
    is_average_usual = make is of_lightnings_weight_averaging
    assert_same(state, AVERAGE if is_average_usual else PLAIN)
    assert ("--no-ema takes the others" if is_average_usual else "which --ema would take") in said


def test_a_script_that_kept_no_average_has_none():
    torch.save(of_deit() | {"model_ema": None}, "w")
    assert_same(loaded("if-saved")[0], PLAIN)
    with pytest.raises(InputError, match="has no averaged weights"):
        loaded(True)


def test_what_lies_beside_a_lightning_model_is_named():
    torch.save({"state_dict": module_of(model=PLAIN)}, "w")
    state, said = loaded()
    assert_same(state, PLAIN)
    assert "under model.*. Its other tensors are not used: criterion.weight." in said


def test_a_backbone_with_a_head_beside_it_is_fine_tuned_but_not_scored():
    backbone = small_cnn(3)
    backbone.classifier[3] = nn.Identity()
    torch.save({"state_dict": module_of(backbone=backbone, head=PLAIN.classifier[3])}, "w")
    state, said = loaded(training=True)
    assert torch.equal(state["features.0.weight"], backbone.features[0].weight)
    assert "head.weight" in said and "the head starts afresh" in said
    with pytest.raises(InputError, match=r"lacks classifier\.3\.weight"):
        loaded()


def test_two_models_in_one_file_are_not_guessed_between():
    torch.save({"state_dict": module_of(student=PLAIN, teacher=AVERAGE)}, "w")
    with pytest.raises(InputError, match=r"several such models: student\.\*, teacher\.\*"):
        loaded()


class Settings:
    pass


def test_no_object_in_a_checkpoint_is_built():
    class Planted:
        def __reduce__(self):
            return np.save, ("ran", [1])

    torch.save(of_deit() | {"extra": Planted()}, "w")
    assert_same(loaded()[0], PLAIN)
    assert list(Path().iterdir()) == [Path("w")]
    for content in (PLAIN, {"model": PLAIN}, of_deit() | {"settings": Settings()}):
        torch.save(content, "w")
        with pytest.raises(InputError, match="holds a Python object"):
            loaded()


def test_the_names_of_convnexts_script_become_timms():
    source, model = (convnext.ConvNeXt(num_classes=3, depths=(1, 1, 2, 1), dims=(8, 8, 16, 16)) for _ in range(2))
    originals = {
        r"^stem": "downsample_layers.0", r"stages\.(\d)\.downsample": r"downsample_layers.\1", r"blocks\.": "",
        "conv_dw": "dwconv", r"mlp\.fc": "pwconv", r"head\.norm": "norm", r"head\.fc": "head",
    }  # fmt: skip
    theirs = source.state_dict()
    for pattern, original in originals.items():
        theirs = {re.sub(pattern, original, name): tensor for name, tensor in theirs.items()}
    assert "stages.2.1.pwconv2.bias" in theirs
    assert_same(convnext.checkpoint_filter_fn(theirs, source), source)
    torch.save({"model": theirs}, "w")
    assert_same(loaded(model=model)[0], source)


@pytest.mark.parametrize(
    ("build", "pattern", "earlier"),
    [
        (lambda: timm.create_model("test_vit", num_classes=3, init_values=0.1), r"ls(\d)\.gamma", r"gamma_\1"),
        (lambda: torchvision.models.DenseNet(2, (1, 1), 4, num_classes=3), r"(norm|conv)([12])", r"\1.\2"),
    ],
)
def test_earlier_names_become_todays(build, pattern, earlier):
    source = build()
    theirs = {re.sub(pattern, earlier, name): tensor for name, tensor in source.state_dict().items()}
    assert theirs.keys() != source.state_dict().keys()
    torch.save(theirs, "w")
    assert_same(loaded(model=build())[0], source)


@pytest.mark.parametrize("arch", ["inception_v3", "googlenet"])
@pytest.mark.parametrize(
    ("flags", "model_kwargs", "is_transformed"),
    [
        (None, (), True),
        (argparse.Namespace(weights="IMAGENET1K_V1", test_only=False), (), True),
        (argparse.Namespace(weights=None, test_only=False), (), False),
        (None, ("transform_input=False",), False),
        (None, ("transform_input=True",), False),  # The model then does it.
    ],
)
def test_a_file_of_inceptions_weights_gets_the_input_that_torchvision_gives_it(
    arch, flags, model_kwargs, is_transformed
):
    torch.save({"model": {"w": torch.ones(1)}, "args": flags}, "w")
    config = TrainConfig(arch=arch, weights="w", model_kwargs=model_kwargs)
    ours = TrainConfig(**defaults.for_open_settings(config, Overrides(val_data=[]), weights.read("w")[1], Storage()))
    image, normalize = torch.rand(1, 3, 4, 4), torchvision.transforms.functional.normalize
    published = torchvision.models.get_model_weights(arch).DEFAULT.transforms()
    kind = torchvision.models.Inception3 if arch == "inception_v3" else torchvision.models.GoogLeNet
    model = argparse.Namespace(transform_input=is_transformed)
    theirs = kind._transform_input(model, normalize(image, published.mean, published.std))
    torch.testing.assert_close(normalize(image, ours.mean, ours.std), theirs)


def test_eval_scores_the_average_of_another_trainer_and_says_what_it_has_used(capsys):
    pictures.data_set(Path("data"), 1, 1)
    torch.save(of_lightning(), "lightning.ckpt")
    torch.save(AVERAGE.state_dict(), "average.pt")
    flags = ["--arch", "small_cnn", "--data", "data", "--loader-workers", "0", "--output", "out"]
    for words in (["average.pt"], ["lightning.ckpt", "--ema"], ["lightning.ckpt"]):
        assert main(["eval", "--weights", *words, *flags]) == 0
    expected, with_ema, without = (record["model_digest"] for record in jobs.records("out", "validation"))
    assert with_ema == expected != without
    said = " ".join("".join(capsys.readouterr()).split())
    assert "which --ema would take" in said and "not used: criterion.weight." in said
