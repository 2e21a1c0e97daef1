import collections
import csv
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from hvdtrain import InputError, TrainConfig, Trainer
from hvdtrain.cli import main
from tests.support import pictures
from tests.workers.any_model import DATA, SETTINGS, X, Y

Pair = collections.namedtuple("Pair", "features logits")
FORMS = {
    "dict": lambda logits, features: {"features": features, "logits": logits},
    "dict of one": lambda logits, features: {"y": logits, "count": features.sum()},
    "tuple": lambda logits, features: (logits, features),
    "list with an auxiliary head": lambda logits, features: [logits, -logits],
    "named tuple": lambda logits, features: Pair(features, logits),
    "object": lambda logits, features: types.SimpleNamespace(logits=logits),
}


class Net(nn.Module):
    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.form = nn.Linear(6, 6), nn.Linear(6, 3), form

    def forward(self, x):
        return self.form(self.head(features := self.body(x)), features)


def fit(form, name="run", loss=None, **settings):
    config = TrainConfig(**SETTINGS | {"epochs": 3, "output": name} | settings)
    trainer = Trainer(config, model=Net(form), train_data=DATA, val_data=DATA, loss=loss)
    return trainer, trainer.fit().validation


@pytest.mark.parametrize("form", FORMS)
def test_it_trains_and_scores_as_a_model_that_returns_the_logits(form):
    (plain, expected), (_, actual) = fit(lambda logits, _: logits, "plain"), fit(FORMS[form])
    assert actual == expected
    assert actual.correct_top1 == (plain.model(X).argmax(1) == Y).sum() > 0


def test_features_before_the_logits_are_not_taken_for_them():
    def backwards(logits, features):
        return features, logits

    with pytest.raises(InputError, match=r"returns a tuple.*num_classes"):
        fit(backwards)
    assert fit(backwards, "told", num_classes=3)[1] == fit(FORMS["tuple"], "usual")[1]


def test_an_own_loss_gets_the_whole_and_accuracy_is_still_counted():
    _, result = fit(FORMS["dict"], loss=lambda outputs, y: nn.functional.cross_entropy(outputs["logits"], y))
    assert result.correct_top1 == fit(FORMS["tuple"], "usual")[1].correct_top1


def test_predict_gives_an_objects_logits():
    trainer, _ = fit(FORMS["object"])
    torch.testing.assert_close(trainer.predict(DATA), trainer.model(X).logits.detach())


def test_the_commands_take_such_a_model(monkeypatch):
    Path("named_outputs.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self, num_classes):\n"
        "        super().__init__(3, num_classes)\n"
        "    def forward(self, x):\n"
        "        return {'pooled': x.mean((2, 3)), 'logits': super().forward(x.mean((2, 3)))}\n"
    )
    monkeypatch.syspath_prepend(".")
    pictures.data_set(Path("d"))
    assert (
        main(
            [
                "--data",
                "d",
                "--arch",
                "named_outputs:Net",
                "--image-size",
                "8",
                "--epochs",
                "9",
                "--lr",
                "1",
                "--output",
                "r",
            ]
        )
        == 0
    )
    assert main(["predict", "d/val", "--weights", "r/last.pt", "--arch", "named_outputs:Net"]) == 0
    rows = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    assert [row["class"] for row in rows] == [row["file"].split("/")[0] for row in rows]
    assert main(["export", "--weights", "r/last.pt", "--arch", "named_outputs:Net", "--output", "m.pt2"]) == 0
    assert torch.export.load("m.pt2").module()(torch.zeros(2, 3, 8, 8)).shape == (2, 3)
