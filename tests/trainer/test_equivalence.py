"""The run does not depend on the worker count. With 5 workers and 4 micro-batches, one is always idle."""

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import binomtest

from tests.support import jobs, toy
from tests.support.plain import plain_loop
from tests.support.tiers import extended

SEVERAL = ["2", "3", extended("5"), "3 under torchrun"]
WORKERS = ["1", *SEVERAL]


@pytest.mark.parametrize("variant", ["dropout", "branching", "view"])
@pytest.mark.parametrize("workers", SEVERAL)
def test_any_worker_count_ends_with_the_same_model(ended, workers, variant):
    toy.assert_same_state(ended[workers][1][0][variant]["state"], ended["1"][1][0][variant]["state"])


@pytest.mark.parametrize("workers", SEVERAL)
def test_with_exact_it_ends_with_the_same_bits(ended, workers):
    found, expected = (ended[name][1][0]["exact"]["state"] for name in (workers, "1"))
    toy.assert_same_state(found, expected, parameters=0, statistics=0)


@pytest.mark.parametrize("workers", SEVERAL)
def test_fp16_with_a_scaler_differs_only_by_rounding(ended, workers):
    half, full = ended[workers][1][0]["fp16"]["state"], ended["1"][1][0]["fp16"]["state"]
    toy.assert_same_state(half, full, parameters=2e-3, statistics=2e-3)
    assert not torch.allclose(half["7.weight"], toy.model()[7].weight, atol=0.02)


@pytest.mark.parametrize("workers", WORKERS)
def test_training_matches_a_plain_pytorch_loop(ended, workers):
    expected, losses = plain_loop()
    folder, ranks = ended[workers]
    toy.assert_same_state(ranks[0]["plain"]["state"], expected)
    toy.assert_same_state(jobs.load(folder / "plain/last.pt")["state_dict"], expected)
    steps = jobs.records(folder / "plain", "step")
    assert [record["loss"] for record in steps] == pytest.approx(losses, abs=1e-5)
    assert {(record["global_batch"], record["world_size"]) for record in steps} == {(32, len(ranks))}


@pytest.mark.parametrize("workers", SEVERAL)
def test_replicas_and_their_results_are_bit_identical(ended, workers):
    first, *others = (rank | {"own task": 0} for rank in ended[workers][1])
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("size", [45, 2])
@pytest.mark.parametrize("workers", WORKERS)
def test_rank_0s_model_scores_and_predicts_each_image_once(ended, workers, size):
    data = toy.Images(size, augment=False, seed=1)
    with torch.no_grad():
        outputs = toy.model().eval()(data.images)
    place = (outputs > outputs.gather(1, data.labels[:, None])).sum(1)
    got = ended[workers][1][-1]
    assert got[f"score {size}"] == {
        "class_metrics": ended["1"][1][0][f"score {size}"]["class_metrics"],  # tests/run has scikit-learn's
        "total": size,
        "correct_top1": (place < 1).sum(),
        "correct_top5": (place < 5).sum(),
        "loss": pytest.approx(F.cross_entropy(outputs, data.labels).item(), abs=1e-6),
        "skipped": 0,
        "unlabelled": 0,
        "custom": {},
        "regression_metrics": {},
        "interval": pytest.approx(
            [100 * end for end in binomtest(int((place < 1).sum()), size).proportion_ci(method="wilson")]
        ),
        "flip_tta": False,
        "twins": 0,
        "without_twins": None,
    }
    torch.testing.assert_close(got[f"predict {size}"], outputs)
