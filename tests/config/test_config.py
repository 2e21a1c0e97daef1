from pathlib import Path

import pytest

from hvdtrain import InputError, TrainConfig
from hvdtrain.config import yaml_file
from hvdtrain.config.resolve import resolve
from hvdtrain.config.schema import given
from tests.support.flags import parse_config


def from_file(content, *flags):
    Path("c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse_config("train", ["--config", "c.yaml", *flags])


def test_flags_override_the_file_and_the_file_the_defaults():
    config = from_file("epochs: 7\nbatch_size: 4\nlr_per_256: 0.3\n", "-b", "16", "--lr", "1e-2")
    assert given(config) == {"epochs": 7, "batch_size": 16, "lr": 0.01}
    assert config.momentum == 0.9


def test_resolved_settings_come_back_from_yaml_unchanged():
    config = TrainConfig(data="no", val_dir="null", classes="é: #1", milestones=[], weight_decay=1e-5, drop_last=True)
    config = resolve(config, {"image_size": 224}, 3, own_lr=False)
    assert from_file(yaml_file.dump(config)).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    "content",
    [
        "weight_decay: 1e-3\nseed: 010\nmilestones: [3, 6]\ndata: 2024\n",
        "\ufeff# mine\r\nweight-decay: 0.001  # low\r\n--seed: '10'\r\nmilestones: 3, 6\r\ndata: '2024'\r\nlr:\r\n",
        "---\nweight_decay: .001\nseed: 10\nmilestones:\n- 3\n- 6\ndata: 2024".encode("utf-16"),
        '{"weight_decay": 1e-3, "seed": 10, "milestones": [3, 6], "data": "2024"}',
    ],
)
def test_config_files_as_people_write_them(content):
    assert given(from_file(content)) == {"weight_decay": 0.001, "seed": 10, "milestones": (3, 6), "data": "2024"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("bach_size: 4", "c.yaml: There is no setting called bach_size. Did you mean batch_size"),
        ("lr: 0.1\nlr: 0.2", "line 2 sets lr a second time"),
        ("lr: 0,1", "--lr is '0,1', but should be a valid number"),
        ("lr: 0.1\nbase_lr: 0.2", "--base-lr and --lr set the same learning rate"),
        ("train:\n  lr: 0.1", "train holds nested settings"),
        ("epochs: 3\n\tlr: 1", "line 2: this is not valid YAML"),
        ("", "one `setting: value` a line"),
        ("epochs=3", "one `setting: value` a line"),
        ("format_version: 2", "Upgrade hvdtrain"),
        ("data: !!python/object/apply:os.getcwd []", "--data is"),
        (b"PK\x03\x04\0\0", "not a text file"),
    ],
)
def test_a_bad_config_file_is_named_with_its_fault(content, message):
    with pytest.raises(InputError, match=message):
        from_file(content)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 0}, "--batch-size is 0, but should be greater than or equal to 1"),
        ({"epochs": True}, "should be a number"),
        ({"lr": float("nan")}, "finite"),
        ({"schedule": "cos"}, "'step', 'cosine', 'linear', 'poly' or 'constant'"),
        ({"warmup_start_lr": 0.1, "warmup_start_factor": 0.1}, "Give only one"),
    ],
)
def test_bad_values_are_refused_in_python_too(settings, message):
    with pytest.raises(InputError, match=message):
        TrainConfig(**settings)


def test_replace_checks_its_changes_and_keeps_defaults_apart_from_choices():
    changed = TrainConfig(lr_per_256=0.2, seed=3, epochs=4).replace(lr=0.5, seed=None)
    assert changed.model_dump(exclude_unset=True) == {"lr": 0.5, "epochs": 4}
    with pytest.raises(InputError, match="--epochs is 0"):
        changed.replace(epochs=0)
