"""The moving average of the weights and of BatchNorm's statistics, against torch's and against its formula."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from hvdtrain.cluster.base import Cluster
from hvdtrain.step.batchnorm import RunningStatistics
from hvdtrain.step.ema import Ema
from hvdtrain.step.parameters import Parameters
from tests.support.norms import Norms, Worker, micro_batch, plain_step
from tests.support.threads import on_workers


def average_of(model, statistics=None):
    """Returns the average, and the optimizer whose parameters it follows."""
    optimizer = torch.optim.SGD(model.parameters())
    parameters = Parameters(model, optimizer, whole_model=True)
    return Ema(parameters, statistics or RunningStatistics(model, Cluster())), optimizer


def one_weight(value):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, value)
    return layer


def move_parameters(model, step):
    for number, parameter in enumerate(model.parameters()):
        parameter.data += (step - 2) * (number + 1)


def floats_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items() if tensor.is_floating_point()}


@pytest.mark.parametrize("merges_after", [(), (1, 4)], ids=["one merge", "several merges"])
@pytest.mark.parametrize("workers", [1, 2, 4])
def test_the_average_is_torchs_although_each_worker_sees_only_its_own_micro_batches(workers, merges_after):
    steps = [
        [micro_batch(7 * step + number, size=2 + number, repeats=step % 3) for number in range(1 + step % 3)]
        for step in range(7)
    ]
    reference = Norms()
    averaged = AveragedModel(reference, multi_avg_fn=get_ema_multi_avg_fn(0.75), use_buffers=True)
    averaged.update_parameters(reference)  # Its first update only copies.
    for step, micro_batches in enumerate(steps):
        plain_step(reference, micro_batches)
        move_parameters(reference, step)
        averaged.update_parameters(reference)

    def work(cluster):
        worker = Worker(cluster)
        ema, _ = average_of(worker.model, worker.statistics)
        for step, micro_batches in enumerate(steps):
            worker.step(micro_batches)
            move_parameters(worker.model, step)
            ema.update(0.75)
            if step in (*merges_after, len(steps) - 1):
                worker.statistics.merge()
                ema.merge()
        with ema.applied():
            average = floats_of(worker.model)
        return average, floats_of(worker.model)

    for average, live in on_workers(workers, work):
        torch.testing.assert_close(average, floats_of(averaged.module), rtol=0, atol=1e-9)
        torch.testing.assert_close(live, floats_of(reference), rtol=0, atol=1e-9)


def test_each_update_keeps_its_own_decay_of_the_average_also_for_a_frozen_weight():
    model = one_weight(100).requires_grad_(False)
    ema, _ = average_of(model)
    averages = []
    for weight, decay in [(8, 0), (16, 0.75), (2, 0.5), (50, 1)]:
        model.weight.fill_(weight)
        ema.update(decay)
        with ema.applied():
            averages.append(model.weight.item())
    assert averages == [8, 10, 6, 6]


def test_the_live_weights_come_back_after_an_error():
    model = one_weight(0)
    ema, _ = average_of(model)
    nn.init.constant_(model.weight, 3)
    with pytest.raises(ZeroDivisionError), ema.applied():
        1 / model.weight.item()
    assert model.weight.item() == 3


def test_what_is_loaded_while_the_average_is_applied_becomes_the_average():
    model, stored = Norms(), Norms()
    stored(*micro_batch(1))
    move_parameters(stored, step=5)
    untouched = copy.deepcopy(model)
    ema, _ = average_of(model)
    with ema.applied():
        model.load_state_dict(stored.state_dict())
    torch.testing.assert_close(floats_of(model), floats_of(untouched), rtol=0, atol=0)
    with ema.applied():
        torch.testing.assert_close(floats_of(model), floats_of(stored), rtol=0, atol=0)


def test_a_layer_that_is_added_in_mid_run_is_averaged_from_then_on():
    model = nn.Sequential(one_weight(0))
    ema, optimizer = average_of(model)
    model.append(one_weight(4))
    optimizer.add_param_group({"params": model[1].parameters()})
    ema.update(0.5)
    nn.init.constant_(model[1].weight, 8)
    ema.update(0.5)
    with ema.applied():
        assert model[1].weight.item() == 6


def test_a_parameter_of_whole_numbers_is_not_averaged():
    model = one_weight(0)
    model.codes = nn.Parameter(torch.tensor([1, 2]), requires_grad=False)
    ema, _ = average_of(model)
    model.codes.add_(10)
    ema.update(0.5)
    with ema.applied():
        assert model.codes.tolist() == [11, 12]
