"""--freeze-backbone, --new-head and --head-init-std reach every head, and nothing else."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torch.utils.data import TensorDataset

from hvdtrain import TrainConfig, Trainer
from hvdtrain.models import heads
from tests.support.tiers import cases


class TwoHeads(nn.Module):
    """Its hidden layer is as wide as the classes, and no head's name says what it is."""

    def __init__(self, classes=5):
        super().__init__()
        self.hidden, self.left = nn.Linear(4, 5), nn.Sequential(nn.Linear(5, 8), nn.Tanh())
        self.first, self.second = nn.Linear(8, classes), nn.Sequential(nn.Dropout(0), nn.Linear(8, classes))

    def forward(self, x):
        x = self.left(self.hidden(x))
        return self.first(x) + self.second(x)


class Wrapped(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.net = torchvision.models.googlenet(num_classes=classes, init_weights=False)


def of_hub(kind, **settings):
    config = getattr(transformers, f"{kind}Config")
    return lambda n: getattr(transformers, f"{kind}ForImageClassificationWithTeacher")(config(num_labels=n, **settings))


MODELS = {
    "googlenet": lambda n: torchvision.models.googlenet(num_classes=n, init_weights=False),
    "inception": lambda n: torchvision.models.inception_v3(num_classes=n, init_weights=False),
    "vit": lambda n: torchvision.models.vit_b_32(num_classes=n),
    "squeezenet": lambda n: torchvision.models.squeezenet1_1(num_classes=n),
    "deit": lambda n: timm.create_model("deit_tiny_distilled_patch16_224", num_classes=n, depth=1),
    "levit": lambda n: timm.create_model("levit_128s", num_classes=n),
    "repvit": lambda n: timm.create_model("repvit_m0_9", num_classes=n),
    "crossvit": lambda n: timm.create_model("crossvit_9_240", num_classes=n),
    "the hub's deit": of_hub("DeiT", num_hidden_layers=1),
    "the hub's levit": of_hub("Levit"),
    "wrapped": Wrapped,
    "own": TwoHeads,
}


@pytest.mark.parametrize("name", cases(["googlenet", "vit", "squeezenet", "deit", "the hub's deit", "own"], MODELS))
def test_the_heads_are_what_changes_with_the_number_of_classes(name):
    for classes in (5, 192):  # the second is the width of several of these models
        with torch.device("meta" if "levit" not in name else "cpu"):
            model, other = (MODELS[name](n) for n in (classes, classes + 1))
        changing = {key for key, x in model.state_dict().items() if x.shape != other.state_dict()[key].shape}
        assert set(heads.tensor_names(model, classes)) == changing


class TwoTasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.mixer = nn.Linear(4, 8), nn.Linear(8, 8)
        self.age, self.box_head, self.kind = nn.Linear(8, 1), nn.Sequential(nn.Linear(8, 6)), nn.Linear(8, 3)


@pytest.mark.parametrize("classes", [0, 3])
def test_heads_of_other_tasks_count_and_a_backbones_last_layers_do_not(classes):
    assert set(heads.of_every_task(TwoTasks(), classes)) == {"age", "box_head.0", "kind"}
    for name in ("mobilenetv3_small_050", "test_efficientnet", "vgg11", "xcit_nano_12_p16_224"):
        with torch.device("meta"):
            assert len(heads.of_every_task(timm.create_model(name, num_classes=3), classes)) == 1


def fit(output, **settings):
    torch.manual_seed(0)
    model, data = TwoHeads(), TensorDataset(torch.randn(10, 4), torch.arange(10) % 5)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    config = TrainConfig(epochs=1, num_classes=5, loader_workers=0, output=output, **{"lr": 0.1} | settings)
    Trainer(config, model=model, train_data=data).fit()
    return model, {name.split(".")[0] for name, x in model.state_dict().items() if not torch.equal(x, before[name])}


def test_each_flag_reaches_both_heads():
    assert fit("frozen", freeze_backbone=True)[1] == {"first", "second"}
    model, changed = fit("started", head_init_std=0, lr=0)
    assert changed == {"first", "second"} and not model.first.weight.any() and not model.second[1].weight.any()
    fit("trained")
    assert fit("new", weights="trained/last.pt", new_head=True, lr=0)[1] == {"hidden", "left"}


def test_a_run_that_began_with_one_head_learning_goes_on_so(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(heads, "of_every_task", lambda model, _: {"second.1": model.second[1]})
        fit("run", freeze_backbone=True, batch_size=4, max_steps=1)
    assert fit("run", freeze_backbone=True, batch_size=4)[1] == {"second"}
