import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hvdtrain import InputError
from hvdtrain.models import catalogue, stochastic_depth
from hvdtrain.models.outputs import with_auxiliary_heads
from hvdtrain.models.state_dicts import load_state
from tests.support.tiers import extended


@pytest.mark.extended
def test_every_model_builds_with_a_head_for_the_data():
    # RegNet computes its widths with tensors, so it cannot be built without memory; the smallest stand for it.
    names = [name for name in catalogue.names() if not name.startswith("regnet") or name.endswith("400mf")]
    assert len(names) > 60
    for name in names:
        with torch.device("cpu" if name.startswith("regnet") else "meta"):
            model = catalogue.build(name, 13, catalogue.default_image_size(name), seed=0)
        head = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)][-1]
        assert len(head.weight) == 13, name


@pytest.mark.parametrize(("arch", "size", "weight"), [("googlenet", 64, 0.3), extended("inception_v3", 299, 0.4)])
def test_auxiliary_heads_are_trained(arch, size, weight):
    model, targets = catalogue.build(arch, 3, size, seed=0), torch.tensor([0, 2])
    main, *extra = outputs = model(torch.randn(2, 3, size, size))
    loss = with_auxiliary_heads(F.cross_entropy)(outputs, targets)
    assert loss == F.cross_entropy(main, targets) + weight * sum(F.cross_entropy(x, targets) for x in extra)
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(("arch", "size"), [("densenet121", 8), ("inception_v3", 224), ("vit_b_32", 50)])
def test_an_image_size_that_the_model_cannot_take_is_refused(arch, size):
    with pytest.raises(InputError, match="Try --image-size"):
        catalogue.build(arch, 3, size, seed=0)


def test_arguments_that_the_model_cannot_take_are_named():
    with pytest.raises(InputError, match="cannot be built with num_heads"):
        catalogue.build("timm:deit_tiny_patch16_224", 3, 224, seed=0, model_kwargs=("num_heads=0",))
    block = type("BasicBlock", (nn.Identity,), {})
    with pytest.raises(InputError, match="finds no residual blocks"):
        stochastic_depth.add(nn.Sequential(block(), block()), 0.1, "own:net")


def test_the_seed_alone_decides_the_first_weights():
    before = torch.get_rng_state()
    one, same, other = (catalogue.build("small_cnn", 3, 32, seed).features[0].weight for seed in (1, 1, 2))
    assert torch.equal(one, same)
    assert not torch.equal(one, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_model_that_checks_its_layers_versions_loads_a_plain_dict():
    model, source = (catalogue.build("mnasnet0_5", 3, 224, seed) for seed in (0, 1))
    load_state(model, dict(source.state_dict()))
    assert torch.equal(model.classifier[1].weight, source.classifier[1].weight)
