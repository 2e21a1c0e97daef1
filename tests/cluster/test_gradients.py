"""After a step each `.grad` is the sum over all workers, whatever each one's backward passes did.

The losses are linear in the parameters with whole coefficients, so the right sums are known exactly.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from hvdtrain import InputError
from hvdtrain.cluster.gradients import summed_gradients
from hvdtrain.cluster.reduction import Reduction
from hvdtrain.cluster.team import Team, Votes
from tests.support.threads import on_workers

# The last bucket has room for 1 MiB and for one type, so these need at least three buckets.
PARAMETERS = {
    "stem": (7, torch.float32),
    "wide": (150_000, torch.float32),
    "wider": (160_000, torch.float32),
    "double": (5, torch.float64),
    "head": (3, torch.float32),
}
USUAL_PASS = [(name, 1) for name in PARAMETERS]


def slope(name):
    """Differs between neighbouring elements, so that a gradient in the wrong place of a bucket shows."""
    size, dtype = PARAMETERS[name]
    return (1 + torch.arange(size) % 11).to(dtype)


SLOPES = {name: slope(name) for name in PARAMETERS}


class Worker:
    def __init__(self, cluster):
        self.cluster = cluster
        self.parameters = {name: nn.Parameter(torch.zeros_like(SLOPES[name])) for name in PARAMETERS}
        self.gradients = summed_gradients(lambda: self.parameters, Team(cluster), Reduction(), "gradients")

    def loss(self, uses):
        """Takes (name, factor) pairs. Each use is checkpointed, so a parameter used twice gets two gradients."""
        loss = torch.zeros((), dtype=torch.float64, requires_grad=True)
        for name, factor in uses:
            loss = checkpoint(self._add_term, loss, name, factor, use_reentrant=True, preserve_rng_state=False)
        return loss

    def _add_term(self, loss, name, factor):
        return loss + factor * self.parameters[name].dot(SLOPES[name])

    def backward(self, passes):
        self.cluster.sent.clear()
        for parameter in self.parameters.values():
            parameter.grad = None
        for number, uses in enumerate(passes, 1):
            if number == len(passes):
                self.gradients.arm()
            self.loss(uses).backward()
            self.gradients.end_pass()

    def step(self, passes):
        self.backward(passes)
        self.gradients.wait(Votes())

    def assert_has_sums_of(self, passes):
        for name, parameter in self.parameters.items():
            factors = [factor for uses in passes for used, factor in uses if used == name]
            if factors:
                assert torch.equal(parameter.grad, sum(factors) * SLOPES[name]), name
            else:
                assert parameter.grad is None, name

    def buckets_sent(self):
        return [name for name, _ in self.cluster.sent if name.startswith("bucket")]


any_pass = st.just(USUAL_PASS) | st.lists(st.tuples(st.sampled_from(list(PARAMETERS)), st.integers(1, 9)), max_size=6)
any_workers_passes = st.lists(any_pass, max_size=2)  # with none, the worker is idle


@settings(max_examples=40)
@given(st.integers(1, 3), st.data())
def test_the_sums_are_right_when_gradients_are_missing_or_come_twice_or_in_a_new_order(workers, data):
    any_step = st.lists(any_workers_passes, min_size=workers, max_size=workers)
    steps = [[[USUAL_PASS]] * workers, *data.draw(st.lists(any_step, min_size=3, max_size=5))]
    if data.draw(st.booleans()):
        steps.reverse()

    def work(cluster):
        worker = Worker(cluster)
        for passes_by_rank in steps:
            worker.step(passes_by_rank[cluster.rank])
            worker.assert_has_sums_of([uses for passes in passes_by_rank for uses in passes])

    on_workers(workers, work)


def test_all_buckets_but_the_last_leave_during_the_last_backward_pass_and_each_leaves_once():
    def work(cluster):
        worker = Worker(cluster)
        worker.step([USUAL_PASS])
        worker.backward([USUAL_PASS, USUAL_PASS])
        during_backward = worker.buckets_sent()
        worker.gradients.wait(Votes())
        worker.assert_has_sums_of([USUAL_PASS] * 4)
        return during_backward, [name for name, _ in cluster.sent]

    for during_backward, all_sent in on_workers(2, work):
        assert during_backward == ["bucket double", "bucket wider"]
        assert all_sent == [*during_backward, "bucket stem"]  # The votes need no collective of their own.


@pytest.mark.parametrize("uses", [USUAL_PASS, USUAL_PASS[3:], []], ids=["in a bucket", "beside float64", "alone"])
def test_every_worker_gets_the_count_of_the_votes(uses):
    def work(cluster):
        worker, counts = Worker(cluster), []
        for step in range(3):
            worker.backward([uses])
            counts.append(worker.gradients.wait(Votes(stop=cluster.rank == step, save=cluster.rank <= step)))
        return counts

    assert on_workers(3, work) == [[Votes(stop=1, save=1), Votes(stop=1, save=2), Votes(stop=1, save=3)]] * 3


def test_a_frozen_parameter_is_no_longer_sent_after_a_while_and_is_summed_again_once_it_thaws():
    without_wider = [use for use in USUAL_PASS if use[0] != "wider"]

    def work(cluster):
        worker, elements_sent = Worker(cluster), []
        for uses in [USUAL_PASS, *[without_wider] * 70, USUAL_PASS]:
            worker.step([uses])
            worker.assert_has_sums_of([uses] * 2)
            elements_sent.append(sum(length for _, length in cluster.sent))
        return elements_sent

    for elements_sent in on_workers(2, work):
        assert elements_sent[2] > 310_000
        assert 150_000 < elements_sent[-2] < 151_000


def test_after_closing_a_users_own_backward_pass_sends_nothing():
    def work(cluster):
        worker = Worker(cluster)
        worker.step([USUAL_PASS])
        worker.gradients.arm()
        worker.gradients.close()
        worker.backward([])
        worker.loss(USUAL_PASS).backward()
        worker.assert_has_sums_of([USUAL_PASS])
        return cluster.sent

    assert on_workers(2, work) == [[], []]


def test_workers_with_different_parameters_are_all_refused():
    def work(cluster):
        worker = Worker(cluster)
        if cluster.rank == 1:
            worker.parameters["extra"] = nn.Parameter(torch.zeros(2))
        with pytest.raises(InputError, match="Add a parameter on every worker"):
            worker.step([USUAL_PASS])

    on_workers(2, work)
