import argparse
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

from hvdtrain import InputError
from hvdtrain.models import state_dicts, weights
from hvdtrain.models.small_cnn import small_cnn

SOURCE = small_cnn(5).state_dict()
OURS = {"format_version": 1, "settings": {"arch": "small_cnn"}, "classes": [], "step": 0, "epoch": 0, "consumed": 0}


def prefixed(prefix):
    return {prefix + name: tensor for name, tensor in SOURCE.items()}


def loaded(classes=5, training=False):
    model = small_cnn(classes)
    notice = state_dicts.load_into(model, weights.read("w")[0], "w", classes=classes, training=training)
    return model.state_dict(), notice


@pytest.mark.parametrize(
    "save",
    [
        lambda: torch.save(SOURCE, "w"),
        lambda: torch.save(SOURCE, "w", _use_new_zipfile_serialization=False),
        lambda: torch.save({"state_dict": prefixed("module."), "epoch": 3}, "w"),
        lambda: torch.save({"model": prefixed("_orig_mod.module."), "args": argparse.Namespace(lr=0.1)}, "w"),
        lambda: safetensors.torch.save_file(prefixed("module._orig_mod."), "w"),
    ],
)
def test_other_trainers_checkpoints_load(save):
    save()
    torch.testing.assert_close(loaded()[0], SOURCE, rtol=0, atol=0)


def test_code_in_a_file_is_not_run():
    class Planted:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"state_dict": SOURCE, "extra": Planted()}, "w")
    with pytest.raises(InputError, match="could run code"):
        loaded()
    assert not Path("ran").exists()


def test_a_head_of_another_size_is_new_for_training_and_refused_for_scoring():
    torch.save(SOURCE, "w")
    state, notice = loaded(3, training=True)
    assert "head starts afresh" in notice
    assert torch.equal(state["features.0.weight"], SOURCE["features.0.weight"])
    with pytest.raises(InputError, match=r"scores 5 classes, but the data has 3.*--classes"):
        loaded(3)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda: Path("w").write_text("version https://git-lfs"), "cannot be read"),
        (lambda: Path("w").touch(), "cannot be read"),
        (lambda: torch.save([1, 2], "w"), "holds no state dict"),
        (lambda: torch.save({0: torch.ones(1)}, "w"), "holds no state dict"),
        (lambda: torch.save(OURS | {"state_dict": {}}, "w"), "holds no state dict"),
        (lambda: torch.save(OURS | {"state_dict": SOURCE, "ema_is_better": True}, "w"), "lacks its 'state_dict_ema'"),
        (lambda: torch.save({"conv.weight": torch.ones(1)}, "w"), "it lacks features.0.weight"),
        (lambda: torch.save(SOURCE | {"more": torch.ones(1)}, "w"), "has an extra more"),
        (lambda: torch.save({"format_version": 9, "settings": {}}, "w"), "Upgrade hvdtrain"),
    ],
)
def test_a_file_that_does_not_fit_is_named(save, message):
    save()
    with pytest.raises(InputError, match=message):
        loaded()
