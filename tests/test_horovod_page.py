"""The Horovod script of docs/horovod.md, its Trainer and its Loop train the same weights on 2 workers."""

import pytest
import torch

from tests.support import jobs, toy
from tests.workers import horovod_page

TOLERANCE = 1e-5


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """For the programs as printed, and for their variants: the job's folder, and each rank's weights by case."""

    def launch(cases):
        folder = tmp_path_factory.mktemp("horovod-page")
        return folder, jobs.results_of("tests.workers.horovod_page", cases, launch="2", folder=folder)

    return jobs.SharedLaunches(launch)


def distance(one, other):
    """Returns the largest difference between two models' parameters."""
    return max((one[name] - other[name]).abs().max().item() for name in one if name.endswith(("weight", "bias")))


@pytest.mark.parametrize(
    ("cases", "case"),
    [
        ("printed", "as printed"),
        *(pytest.param("variants", case, marks=pytest.mark.extended) for case in horovod_page.AGREEING),
    ],
)
def test_trainer_and_loop_end_with_the_scripts_parameters(launches, cases, case):
    _, ranks = launches[cases]
    expected = ranks[0][case]["script"]
    assert distance(expected, toy.model().state_dict()) > 1000 * TOLERANCE
    for rank in ranks:
        distances = {program: distance(weights, expected) for program, weights in rank[case].items()}
        assert len(distances) > 1 and max(distances.values()) < TOLERANCE, distances


@pytest.mark.extended
@pytest.mark.parametrize("case", horovod_page.DIFFERING)
def test_what_the_page_warns_of_does_change_the_parameters(launches, case):
    _, ranks = launches["variants"]
    weights = ranks[0][case]
    assert distance(weights["trainer"], weights["script"]) > 5 * TOLERANCE


@pytest.mark.parametrize("program", ["trainer", "loop"])
def test_running_statistics_are_the_mean_of_those_of_the_scripts_workers(launches, program):
    _, ranks = launches["printed"]
    first, second = (rank["as printed"] for rank in ranks)
    for name in ("1.running_mean", "1.running_var", "4.running_mean", "4.running_var"):
        assert not torch.allclose(first["script"][name], second["script"][name], atol=10 * TOLERANCE)
        mean = (first["script"][name] + second["script"][name]) / 2
        torch.testing.assert_close(first[program][name], mean, rtol=0, atol=TOLERANCE)


def test_trainer_and_loop_take_30_steps_and_count_each_validation_sample_once(launches):
    folder, ranks = launches["printed"]
    net, val_set = toy.model().eval(), horovod_page.val_set()
    net.load_state_dict(ranks[0]["as printed"]["trainer"])
    accuracy = (net(val_set.images).argmax(1) == val_set.labels).float().mean().item()
    of_trainer = jobs.records(folder / "as printed/runs/trainer", "validation")[-1]
    of_loop = jobs.records(folder / "as printed/runs/loop", "log")[-1]
    assert (of_trainer["step"], of_trainer["acc1"]) == (30, pytest.approx(100 * accuracy))
    assert (of_loop["step"], of_loop["values"]["accuracy"]) == (30, pytest.approx(accuracy))
