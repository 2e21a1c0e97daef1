"""Running statistics are those of one process that has seen every micro-batch, on any number of workers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.norms import Norms, Worker, assert_same_buffers, micro_batch, plain_step
from tests.support.threads import on_workers

any_micro_batch = st.builds(micro_batch, seed=st.integers(0, 99), size=st.integers(1, 6), repeats=st.integers(0, 2))
EVEN_STEPS = [[micro_batch(4 * step + number) for number in range(4)] for step in range(6)]


def after_plain_steps(steps):
    reference = Norms()
    for micro_batches in steps:
        plain_step(reference, micro_batches)
    return reference


def after_steps_on(workers, steps, merges_after=()):
    """Returns each worker's model."""

    def work(cluster):
        worker = Worker(cluster)
        for number, micro_batches in enumerate(steps):
            worker.step(micro_batches)
            if number in merges_after:
                worker.statistics.merge()
        worker.statistics.merge()
        return worker.model

    return on_workers(workers, work)


@settings(max_examples=60)
@given(
    workers=st.integers(1, 4),
    steps=st.lists(st.lists(any_micro_batch, min_size=1, max_size=5), min_size=1, max_size=5),
    merges_after=st.sets(st.integers(0, 4)),
)
def test_uneven_micro_batches_idle_workers_and_varying_calls_give_the_plain_statistics(workers, steps, merges_after):
    reference = after_plain_steps(steps)
    for model in after_steps_on(workers, steps, merges_after):
        assert_same_buffers(model, reference)


@pytest.mark.parametrize("workers", [1, 3])
def test_with_one_micro_batch_a_step_they_are_torchs_own(workers):
    micro_batches = [micro_batch(seed, repeats=seed % 3) for seed in range(6)]
    reference = Norms()
    for one in micro_batches:
        reference(*one)
    for model in after_steps_on(workers, [[one] for one in micro_batches]):
        assert_same_buffers(model, reference)


def test_a_step_moves_the_mean_once_towards_that_of_its_global_batch():
    micro_batches = [micro_batch(1, size=6), micro_batch(2, size=2), micro_batch(3, size=3)]
    global_mean = torch.cat([images for images, _ in micro_batches]).mean((0, 2))
    for model in after_steps_on(2, [micro_batches]):
        torch.testing.assert_close(model.usual.running_mean, 0.3 * global_mean)
        torch.testing.assert_close(model.plain_average.running_mean, 2 * global_mean)
        assert model.usual.num_batches_tracked == 1
        assert model.plain_average.momentum is None


def test_the_workers_sum_nothing_while_the_layers_are_called_as_before():
    def work(cluster):
        worker, sums = Worker(cluster), []
        for repeats in (1, 1, 1, 2, 2):
            cluster.sent.clear()
            worker.step([micro_batch(seed, repeats=repeats) for seed in range(3)])
            sums.append(sum(name != "gather" for name, _ in cluster.sent))
        return sums

    assert on_workers(2, work) == [[1, 0, 0, 1, 0]] * 2


def test_an_abandoned_step_leaves_no_trace():
    def work(cluster):
        worker = Worker(cluster)
        for micro_batches in EVEN_STEPS:
            worker.passes([micro_batch(50), micro_batch(51), micro_batch(52)])
            worker.statistics.abandon_step()
            worker.step(micro_batches)
        worker.statistics.merge()
        return worker.model

    for model in on_workers(2, work):
        assert_same_buffers(model, after_plain_steps(EVEN_STEPS))


def test_a_layer_that_is_frozen_in_mid_run_normalises_with_all_workers_statistics():
    def work(cluster):
        worker = Worker(cluster)
        for number, micro_batches in enumerate(EVEN_STEPS):
            worker.model.usual.train(number < 3)
            worker.step(micro_batches)
        return worker.model.usual  # with no merge at the end

    for layer in on_workers(3, work):
        assert_same_buffers(layer, after_plain_steps(EVEN_STEPS[:3]).usual)
