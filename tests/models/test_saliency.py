"""Heat maps lie where the evidence is, in every layout that models give their features."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from hvdtrain.models.conserving import ConservingGradients
from hvdtrain.models.outputs import logits
from hvdtrain.models.saliency import NoHeatMap, heat_map
from hvdtrain.models.small_cnn import small_cnn

SIZE, SQUARE = (64, 96), 32
TINY_VIT = {"embed_dim": 24, "depth": 2, "num_heads": 2, "img_size": SIZE}
OF_HUB = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}


def of_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=3, **options)


def of_hub(kind, **options):
    return lambda: transformers.AutoModelForImageClassification.from_config(
        transformers.AutoConfig.for_model(kind, num_labels=3, **options)
    )


MODELS = {
    "small_cnn": lambda: small_cnn(3),
    "timm resnet": of_timm("test_resnet"),
    "torchvision swin": lambda: torchvision.models.SwinTransformer([4, 4], 12, [2, 2], [1, 2], [7, 7], num_classes=3),
    "timm efficientnet": of_timm("test_efficientnet"),
    "timm convnext": of_timm("test_convnext"),
    "timm vit": of_timm("vit_tiny_patch16_224", **TINY_VIT),
    "timm dinov2 with registers": of_timm("vit_small_patch14_reg4_dinov2", init_values=1.0, **TINY_VIT),
    "timm swin": of_timm("swin_tiny_patch4_window7_224", img_size=SIZE, embed_dim=12, depths=(2, 2), num_heads=(1, 2)),
    "hub convnext": of_hub("convnext", hidden_sizes=[8, 16], depths=[1, 1], num_stages=2),
    "hub vit": of_hub("vit", image_size=SIZE, **OF_HUB),
    "hub dinov2 with registers": of_hub("dinov2_with_registers", image_size=112, patch_size=14, **OF_HUB),
    "hub swin": of_hub("swin", embed_dim=12, depths=[2, 2], num_heads=[1, 2]),
}


def with_square(colour, top, left):
    image = 0.3 * torch.randn(3, *SIZE)
    image[colour, top : top + SQUARE, left : left + SQUARE] += 3
    return image


def taught_the_colours(model):
    optimizer, colours = torch.optim.Adam(model.parameters(), 0.003), torch.arange(6) % 3
    for _ in range(30):
        images = [with_square(colour, *(torch.randint(side - SQUARE, ()) for side in SIZE)) for colour in colours]
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits(model(torch.stack(images)), 3), colours).backward()
        optimizer.step()
    return model


def peak(heat):
    return divmod(int(heat.argmax()), heat.shape[1])


@pytest.mark.extended
@pytest.mark.parametrize("name", MODELS)
def test_the_peak_lies_on_what_decides_the_class_in_an_oblong_image_for_a_frozen_model(name):
    torch.manual_seed(0)
    model = taught_the_colours(MODELS[name]().train()).eval().requires_grad_(False)
    hits = 0
    for number in range(12):
        colour, (top, left) = number % 3, (int(torch.randint(side - SQUARE, ())) for side in SIZE)
        weights = torch.eye(3)[colour] - 1 / 3
        heat = heat_map(model, with_square(colour, top, left), 3, lambda _, weights=weights: weights)
        row, column = peak(heat)
        assert heat.shape == SIZE
        hits += top <= row < top + SQUARE and left <= column < left + SQUARE
    assert hits >= 8  # a peak at random would hit twice
    assert not any(module._forward_hooks for module in model.modules())


def colour_counter(patch):
    """Makes a model whose outputs are the amounts of red, green and blue."""
    patches = nn.Conv2d(3, 3, patch, patch, groups=3, bias=False)
    nn.init.ones_(patches.weight)
    return nn.Sequential(patches, nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_each_output_has_a_map_of_its_own_and_no_parameter_gets_a_gradient():
    model, image = colour_counter(4), torch.zeros(3, 16, 24)
    image[0, 4:8, 16:20] = image[2, 8:12, 4:8] = 1
    red, green, blue = (heat_map(model, image, 3, lambda _, one=one: one) for one in torch.eye(3))
    assert [divmod(place, 4)[0] for place in (*peak(red), *peak(blue))] == [1, 4, 2, 1]
    assert not green.any()
    assert model[0].weight.grad is None


def test_a_map_of_either_way_shows_what_lowers_an_answer():
    model, image = colour_counter(4), torch.zeros(3, 16, 24)
    image[0, 4:8, 16:20] = 1
    heat = heat_map(model, image, 3, lambda answers: -answers, either_way=True)
    assert [place // 4 for place in peak(heat)] == [1, 4]


def test_the_changed_gradients_come_with_unchanged_answers():
    model, image = MODELS["timm vit"]().eval(), with_square(0, 0, 0)[None]
    with ConservingGradients():
        changed = model(image)
    assert torch.allclose(changed, model(image), atol=1e-5)


def test_pixels_beyond_the_last_whole_patch_have_no_heat_and_do_not_shift_the_map():
    image = torch.zeros(3, 31, 31)
    image[:, 8:16, 8:16] = image[:, 24:] = 1
    heat = heat_map(colour_counter(8), image, 3, torch.ones_like)
    assert torch.allclose(heat[:24, :24], heat[:24, :24].flip(0, 1), atol=1e-6)
    assert heat[11, 11] > 0.99
    assert not heat[24:].any()


class Detached(nn.Sequential):
    def forward(self, images):
        return super().forward(images.detach())


@pytest.mark.parametrize(
    ("model", "reason"),
    [(nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), "no convolution"), (Detached(*colour_counter(2)), "followed")],
)
def test_a_model_without_places_is_refused_with_the_reason(model, reason):
    with pytest.raises(NoHeatMap, match=reason):
        heat_map(model, torch.ones(3, 8, 8), 3, torch.ones_like)
