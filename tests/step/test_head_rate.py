"""--head-lr-factor reaches the classifier, wherever the model defines it."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hvdtrain import TrainConfig, Trainer
from tests.support import toy


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(16, 7)
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(108, 20), nn.Tanh(), nn.Linear(20, 16), nn.Tanh())

    def forward(self, images):
        return self.fc(self.body(images))


class SpareLayerLast(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(108, 16), nn.Tanh())
        self.fc = nn.Linear(16, 7)
        self.spare = nn.Linear(16, 16)

    def forward(self, images):
        return self.fc(self.body(images))


@pytest.mark.parametrize(
    ("kind", "classes"), [(HeadFirst, "abcdefg"), (SpareLayerLast, "abcdefg"), (SpareLayerLast, "")]
)
def test_a_step_is_that_of_a_plain_loop_with_a_group_for_the_head(kind, classes, capsys):
    torch.manual_seed(0)
    model, data = kind(), toy.Images(16, augment=False)
    data.classes, plain = list(classes), copy.deepcopy(model)
    config = TrainConfig(epochs=1, batch_size=16, lr=0.1, head_lr_factor=3, warmup_epochs=0, weight_decay=0)
    Trainer(config, model=model, train_data=data).fit()
    F.cross_entropy(plain(data.images), data.labels).backward()
    torch.optim.SGD([{"params": plain.body.parameters()}, {"params": plain.fc.parameters(), "lr": 0.3}], 0.1).step()
    toy.assert_same_state(model.state_dict(), plain.state_dict())
    assert re.search(r"3 times that for the head \([^)]*\bfc\b", capsys.readouterr().out)
