"""With --exact, a run is a function of the settings and the data alone."""

import itertools
import os
import re
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from hvdtrain import Callback, HvdtrainError, InputError, TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.exact import platform
from hvdtrain.models.digest import model_digest
from tests.step import test_any_model
from tests.support import jobs, pictures, toy
from tests.support.plain import plain_loop
from tests.support.tiers import extended
from tests.workers import any_model
from tests.workers.exact import outcome

SEVERAL = ["2", extended("3"), extended("5"), extended("3 under torchrun")]
TOY_CASES = [
    *("plain", "AdamW, EMA and a metric", "Muon, flips and a polynomial", "fp16 and clipping", "bf16", "spikes"),
    *("plateau and patience", "own buffers", "a shared stream", "a GAN in a loop"),
]
REAL_IMAGES = ["ResNet-18 on real images", "Fashion-MNIST"]


@pytest.fixture(scope="module")
def exact_runs(tmp_path_factory):
    """For "toy" or "slow" and the name of a launch: what each rank of tests/workers/exact.py has ended with."""

    def launch(key):
        kind, name = key
        return jobs.results_of("tests.workers.exact", kind, launch=name, folder=tmp_path_factory.mktemp("exact"))

    return jobs.SharedLaunches(launch)


def assert_identical(found, expected):
    (leaves, outline), (others, same) = map(torch.utils._pytree.tree_flatten_with_path, (found, expected))
    assert outline == same
    for (path, leaf), (_, other) in zip(leaves, others, strict=True):
        assert torch.equal(leaf, other) if isinstance(leaf, torch.Tensor) else leaf == other, path


@pytest.mark.parametrize("case", TOY_CASES)
@pytest.mark.parametrize("workers", SEVERAL)
def test_every_bit_is_the_same_on_any_worker_count_and_engine(exact_runs, workers, case):
    expected = exact_runs["toy", "1"][0]["same"]
    assert list(expected) == TOY_CASES
    for rank in exact_runs["toy", workers]:
        assert_identical(rank["same"][case], expected[case])


@pytest.mark.extended
@pytest.mark.parametrize(
    ("workers", "case"), [("2", "any model"), *itertools.product(["2", "3", "3 under torchrun"], REAL_IMAGES)]
)
def test_every_bit_is_the_same_for_any_model_and_on_real_images(exact_runs, workers, case):
    expected = exact_runs["slow", "1"][0]["same"]
    assert list(expected) == ["any model", *REAL_IMAGES]
    for rank in exact_runs["slow", workers]:
        assert_identical(rank["same"][case], expected[case])


def test_without_it_they_are_not(ended):
    folders = [ended[workers][0] for workers in ("1", "2", "3", "3 under torchrun")]
    digests = {jobs.records(folder / "dropout", "validation")[-1]["model_digest"] for folder in folders}
    assert len(digests) > 1


def test_the_mathematics_is_a_plain_loops(exact_runs):
    same, (expected, losses) = exact_runs["toy", "2"][0]["same"], plain_loop()
    toy.assert_same_state(same["plain"]["state_dict"], expected)
    assert [x["loss"] for x in same["plain"]["records"] if x["event"] == "step"] == pytest.approx(losses, abs=1e-5)


@pytest.mark.extended
def test_the_mathematics_is_a_plain_loops_for_any_model(exact_runs):
    for (name, _), state in exact_runs["slow", "2"][0]["same"]["any model"].items():
        case = getattr(any_model, name)
        reference = test_any_model.plain_loop(case)[-1] if case in any_model.CASES else None
        torch.testing.assert_close(
            state, reference or test_any_model.plain_loop_in_micro_batches(case), rtol=0, atol=1e-5
        )


def test_the_cases_do_what_they_are_there_for(exact_runs):
    same = exact_runs["toy", "1"][0]["same"]
    assert same["plateau and patience"]["step"] < 9 * 7
    assert len({x["lr"] for x in same["plateau and patience"]["records"] if x["event"] == "step" and x["epoch"]}) > 1
    assert same["own buffers"]["state_dict"]["centre"] > 0.5
    assert same["a GAN in a loop"][0]["1.num_batches_tracked"] == 2 * 7


@pytest.mark.parametrize("workers", SEVERAL)
def test_buckets_leave_during_the_backward_pass_and_only_the_first_step_sums_twice(exact_runs, workers):
    first, *later = exact_runs["toy", workers][0]["sends"]
    assert first == (0, True)
    assert all(early > 0 for early, _ in later)
    assert not any(has_second_sum for _, has_second_sum in later)


@pytest.mark.parametrize("workers", SEVERAL)
def test_unlike_workers_and_their_own_streams_are_refused(exact_runs, workers):
    for rank in exact_runs["toy", workers]:
        refusals = rank["refusals"]
        assert f"differ in torch: worker 0 has {torch.__version__}, and worker 1 has 1.0" in refusals["unlike"]
        assert "a stream for each worker" in refusals["own"]
        assert "hold different parameters" in refusals["lopsided"]


@pytest.mark.parametrize(
    "setting",
    [{"use_adasum": True}, {"sync_bn": True}, {"adaptive_batch": 64}, {"fp16_allreduce": True}, {"streams": "own"}],
)
def test_what_cannot_be_exact_is_refused_with_the_reason(setting):
    (name,) = setting
    words = "a stream for each worker" if name == "streams" else f"--{name.replace('_', '-')}"
    with pytest.raises(InputError, match=rf"--exact does not work with {words}: \w+"):
        toy.trainer("run", exact=True, **setting).fit()


