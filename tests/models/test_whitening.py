"""--whiten gives the first layer uncorrelated outputs, and training then leaves that layer alone."""

from pathlib import Path

import pytest
import torch
from torch import nn

from hvdtrain import InputError, TrainConfig, Trainer
from hvdtrain.models import whitening
from tests.support import pictures


def correlated(channels):
    torch.manual_seed(0)
    noise = torch.randn(64, channels, 9, 9)
    return 3 + 5 * (noise + noise.roll(1, 2) / 2 + noise.roll(1, 1) / 3)


def outputs(layer, images):
    whitening.fit(layer, whitening.patches(layer, images))
    return layer(images).detach().movedim(1, -1).flatten(0, 2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "filters", "directions"), [(3, 24, 12), (3, 11, 5), (1, 16, 4)])
def test_the_outputs_are_white_and_come_with_their_negatives(channels, filters, directions, layout):
    found = outputs(nn.Conv2d(channels, filters, 2).to(memory_format=layout), correlated(channels))
    white, negatives = found[:, :directions], found[:, directions : 2 * directions]
    torch.testing.assert_close(white.T.cov(), torch.eye(directions), rtol=0, atol=0.01)
    torch.testing.assert_close(white.mean(0), torch.zeros(directions), rtol=0, atol=1e-4)
    torch.testing.assert_close(negatives, -white)


def test_grey_images_in_rgb_get_no_filters_that_would_amplify_rounding():
    layer = nn.Conv2d(3, 24, 2)
    before = layer.weight.clone()
    outputs(layer, correlated(1).repeat(1, 3, 1, 1) / torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
    assert (layer.weight != before).flatten(1).any(1).sum() == 2 * 4


def test_blank_images_and_models_without_a_convolution_are_refused():
    with pytest.raises(InputError, match="only blank images"):
        outputs(nn.Conv2d(3, 24, 2), torch.ones(4, 3, 5, 5))
    with pytest.raises(InputError, match="begins with a convolution"):
        whitening.first_convolution(nn.Linear(3, 3), 3, "mine")


def test_neither_training_nor_a_resume_nor_a_later_run_changes_the_layer():
    def first_layer(output, **settings):
        usual = {"data": "data", "recipe": "speedrun", "epochs": 2, "batch_size": 4, "loader_workers": 0}
        trainer = Trainer(TrainConfig(**usual | settings, output=output))
        trainer.fit()
        return trainer.model.features[0].weight

    pictures.data_set(Path("data"))
    fitted = first_layer("run", max_steps=1)
    assert any(torch.equal(fitted[0], -other) for other in fitted)
    assert torch.equal(first_layer("run"), fitted)
    assert torch.equal(first_layer("later", weights="run", seed=1, mean=0.1), fitted)
