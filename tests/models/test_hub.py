"""A hub model's preprocessing is its processor's, or the model is refused."""

import pytest
import torch
import transformers

from hvdtrain import InputError, TrainConfig
from hvdtrain.config.schema import part
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.inference.classifier import Transform
from hvdtrain.models import hub
from tests.support import pictures


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("EfficientNet", {}),
        ("Levit", {}),
        ("Bit", {"size": {"shortest_edge": 256}}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ViT", {"do_normalize": False}),
        ("ViT", {"do_rescale": False}),
    ],
)
def test_the_input_is_the_processors(kind, settings):
    getattr(transformers, f"{kind}ImageProcessor")(**settings).save_pretrained("model")
    processor = transformers.AutoImageProcessor.from_pretrained("model", backend="pil")
    ours, image = Transform(part(TrainConfig(**hub.preprocessing("hf:model")), Preprocessing)), pictures.photo(400, 300)
    torch.testing.assert_close(ours(image), processor(image, return_tensors="pt").pixel_values[0], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("kind", "settings"), [("MobileViT", {"size": 288}), ("Perceiver", {}), ("Siglip2", {})])
def test_an_input_that_we_cannot_make_is_refused(kind, settings):
    getattr(transformers, f"{kind}ImageProcessor")(**settings).save_pretrained("model")
    with pytest.raises(InputError, match="prepares its images otherwise"):
        hub.preprocessing("hf:model")


def test_timms_models_are_named_as_timms():
    transformers.TimmWrapperConfig(architecture="resnet18").save_pretrained("model")
    with pytest.raises(InputError, match="timm:NAME"):
        hub.config("hf:model")
