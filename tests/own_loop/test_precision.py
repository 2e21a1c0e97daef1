"""A Loop's fp16 and memory format. On several workers, tests/workers/own_task.py runs the same loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hvdtrain import Loop, TrainConfig
from tests.support import jobs, toy
from tests.workers.own_task import OVERFLOWS_AT, SETTINGS, X, Y, half_loop, tiny_gradients


def plain_loop():
    """In fp32, and without the step that overflows."""
    net = tiny_gradients()
    optimizer = torch.optim.SGD(net.parameters(), 1e6, momentum=0.5)
    for step in range(1, 7):
        optimizer.zero_grad()
        (F.mse_loss(net(X), Y) * 1e-7).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1)
        if step != OVERFLOWS_AT:
            optimizer.step()
    return net.state_dict()


def test_fp16_keeps_tiny_gradients_skips_an_overflow_and_resumes_with_its_scale():
    half_loop("run", max_steps=4)
    state = half_loop("run")
    toy.assert_same_state(state, plain_loop(), parameters=5e-3)
    toy.assert_same_state(state, half_loop("whole"), parameters=0)
    assert not torch.allclose(state["weight"], tiny_gradients().weight, atol=0.1)
    first_scale = 2.0**19
    assert [scaler["scale"] for scaler in jobs.load("run/last.pt")["scalers"]] == [first_scale / 2]


@pytest.mark.parametrize("workers", ["2", "3", "3 under torchrun"])
def test_all_workers_skip_the_step_that_overflows_on_one(ended, workers):
    for rank in ended[workers][1]:
        toy.assert_same_state(rank["own task"]["half loop"], plain_loop(), parameters=5e-3)


def test_a_precision_that_the_loop_never_applies_gets_one_notice(capsys):
    with Loop(TrainConfig(**SETTINGS, precision="bf16"), X) as loop:
        assert sum(1 for _ in loop.epochs() for _ in loop.steps()) == 12
    assert capsys.readouterr().err.count("only inside `with loop.autocast():`") == 1


def test_autocast_and_channels_last_follow_the_config():
    model, seen = toy.model(), set()
    with Loop(TrainConfig(**SETTINGS, precision="bf16", channels_last=True, max_steps=1), toy.Images()) as loop:
        loop.optimizer(model, torch.optim.SGD(model.parameters()))
        next(loop.epochs())
        for x, _ in next(loop.steps()):
            with loop.autocast():
                seen.add((model(x).dtype, x.is_contiguous(), model[0].weight.is_contiguous()))
    assert seen == {(torch.bfloat16, False, False)}
