"""--grad-checkpointing keeps fewer activations, and changes nothing else."""

from pathlib import Path

import pytest
import torch
import transformers

from hvdtrain import InputError, TrainConfig, Trainer
from hvdtrain.models import catalogue
from hvdtrain.models.modes import replacing_forwards
from hvdtrain.step import grad_checkpointing
from tests.support import jobs, pictures
from tests.support.tiers import cases, extended

OF_TRANSFORMERS = {
    "hf:resnet": lambda: transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 16, 16], depths=[2, 2, 2]),
    "hf:vit": lambda: transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=4,
        num_attention_heads=2,
        intermediate_size=32,
        image_size=64,
        hidden_dropout_prob=0.1,
    ),
    "hf:swin": lambda: transformers.SwinConfig(embed_dim=8, depths=[2, 2], num_heads=[1, 1], window_size=4),
}
MODELS = [
    *("resnet18", "densenet121", "efficientnet_b0", "convnext_tiny", "swin_t", "regnet_y_400mf", "shufflenet_v2_x0_5"),
    *("timm:test_vit", "timm:test_efficientnet", "timm:test_nfnet", "timm:mobilevit_xxs", *OF_TRANSFORMERS),
]


def built(arch):
    if arch in OF_TRANSFORMERS:
        return transformers.AutoModelForImageClassification.from_config(OF_TRANSFORMERS[arch]())
    return catalogue.build(arch, 3, 64, 0)


def one_pass(arch, checkpoints):
    torch.manual_seed(0)
    model, kept = built(arch).train(), {}
    own = {parameter.untyped_storage() for parameter in model.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage()] = 0 if tensor.untyped_storage() in own else tensor.untyped_storage().nbytes()
        return tensor

    with replacing_forwards(grad_checkpointing.forwards(model) if checkpoints else {}):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outputs = model(torch.randn(2, 3, 64, 64))
        getattr(outputs, "logits", outputs).square().sum().backward()
    return [[x.grad for x in model.parameters()], list(model.buffers()), torch.rand(1)], sum(kept.values())


@pytest.mark.parametrize("arch", cases(["resnet18", "efficientnet_b0", "timm:test_vit", "hf:resnet"], MODELS))
def test_gradients_and_statistics_are_the_same_from_far_fewer_activations(arch):
    (expected, before), (found, after) = one_pass(arch, False), one_pass(arch, True)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    assert after < 0.7 * before


@pytest.mark.parametrize("settings", [{}, {"exact": True}, extended({"compile": True})], ids=str)
def test_a_run_ends_with_the_same_weights_and_batchnorm_statistics(settings):
    usual = {"arch": "timm:test_resnet", "image_size": 32, "batch_size": 4, "global_batch_size": 8, "max_steps": 3}
    usual |= {"data": pictures.data_set(Path("d")), "loader_workers": 0, "lr": 0.01, "tensorboard": False}
    usual |= settings or {"drop_path": 0.3}
    for name in ("plain", "checkpointed"):
        Trainer(TrainConfig(**usual, output=name, grad_checkpointing=name == "checkpointed")).fit()
    found, expected = (jobs.load(f"{name}/last.pt")["state_dict"] for name in ("checkpointed", "plain"))
    tolerance = 1e-4 if "compile" in settings else 0
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_sync_bn_is_refused_beside_it():
    with pytest.raises(InputError, match="--grad-checkpointing would repeat the collectives of --sync-bn"):
        Trainer(TrainConfig(grad_checkpointing=True, sync_bn=True)).fit()
