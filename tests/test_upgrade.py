from pathlib import Path

import pytest
import torch

from hvdtrain import Loop, TrainConfig
from hvdtrain.upgrade import upgrade
from tests.support import toy

FIXTURES = Path(__file__).parent / "fixtures"


def written_by_trainer():
    toy.trainer("run", max_steps=1).fit()
    return torch.load("run/last.pt")


def written_by_loop():
    with Loop(TrainConfig(output="run", epochs=1, loader_workers=0), toy.Images()) as loop:
        for _ in loop.epochs():
            pass
    return torch.load("run/last.pt")


@pytest.mark.parametrize(
    ("oldest", "todays"), [("checkpoint-v1.pt", written_by_trainer), ("checkpoint-v1-loop.pt", written_by_loop)]
)
def test_the_oldest_checkpoint_gets_every_key_that_is_written_today(oldest, todays):
    assert upgrade(torch.load(FIXTURES / oldest)).keys() == todays().keys()


def test_todays_checkpoint_keeps_all_its_values():
    saved = written_by_trainer()
    upgraded = upgrade(saved)
    assert upgraded["settings"] == saved["settings"]
    assert all(upgraded[key] is value for key, value in saved.items() if key != "settings")
