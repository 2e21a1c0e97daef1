"""A model and its weights are fitted to the images' channels as timm fits them."""

import pytest
import timm
import torch
import transformers

from hvdtrain.models import catalogue, state_dicts


@pytest.mark.parametrize("channels", [1, 2, 5, 13])
@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_weights_for_rgb_are_adapted_as_timm_adapts_them(name, channels):
    published = timm.create_model(name, num_classes=4).state_dict()
    overlay = {"state_dict": dict(published), "num_classes": 4}
    expected = timm.create_model(name, True, pretrained_cfg_overlay=overlay, num_classes=4, in_chans=channels)
    model = catalogue.build(f"timm:{name}", 4, 160, 0, channels=channels)
    state_dicts.load_into(model, dict(published), "w", classes=4, training=True, channels=channels)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("arch", ["small_cnn", "mobilenet_v3_small", "swin_t", "timm:test_vit", "hf:tiny"])
def test_each_library_builds_for_other_channels_and_an_oblong_input(arch):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    config.save_pretrained("tiny")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained("tiny")
    outputs = catalogue.build(arch, 4, (32, 96), 0, channels=7).eval()(torch.zeros(2, 7, 32, 96))
    assert getattr(outputs, "logits", outputs).shape == (2, 4)
