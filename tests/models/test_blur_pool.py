"""--blur-pool computes what FFCV's does, and its weights are never used without it."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from scipy import ndimage
from torch import nn

import hvdtrain
from hvdtrain import TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.models import blur_pool
from tests.support import jobs, pictures

SMALL = {"data": "data", "arch": "resnet18", "image_size": 32, "batch_size": 8, "max_steps": 1, "loader_workers": 0}


def test_a_strided_convolution_sees_its_input_through_a_binomial_filter():
    model, images = (
        nn.Sequential(nn.Conv2d(16, 16, 1, stride=2), nn.Conv2d(16, 4, 1, stride=2)),
        torch.randn(2, 16, 14, 12),
    )
    kernel = np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16
    expected = model[1](torch.from_numpy(ndimage.convolve(model[0](images).detach().numpy(), kernel, mode="constant")))
    blur_pool.add(model)
    torch.testing.assert_close(model(images), expected)


def test_a_resnet_is_blurred_where_it_shrinks_its_maps_but_not_at_the_image():
    with torch.device("meta"):
        model = torchvision.models.resnet50()
        blur_pool.add(model)
    blurred = {name.removesuffix(".hvdtrain_blur") for name in model.state_dict() if blur_pool.is_in([name])}
    assert blurred == {f"layer{stage}.0.{layer}" for stage in (2, 3, 4) for layer in ("conv2", "downsample.0")}


def test_every_use_of_the_weights_has_the_blur_and_torchvision_refuses_them():
    pictures.data_set(Path("data"))
    trainer = Trainer(TrainConfig(**SMALL, blur_pool=True, output="run"))
    result, images = trainer.fit(), torch.randn(3, 3, 32, 32)
    expected = trainer.model.eval()(images)
    assert main(["eval", "run", "--output", "scored", "--loader-workers", "0"]) == 0
    assert jobs.records("scored", "validation")[-1]["loss"] == pytest.approx(result.validation.loss)
    assert main(["export", "--weights", "run", "--output", "model.safetensors"]) == 0
    for file in ("run/best.pt", "model.safetensors"):
        torch.testing.assert_close(hvdtrain.load(file).model(images), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="hvdtrain_blur"):
        torchvision.models.resnet18(num_classes=3).load_state_dict(trainer.model.state_dict())


@pytest.mark.parametrize(("asked", "is_blurred"), [({}, False), ({"blur_pool": True}, True)])
def test_weights_that_have_learnt_without_it_get_it_only_on_request(asked, is_blurred):
    pictures.data_set(Path("data"))
    save_file(torchvision.models.resnet18(num_classes=3).state_dict(), "plain.safetensors")
    trainer = Trainer(TrainConfig(**SMALL | asked, recipe="fast", weights="plain.safetensors", output="run"))
    trainer.fit()
    assert blur_pool.is_in(trainer.model.state_dict()) == is_blurred


def test_a_blur_of_the_users_own_is_not_taken_for_ours():
    assert not blur_pool.is_in(["layer2.0.conv2.blur_filter", "layer2.0.conv2.conv.weight"])
