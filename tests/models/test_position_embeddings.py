"""A vision transformer's weights are fine-tuned at another image size."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from timm.layers import resample_abs_pos_embed

from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.models import catalogue, state_dicts
from tests.support import jobs, pictures

TINY = {"embed_dim": 8, "depth": 1, "num_heads": 1}


def of_timm(size):
    return timm.create_model("deit_tiny_distilled_patch16_224", num_classes=3, img_size=size, **TINY)


def of_torchvision(size):
    return torchvision.models.VisionTransformer(size, 16, 1, 1, 8, 8, num_classes=3)


def of_transformers(size):
    config = transformers.ViTConfig(image_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    config.save_pretrained("model")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("model")
    return catalogue.build("hf:model", 3, size, 0)


def as_in_deit(embeddings, before, after, tokens):
    return resample_abs_pos_embed(embeddings, after, before, tokens, antialias=False)


@pytest.mark.parametrize(
    ("build", "name", "tokens", "size", "grid"),
    [
        (of_timm, "pos_embed", 2, 80, (5, 5)),
        (of_timm, "pos_embed", 2, (16, 96), (1, 6)),
        (of_torchvision, "encoder.pos_embedding", 1, 48, (3, 3)),
        (of_transformers, "vit.embeddings.position_embeddings", 1, 48, (3, 3)),
    ],
)
def test_position_embeddings_are_resampled_for_training_and_refused_for_scoring(build, name, tokens, size, grid):
    source, model = build(32).state_dict(), build(size)
    state_dicts.load_into(model, dict(source), "w", classes=3, training=True)
    torch.testing.assert_close(model.state_dict(), source | {name: as_in_deit(source[name], (2, 2), grid, tokens)})
    with pytest.raises(InputError, match=f"another shape for {name}.*--image-size"):
        state_dicts.load_into(model, dict(source), "w", classes=3, training=False)


def test_an_oblong_grid_is_known_from_the_size_that_the_weights_state():
    source, model = of_timm((16, 64)).state_dict(), of_timm(32)  # Both have four patches.
    state_dicts.load_into(model, dict(source), "w", classes=3, training=True, trained_at=(16, 64))
    torch.testing.assert_close(model.pos_embed, as_in_deit(source["pos_embed"], (1, 4), (2, 2), 2))
    with pytest.raises(InputError, match="another shape for pos_embed"):
        state_dicts.load_into(model, of_timm((16, 48)).state_dict(), "w", classes=3, training=True)


def test_deits_finetune_at_another_size_trains_and_can_be_fine_tuned_again(capsys):
    pictures.data_set(Path("data"), 2, 1)
    source = of_timm(32).state_dict()
    torch.save({"model": source}, "checkpoint.pth")
    frozen = "--lr 0 --warmup-epochs 0 --epochs 1 --loader-workers 0 --no-tensorboard"
    line = (
        "--model deit_tiny_distilled_patch16_224 --finetune checkpoint.pth --input-size 48 --data-path data "
        f"--unscale-lr --no-repeated-aug --output_dir first {frozen} --model-kwargs embed_dim=8 depth=1 num_heads=1"
    )
    assert main(line.split()) == 0
    assert "resampled from 2x2 to 3x3 patches" in " ".join("".join(capsys.readouterr()).split())
    expected = as_in_deit(source["pos_embed"], (2, 2), (3, 3), 2)
    torch.testing.assert_close(jobs.load("first/last.pt")["state_dict"]["pos_embed"], expected)
    assert main(f"--weights first --image-size 32x64 --data data --output second {frozen}".split()) == 0
    expected = as_in_deit(expected, (3, 3), (2, 4), 2)
    torch.testing.assert_close(jobs.load("second/last.pt")["state_dict"]["pos_embed"], expected)