class StopAt(Callback):
    def __init__(self, *steps):
        self.steps = steps

    def on_step(self, trainer):
        if trainer.step + 1 in self.steps:
            os.kill(os.getpid(), signal.SIGTERM)


def test_stops_change_neither_the_model_nor_the_records():
    settings = {"exact": True, "log_every": 5, "ema_decay": 0.9}
    toy.trainer("whole", **settings).fit()
    for _ in range(4):
        with pytest.raises(SystemExit):
            toy.trainer("stopped", callbacks=[StopAt(2, 4, 7, 12)], **settings).fit()
    toy.trainer("stopped", callbacks=[StopAt()], log_every=5).fit()  # a resume keeps the flag
    assert_identical(outcome("stopped"), outcome("whole"))
    assert [record["step"] for record in jobs.records("whole", "step")] == [1, 5, 7, 10, 14, 15, 20, 21]


def test_threads_belong_to_the_run_and_a_resume_elsewhere_says_that_exactness_ends(capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    torch.set_num_threads(2)
    toy.trainer("run", exact=True, max_steps=2).fit()
    assert torch.get_num_threads() == 1
    recorded = jobs.load("run/last.pt")["exact"]["platform"]
    assert recorded["torch"] == torch.__version__
    assert recorded["CPU features"]
    toy.trainer("run", max_steps=3).fit()
    assert "Exactness ends" not in capsys.readouterr().err
    with mock.patch.object(
        platform, "describe", lambda _: recorded | {"CPU features": f"{recorded['CPU features']} new"}
    ):
        toy.trainer("run", max_steps=4, threads=2).fit()
    torch.set_num_threads(1)
    assert (
        "Exactness ends at step 3: CPU features was none besides and is now new; --threads was 1 and is now 2."
    ) in capsys.readouterr().err
    toy.trainer("other", max_steps=1).fit()
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_tiny_gradient_beside_a_large_one_is_as_without_it_also_in_the_first_step_and_after_a_spike():
    def gradients(**settings):
        found, model = [], nn.Sequential(nn.Flatten(), nn.Linear(108, 7))
        model.tiny = nn.ParameterList([torch.zeros(7)])
        model.forward = lambda x: model[1](x.flatten(1)) + 1e-9 * model.tiny[0]
        nn.init.zeros_(model[1].weight), nn.init.zeros_(model[1].bias)

        class Look(Callback):
            def on_step(self, trainer):
                found.append([parameter.grad.clone() for parameter in model.parameters()])

        config = TrainConfig(**toy.SETTINGS | {"lr": 0, "max_steps": 5}, **settings)
        loss = lambda outputs, targets: F.cross_entropy(outputs, targets) * (1e12 if len(found) == 2 else 1)  # noqa: E731
        Trainer(config, model=model, train_data=toy.Images(), loss=loss, callbacks=[Look()]).fit()
        return found

    for exact, plain in zip(gradients(exact=True, output="a"), gradients(output="b"), strict=True):
        for one, other in zip(exact, plain, strict=True):
            assert 0 <= (one - other).norm() < 3e-7 * other.norm()


def test_a_nan_in_one_micro_batchs_gradient_ends_the_run_and_in_fp16_skips_the_step():
    def run(output, **settings):
        net, passes = toy.model(), iter(range(1000))
        net[7].weight.register_hook(lambda gradient: gradient * (torch.nan if next(passes) == 9 else 1))
        toy.trainer(output, net=net, exact=True, max_steps=5, **settings).fit()
        return jobs.load(f"{output}/last.pt")

    with pytest.raises(HvdtrainError, match="The loss is nan by step 4"):
        run("fp32")
    assert run("fp16", precision="fp16")["scaler"]["_growth_tracker"] == 2


def test_the_digest_follows_every_bit_but_not_the_memory_format():
    model = toy.model()
    digests = {model_digest(model)}
    assert model_digest(model.to(memory_format=torch.channels_last)) in digests
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.nextafter(tensor + 1) if tensor.is_floating_point() else tensor + 1)
        digests.add(model_digest(model))
    assert len(digests) == 1 + len(model.state_dict())


def test_records_the_summary_and_eval_give_one_digest(capsys):
    flags = ["--data", str(pictures.data_set(Path("data"))), "--loader-workers", "0"]
    for _ in range(2):  # the second has nothing to do
        assert main([*flags, "--arch", "small_cnn", "--epochs", "1", "--output", "run"]) == 0
    assert main(["eval", *flags, "--weights", "run/last.pt", "--output", "scored"]) == 0
    digests = [jobs.records(folder, "validation")[0]["model_digest"] for folder in ("run", "scored")]
    digests += re.findall(r"model_digest  (\w+)", capsys.readouterr().out)
    assert digests == [digests[0]] * 5


def test_the_report_says_where_two_runs_first_differ(capsys):
    class Nudge(Callback):
        def on_step(self, trainer):
            trainer.model[7].bias.data[0] += 1e-3 * (trainer.step == 10)

    for name, callbacks in {"a": [], "b": [], "<c>": [Nudge()]}.items():
        toy.trainer(name, exact=True, callbacks=callbacks).fit()
    capsys.readouterr()
    assert main(["report", "a", "b", "<c>"]) == 0
    assert capsys.readouterr().out.splitlines()[2:4] == [
        "a and b have the same model_digest at every validation that both have, up to step 21.",
        "a and <c> first differ in model_digest at step 14; at step 7 it was the same. "
        "Their losses first differ in the record of step 11.",
    ]
    assert "a and &lt;c&gt; first differ in model_digest at step 14" in Path("report.html").read_text()
