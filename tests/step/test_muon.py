"""Muon against torch's and timm's own, and against the singular value decomposition."""

import copy
from unittest import mock

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from timm.optim.muon import zeropower_via_newtonschulz
from torch import nn

from hvdtrain import Callback, InputError, TrainConfig, Trainer
from hvdtrain.cluster.base import Cluster
from hvdtrain.cluster.team import Team
from hvdtrain.step import orthogonalise
from hvdtrain.step.muon import Muon, hidden_matrices, owners
from hvdtrain.step.orthogonalise import orthogonalised
from tests.support import threads, toy

SHAPES = [(8, 8), (8, 72), (72, 8), (24, 30), (2, 500)]


def by_singular_values(matrix, rounds=5):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(rounds):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scale", [1e-7, 1, 1e12])
def test_the_iteration_is_its_polynomial_of_the_singular_values_at_any_usual_scale(shape, scale):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(orthogonalised(matrix * scale, 5), by_singular_values(matrix), rtol=0, atol=1e-4)


@pytest.mark.parametrize("rounds", [1, 5, 8])
def test_a_matrix_of_low_rank_does_not_blow_up(rounds):
    torch.manual_seed(0)
    matrix = torch.randn(64, 2) @ torch.randn(2, 576)
    torch.testing.assert_close(orthogonalised(matrix, rounds), by_singular_values(matrix, rounds), rtol=0, atol=2e-3)
    assert not orthogonalised(torch.zeros(4, 40), rounds).any()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_iteration_is_timms(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    theirs = zeropower_via_newtonschulz(matrix.clone(), 5, [(3.4445, -4.775, 2.0315)], dtype=torch.float32)
    torch.testing.assert_close(orthogonalised(matrix, 5), theirs, rtol=0, atol=1e-4)


def network():
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 6, 3), nn.Tanh(), nn.Flatten()]
    return nn.Sequential(*convolutions, nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 12), nn.Tanh(), nn.Linear(12, 7))


def backward(model, step):
    data = toy.Images(64, augment=False, seed=step)
    model.zero_grad()
    F.cross_entropy(model(data.images), data.labels).backward()


def trained(model, cluster, steps=4):
    groups = [{"params": list(model.parameters()), "lr": 0.01, "weight_decay": 0.1}]
    optimizer = Muon(groups, hidden_matrices(model), Team(cluster), momentum=0.95)
    for step in range(steps):
        backward(model, step)
        optimizer.step()
    return model.state_dict()


def test_a_matrix_whose_gradient_has_vanished_comes_to_rest_where_torchs_does():
    ours, theirs = (nn.Parameter(torch.zeros(8, 12)) for _ in range(2))
    optimizers = [
        Muon([{"params": [ours], "lr": 0.01}], {ours}, Team(Cluster()), momentum=0.8),
        torch.optim.Muon([theirs], 0.01, weight_decay=0, momentum=0.8, adjust_lr_fn="match_rms_adamw"),
    ]
    first = torch.randn(8, 12, generator=torch.Generator().manual_seed(0))
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
        for step in range(500):  # The momentum passes through all of float32's smaller numbers.
            ours.grad, theirs.grad = (first * (step == 0) for _ in range(2))
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_updates_are_those_of_torchs_muon_and_adamw(layout):
    model = network()
    hidden = [model[place].weight for place in (2, 5, 7)]
    flat = [nn.Parameter(weight.detach().view(len(weight), -1)) for weight in hidden]  # torch's takes only matrices
    muon = torch.optim.Muon(flat, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    rest = [p for p in model.parameters() if p not in set(hidden)]
    adamw = torch.optim.AdamW(rest, 0.01, (0.9, 0.95), weight_decay=0.1)
    for step in range(4):
        backward(model, step)
        for matrix, weight in zip(flat, hidden, strict=True):
            matrix.grad = weight.grad.flatten(1)
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):  # so that it keeps float32
            muon.step()
        adamw.step()
    toy.assert_same_state(trained(network().to(memory_format=layout), Cluster()), model.state_dict())


@pytest.mark.parametrize("workers", [2, 5])
def test_workers_orthogonalise_each_matrix_once_and_get_the_bits_of_one_worker(workers):
    model = network()
    expected = trained(copy.deepcopy(model), Cluster())
    with mock.patch.object(orthogonalise, "orthogonalised", wraps=orthogonalised) as counted:
        found = threads.on_workers(workers, lambda cluster: trained(copy.deepcopy(model), cluster))
    assert len(counted.call_args_list) == 3 * 4
    for state in found:
        toy.assert_same_state(state, expected, parameters=0)


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 50))
def test_no_worker_has_more_than_one_matrix_beyond_an_even_share(costs, workers):
    chosen = owners(costs, workers)
    loads = [sum(cost for cost, owner in zip(costs, chosen, strict=True) if owner == rank) for rank in range(workers)]
    assert sum(loads) == sum(costs)
    assert max(loads) <= sum(costs) / workers + max(costs)


def names_of_matrices(model):
    chosen = hidden_matrices(model)
    return {name for name, parameter in model.named_parameters() if parameter in chosen}


def test_embeddings_first_layers_heads_and_depthwise_convolutions_are_left_to_adamw():
    with torch.device("meta"):
        timms = timm.create_model("deit_tiny_distilled_patch16_224", depth=1)
        torchvisions, mobile = torchvision.models.vit_b_32(), torchvision.models.mobilenet_v2()
    assert names_of_matrices(timms) == {f"blocks.0.{x}.weight" for x in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")}
    assert len(names_of_matrices(torchvisions)) == 12 * 4
    assert len(names_of_matrices(mobile)) == 52 - 17 - 1


def test_a_matrix_that_is_unfrozen_later_gets_muon():
    class Unfreeze(Callback):
        def on_step(self, trainer):
            trainer.model.requires_grad_(True)

    model = toy.model()
    model[3].requires_grad_(False)
    config = TrainConfig(**toy.SETTINGS | {"epochs": 1}, optimizer="muon")
    trainer = Trainer(config, model=model, train_data=toy.Images(), callbacks=[Unfreeze()])
    trainer.fit()
    assert set(trainer.optimizer.state[model[3].weight]) == {"momentum_buffer"}


def test_a_worker_that_fails_still_takes_part_in_the_sum_and_all_hear_of_it():
    def work(cluster):
        model, team = copy.deepcopy(shared), Team(cluster)
        optimizer = Muon([{"params": list(model.parameters())}], hidden_matrices(model), team, momentum=0.9)
        backward(model, 0)
        if cluster.rank:
            optimizer._momentum = mock.Mock(side_effect=InputError("No room."))
        optimizer.step()
        with pytest.raises(InputError, match="No room"):
            team.check()

    shared = network()
    threads.on_workers(2, work)


@pytest.mark.parametrize("wrong", ["ns_steps=0", "ns_steps=2.5", "betas=(0.9,)", "steps=3"])
def test_wrong_arguments_are_refused(wrong):
    trainer = Trainer(TrainConfig(optimizer="muon", opt_kwargs=[wrong]), model=toy.model(), train_data=toy.Images())
    with pytest.raises(InputError, match="--optimizer muon cannot be built"):
        trainer.fit()
