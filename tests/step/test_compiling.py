"""--compile: how many graphs a run makes, and that it trains as the eager run does."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch._dynamo.utils import counters

from hvdtrain import Callback, HvdtrainError, TrainConfig, Trainer
from hvdtrain.step import compiling
from tests.support import jobs, pictures, toy

pytestmark = pytest.mark.extended


@pytest.fixture
def graphs(monkeypatch):
    """Runs traced graphs as they are, which takes no compiler, and lists them."""
    traced = []
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: traced.append(graph) or graph)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", os.path.abspath("compiled"))
    return traced


def smooth_model():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4, len(pictures.COLOURS)))


def on_pictures(output, model, **settings):
    if not os.path.exists("data"):
        pictures.data_set(Path("data"))
    usual = {"data": "data", "batch_size": 4, "epochs": 2, "image_size": 32, "lr": 0.1, "device": "cpu"}
    Trainer(TrainConfig(**usual | settings, output=output), model=model).fit()
    return model.state_dict()


def test_the_model_and_the_loss_are_one_graph_and_train_as_they_do_eagerly(graphs):
    settings = {"mixup_alpha": 0.4, "label_smoothing": 0.1}
    compiled = on_pictures("compiled-run", smooth_model(), compile=True, **settings)
    toy.assert_same_state(compiled, on_pictures("eager", smooth_model(), **settings))
    (graph,) = graphs
    assert "conv2d" in graph.code and "cross_entropy" in graph.code


def test_drop_path_at_many_rates_is_one_graph(graphs):
    model = smooth_model()
    for rate in (0.1, 0.2, 0.3):
        model.insert(3, torchvision.ops.StochasticDepth(rate, "row"))
    on_pictures("run", model, compile=True)
    assert len(graphs) == 1


def test_growing_crops_share_a_graph_until_their_last_size(graphs):
    settings = {"epochs": 6, "start_size": 32, "image_size": 160, "grow_between": (0, 0.8)}
    compiled = on_pictures("compiled-run", smooth_model(), compile=True, **settings)
    toy.assert_same_state(compiled, on_pictures("eager", smooth_model(), **settings))
    assert len(graphs) == 2


def test_a_compiled_model_that_ignores_targets_in_its_own_loss_trains_as_it_does_eagerly(graphs):
    class WithLoss(nn.Sequential):
        def forward(self, images, targets):
            return F.cross_entropy(super().forward(images), targets, ignore_index=2)

    def trained(**settings):
        model = WithLoss(nn.Sequential(*toy.model(0)[:3]), nn.Sequential(*toy.model(0)[3:]))
        config = TrainConfig(**toy.SETTINGS | settings, max_steps=5)
        Trainer(config, model=model, train_data=toy.Images(augment=False), step=lambda net, batch: net(*batch)).fit()
        return model.state_dict()

    toy.assert_same_state(trained(compile=True, output="compiled-run"), trained(output="eager"))
    assert graphs


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = toy.model(0)[:-1]
        self.used, self.unused = (nn.Sequential(nn.Linear(16, 7)) for _ in range(2))

    def forward(self, images):
        features = self.body(images)
        return self.used(features), self.unused(features)


@pytest.mark.parametrize(
    "scores", [lambda net, x: net(x)[0], lambda net, x: net.used(net.body(x))], ids=["of two outputs", "by the parts"]
)
def test_a_head_that_the_loss_does_not_use_stays_as_it_is(scores):
    model, config = TwoHeads(), TrainConfig(**toy.SETTINGS, compile=True, max_steps=3, num_classes=7)
    before = model.unused[0].weight.clone()
    counters.clear()
    Trainer(
        config, model=model, train_data=toy.Images(), step=lambda net, b: F.cross_entropy(scores(net, b[0]), b[1])
    ).fit()
    assert torch.equal(model.unused[0].weight, before)
    assert counters["stats"]["unique_graphs"]


def test_a_hook_that_is_added_in_mid_run_is_called(graphs):
    class Halve(Callback):
        def on_step(self, trainer):
            if trainer.step == 1:
                trainer.model[3].register_forward_hook(lambda _, __, output: output / 2)

    states = []
    for compile in (True, False):
        toy.trainer(f"run{compile}", net=(model := toy.model(0)), callbacks=[Halve()], compile=compile, epochs=1).fit()
        states.append(model.state_dict())
    toy.assert_same_state(*states)


def test_a_cumulative_batchnorm_that_is_called_twice_is_refused(graphs):
    model = toy.model()
    model.insert(5, model[4])
    with pytest.raises(HvdtrainError, match="momentum=None that is called twice"):
        toy.trainer("run", net=model, compile=True).fit()


def test_a_repeatable_run_never_falls_back_to_eager_passes(graphs, monkeypatch):
    class Counting(nn.Sequential):
        passes = 0

        def forward(self, x):
            self.passes += 1
            return super().forward(x) * (1 + 1 / self.passes)

    monkeypatch.setattr(compiling, "_MOST_REPEATABLE_GRAPHS", 3)
    with pytest.raises(HvdtrainError, match=r"has been compiled \d+ times"):
        toy.trainer("run", net=Counting(*toy.model()), compile=True, exact=True).fit()


def test_a_later_job_reuses_the_compiled_code(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    monkeypatch.setenv("HVDTRAIN_CACHE", os.path.abspath("cache"))
    for hits in (0, 1):
        torch.compiler.reset()
        counters.clear()
        toy.trainer("run", compile=True, max_steps=2).fit()
        assert counters["aot_autograd"]["autograd_cache_hit"] == hits
        shutil.rmtree("run")
    assert os.listdir("cache/compiled")


@pytest.mark.launch
def test_an_exact_compiled_run_has_the_same_bits_on_two_workers_and_across_a_resume():
    pictures.data_set(Path("data"), train=16)

    def digest(workers, output, *more):
        flags = ["--data", "data", "--arch", "small_cnn", "--image-size", "16", "--epochs", "2"]
        flags += ["--batch-size", "4", "--global-batch-size", "8"]
        said = jobs.hvdtrain(workers, *flags, "--exact", "--compile", "--output", output, *more, timeout=400)
        return said.rpartition("model_digest")[2].split()[0]

    halfway = digest(2, "two", "--max-steps", "3")
    assert digest(1, "one", "--max-steps", "9") == digest(2, "two", "--max-steps", "9") != halfway
