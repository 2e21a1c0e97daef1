import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from hvdtrain.plan import randomness
from hvdtrain.plan.steps import Plan, Progress, even_batch_size, validation_requests

plans = st.builds(
    Plan,
    size=st.integers(1, 150),
    batch_size=st.integers(1, 20),
    global_batch=st.integers(1, 70),
    epochs=st.integers(1, 2),
    seed=st.integers(0, 2**70),
)
workers = st.integers(1, 9)


def loaded(plan, workers, progress=Progress()):  # noqa: B008
    """For each step, its micro-batches as (index, seed) pairs, collected from the workers that load them."""
    streams = [plan.requests(progress, rank, workers) for rank in range(workers)]
    steps = []
    for step in plan.steps(progress):
        by_start = {}
        for rank, stream in enumerate(streams):
            for micro in plan.micro_batches(step, rank, workers):
                request = next(stream)
                by_start[micro.positions.start] = list(
                    zip(request.indices.tolist(), request.seeds.tolist(), strict=True)
                )
        steps.append([by_start[start] for start in sorted(by_start)])
    assert all(next(stream, None) is None for stream in streams)
    return steps


@given(plans, workers)
def test_each_epoch_covers_each_image_exactly_once(plan, workers):
    indices = [index for step in loaded(plan, workers) for micro in step for index, _ in micro]
    assert len(indices) == plan.epochs * plan.size
    for start in range(0, len(indices), plan.size):
        assert sorted(indices[start : start + plan.size]) == list(range(plan.size))


@given(plans, workers)
def test_the_worker_count_changes_nothing_but_who_gets_which(plan, workers):
    assert loaded(plan, workers) == loaded(plan, 1)


@given(plans, workers, st.data())
def test_a_run_goes_on_from_any_step(plan, workers, data):
    steps = list(plan.steps(Progress()))
    at = data.draw(st.integers(0, len(steps) - 1))
    assert list(plan.steps(steps[at].before)) == steps[at:]
    assert loaded(plan, workers, steps[at].before) == loaded(plan, 1)[at:]
    assert plan.steps_left(steps[at].before) == len(steps) - at


@given(plans)
def test_batches_have_their_size_and_no_image_is_alone(plan):
    assume(min(plan.size, plan.batch_size, plan.global_batch) > 1)
    for step in plan.steps(Progress()):
        *whole, last = (len(micro.positions) for micro in plan.micro_batches(step, 0, 1))
        assert set(whole) <= {plan.batch_size}
        assert 2 <= last <= plan.batch_size + 1
        assert step.images == plan.global_batch or (step.ends_epoch and step.images <= plan.global_batch + 1)


@given(plans)
def test_drop_last_leaves_only_whole_steps(plan):
    assume(plan.size >= plan.global_batch)
    plan = Plan(plan.size, plan.batch_size, plan.global_batch, plan.epochs, drop_last=True)
    sizes = [step.images for step in plan.steps(Progress())]
    assert sizes == [plan.global_batch] * (plan.size // plan.global_batch * plan.epochs)


@given(st.integers(0, 200), st.integers(1, 70), workers)
def test_validation_covers_each_image_once_in_the_same_batches(size, batch, workers):
    assigned = [o.indices.tolist() for rank in range(workers) for o in validation_requests(size, batch, rank, workers)]
    assert sorted(assigned) == [list(range(size))[start : start + batch] for start in range(0, size, batch)]


def test_a_worker_works_out_only_its_own_micro_batches(monkeypatch):
    plan, derived, derive = Plan(10**12, 32, 32 * 10**7, epochs=90), [], randomness.derive
    monkeypatch.setattr(randomness, "derive", lambda *parts: derived.append(parts) or derive(*parts))
    (mine,) = plan.micro_batches(next(plan.steps(Progress())), 5, 10**7)
    assert (mine.positions, derived) == (range(160, 192), [("model", 0, 0, 5)])


def test_epochs_and_seeds_have_their_own_order_and_augmentation():
    first, second = (step[0] for step in loaded(Plan(50, 50, 50, epochs=2), 1))
    (other,) = loaded(Plan(50, 50, 50, epochs=1, seed=1), 1)[0]
    assert len({tuple(index for index, _ in epoch) for epoch in (first, second, other)}) == 3
    assert len({seed for _, seed in first + second + other}) == 150


def test_utilisation_counts_waiting_workers_and_the_suggestion_removes_them():
    assert Plan(1000, 32, 256, 1).utilisation(8) == 1
    assert Plan(1000, 32, 128, 1).utilisation(3) == 128 / (3 * 64)
    assert Plan(1000, even_batch_size(128, 3, 32), 128, 1).utilisation(3) > 0.99


def test_the_generator_is_splitmix64_so_saved_runs_keep_their_order():
    assert randomness.sequence(0, range(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_uniforms_are_uniform_and_unrelated():
    draws = randomness.uniforms(randomness.sequence(1, range(20_000)), 4)
    assert np.allclose(np.quantile(draws, [0, 0.25, 0.5, 1], axis=0).T, [0, 0.25, 0.5, 1], atol=0.015)
    assert np.allclose(np.corrcoef(draws.T), np.eye(4), atol=0.03)
