import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from hvdtrain.adaptive.choice import Bounds, choose, goodput
from hvdtrain.adaptive.noise import Measurement, Noise, gain
from hvdtrain.adaptive.norms import Norms, combined
from hvdtrain.adaptive.timing import BatchSizes, Lap, StepTime
from tests.support.needs import DEVICES


def test_equal_parts_give_the_textbook_estimates():
    noise = Noise(start=8)  # as large as one part
    noise.add(Measurement(parts=4, samples=32, of_parts=10.0, of_whole=4.0), stands_for=32)
    assert (noise.signal, noise.variance) == pytest.approx(((4 * 4 - 10) / 3, 4 * (10 - 4) / 3))


@pytest.mark.parametrize("bad", [(2, 8, math.inf, 1.0), (2, 8, 1.0, math.nan), (1, 8, 1.0, 1.0)])
def test_a_step_that_overflowed_or_has_one_part_is_skipped(bad):
    noise = Noise(start=8)
    noise.add(Measurement(*bad), stands_for=8)
    assert noise == Noise(start=8)


@given(st.floats(0, 1e6), st.floats(1e-6, 1e6), st.floats(1, 1e3))
def test_the_gain_lies_between_one_and_the_linear_rule(signal, variance, multiple):
    assert 1 - 1e-9 <= gain(signal, variance, multiple) <= multiple * (1 + 1e-9)
    assert gain(0, variance, multiple) == pytest.approx(multiple)
    assert gain(signal, 0, multiple) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_norms_are_those_of_each_parts_own_gradient(device):
    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(2, 3, 2).to(device, memory_format=torch.channels_last)
    table, unused = torch.nn.Embedding(4, 1, sparse=True).to(device), torch.nn.Linear(1, 1).to(device)
    used = [*convolution.parameters(), table.weight]
    x, words = torch.randn(7, 2, 3, 3, device=device), torch.tensor([0, 1, 1, 3, 0, 0, 2], device=device)

    def loss(rows):
        return (convolution(x[rows]).mean((1, 2, 3)) * table(words[rows])[:, 0]).square().mean()

    def squared(rows):
        return sum(float(g.to_dense().square().sum()) for g in torch.autograd.grad(loss(rows), used))

    parts, norms = (
        (slice(0, 5), slice(5, 7)),
        Norms(lambda: dict(enumerate([*used, *unused.parameters()])), 0, 1, torch.device("cpu")),
    )
    for rows in parts:
        with norms.of_part(len(x[rows])):
            (loss(rows) * len(x[rows]) * 512 / 10).backward()  # a loss scale of 512, in a nominal batch of 10
    norms.of_whole(512 / 10)
    expected = (2, 7, (5 * squared(parts[0]) + 2 * squared(parts[1])) / 7, squared(slice(0, 7)))
    assert combined(norms.take()) == pytest.approx(expected, rel=1e-3)
    assert not any(parameter._backward_hooks for parameter in used)


def timed(workers, sizes, fixed=0.01, each=0.001, network=0.02):
    times = StepTime()
    for size in sizes:
        lap = Lap(fixed + each * size, network, 0.005)
        early, compiling = Lap(lap.computing - 0.004, network + 0.004, 0.005), Lap(60, 0, 1)
        laps = [[compiling, lap, lap]] + [[compiling, early, early]] * (workers - 1)
        times.add(BatchSizes(size, size * workers), laps, is_new_machine=False)
    return times


def test_the_time_model_finds_the_costs_of_sizes_and_workers_that_it_has_not_seen():
    times = timed(2, [16, 32])
    assert times.throughput(BatchSizes(100, 600), 2) == pytest.approx(600 / (3 * 0.11 + 0.02 + 0.005))
    assert times.throughput(BatchSizes(100, 800), 8) == pytest.approx(800 / (0.11 + 0.02 * (7 / 8) / (1 / 2) + 0.005))
    assert times.throughput(BatchSizes(16, 48), 2) == pytest.approx(48 / (2 * 0.026 + 0.025)), "uneven work"
    times.add(BatchSizes(16, 32), [[Lap(0.052, 0.1, 0.005)]] * 2, is_new_machine=True)
    assert times.throughput(BatchSizes(32, 64), 2) == pytest.approx(64 / (0.084 + 0.1 + 0.005))


def test_the_batch_grows_with_the_noise_and_the_micro_batch_first():
    bounds, times = Bounds(BatchSizes(16, 32), 4096, 16, 128), timed(2, [16, 32])
    chosen = [
        max(bounds.candidates(2), key=goodput(times, 2, 1.0, variance, 32)) for variance in np.geomspace(0.01, 1e6, 30)
    ]
    assert chosen == sorted(chosen)
    assert (chosen[0], chosen[-1]) == ((16, 32), (128, 4096))
    assert all(sizes.passes(2) == 1 for sizes in chosen if sizes.batch_size < 128)


def test_workers_beyond_what_the_largest_batch_can_occupy_do_not_slow_the_run():
    bounds, times = Bounds(BatchSizes(16, 32), 192, 16, 64), timed(2, [16, 32])
    assert max(bounds.candidates(24), key=goodput(times, 24, 1.0, 1e6, 32)) == (16, 192)


def test_a_switch_needs_more_than_five_percent():
    present, other = BatchSizes(16, 32), BatchSizes(32, 64)
    assert choose(present, [other], {present: 100, other: 104.9}.get) == present
    assert choose(present, [other], {present: 100, other: 105.1}.get) == other


@given(
    st.integers(1, 300), st.integers(4, 2000), st.integers(1, 50), st.integers(1, 600), st.integers(1, 64), st.data()
)
def test_every_layout_keeps_the_bounds_and_has_two_parts(size, start, multiple, largest, workers, data):
    smallest = data.draw(st.integers(1, largest))
    assume(2 * smallest <= start)
    for sizes in Bounds(BatchSizes(size, start), start * multiple, smallest, largest).candidates(workers):
        assert start <= sizes.global_batch <= start * multiple
        assert smallest <= sizes.batch_size <= min(largest, sizes.global_batch // 2)
