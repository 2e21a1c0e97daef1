"""Each option that trades something for speed, on two real workers, against a plain loop."""

import json

import pytest
import torch
import torchvision

from hvdtrain.models.layers import blocks
from tests.support import jobs, toy
from tests.support.plain import plain_loop
from tests.support.tiers import extended


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(("cpu", "mpirun"), id="cpu-mpirun"),
        pytest.param(("cpu", "torchrun"), id="cpu-torchrun", marks=pytest.mark.extended),
        pytest.param(("cuda", "mpirun"), id="cuda-mpirun", marks=pytest.mark.gpu),
        pytest.param(("cuda", "torchrun"), id="cuda-torchrun", marks=pytest.mark.gpu),
    ],
)
def device_and_launcher(request):
    return request.param


@pytest.fixture(scope="module")
def job(device_and_launcher, tmp_path_factory):
    """The results of every option but --compile."""
    return launch(*device_and_launcher, tmp_path_factory.mktemp("options"))


@pytest.fixture(scope="module")
def compiled_job(device_and_launcher, tmp_path_factory):
    return launch(*device_and_launcher, tmp_path_factory.mktemp("compiled"), "compiled", "compiled on hosts")


def launch(device, how, folder, *only):
    on_gpus = device == "cuda"
    if on_gpus and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    command = [*jobs.launcher(2, how), *jobs.python("tests.workers.options", device, *only)]
    output = jobs.run(command, cwd=folder, gpus=on_gpus, env={"HOROVOD_TIMELINE": str(folder / "timeline.json")})
    first, second = (jobs.load(folder / f"rank{rank}.pt") for rank in range(2))
    return first | {
        "other": second,
        "folder": folder,
        "output": output,
        "on_gpus": on_gpus,
        "is_ddp": how == "torchrun",
    }


def adasum(gradients):
    """Maleki et al. (arXiv 2006.02924)."""
    a, b = (gradient.double() for gradient in gradients)
    return sum(x * (1 - (a * b).sum() / (2 * (x * x).sum())) for x in (a, b) if x.any()).float()


@pytest.mark.parametrize(
    ("variant", "reference", "tolerance"),
    [
        ("clipped", {"clip": 0.2}, 1e-5),
        ("clipped fp16", {"clip": 0.2}, 3e-3),
        ("predivided", {}, 1e-5),
        ("fp16 allreduce", {}, 1e-3),
        ("adasum", {"combine": adasum}, 1e-5),
        ("sync_bn", {"micro_batch": 16}, 1e-5),
    ],
)
def test_the_option_does_what_a_plain_loop_does(job, variant, reference, tolerance):
    if job["is_ddp"] and variant == "adasum":
        assert "needs Horovod over MPI" in job[variant]
        return
    if job["on_gpus"] and variant == "adasum":
        reference = {}  # within a host, it is a sum
    expected, _ = plain_loop(**reference)
    toy.assert_same_state(job[variant], expected, parameters=tolerance, statistics=tolerance)
    toy.assert_same_state(job["other"][variant], job[variant], parameters=0, statistics=0)
    if reference:
        assert not torch.allclose(expected["7.weight"], plain_loop()[0]["7.weight"], atol=5 * tolerance)


def test_fp16_allreduce_really_rounds(job):
    assert not torch.allclose(job["fp16 allreduce"]["7.weight"], job["predivided"]["7.weight"], atol=2e-6, rtol=0)


def test_gradients_are_summed_during_the_backward_pass(job):
    assert job["profiled overlapped"]


@pytest.mark.extended
@pytest.mark.parametrize("variant", ["compiled", "compiled on hosts"])
def test_a_compiled_model_does_what_a_plain_loop_does(compiled_job, variant):
    toy.assert_same_state(compiled_job[variant], plain_loop()[0], parameters=1e-5, statistics=1e-5)
    toy.assert_same_state(compiled_job["other"][variant], compiled_job[variant], parameters=0, statistics=0)


@pytest.mark.extended
def test_only_between_hosts_are_gradients_summed_during_a_compiled_backward_pass(compiled_job):
    assert compiled_job["compiled on hosts overlapped"]
    assert not compiled_job["compiled overlapped"]


@pytest.mark.extended
def test_each_run_is_traced_once_whatever_the_odd_batches_and_statistics_do(compiled_job):
    assert compiled_job["graphs"] == 1 + (1 + 2)  # between hosts, the graph and then its two pieces


@pytest.mark.parametrize(
    ("variant", "remedy"),
    [("uneven", "a multiple of 16"), ("short step", "Add --drop-last"), ("compiled", "does not work with --compile")],
)
def test_sync_bn_is_refused_where_it_would_hang(job, variant, remedy):
    assert remedy in job[f"sync_bn, {variant}"]
    assert not (job["folder"] / f"sync_bn, {variant}").exists()


def test_the_log_splits_each_step_and_names_the_slow_worker(job):
    for record in jobs.records(job["folder"] / "slow", "step"):
        shares = [record[name] for name in ("data_wait", "compute", "communication_wait")]
        assert min(shares) > 0
        assert sum(shares) == pytest.approx(1)
    assert "note: Worker 1 on " in job["output"]
    assert "One worker limits this run" in job["output"]


def test_the_profile_holds_five_steps_and_horovods_timeline_names_the_buckets(job):
    names = [
        event.get("name") for event in json.loads((job["folder"] / "profiled/trace.json").read_text())["traceEvents"]
    ]
    assert names.count("waiting for workers") in ((5, 10) if job["on_gpus"] else (5,))  # a GPU has a row of its own
    assert "aten::convolution_backward" in names
    if not job["is_ddp"]:
        timeline = (job["folder"] / "timeline.json").read_text()
        assert "gradients.0.weight" in timeline
        assert "ALLREDUCE" in timeline


@pytest.mark.launch
@pytest.mark.parametrize(
    ("workers", "how", "message"), [(2, "gloo", "needs MPI"), extended(3, "mpirun", "power of two")]
)
def test_adasum_is_refused_where_horovod_cannot_run_it(workers, how, message):
    command = [*jobs.launcher(workers, how), *jobs.python("tests.workers.long_job", '{"use_adasum": true}')]
    assert jobs.run(command, expect=2).count(message) == 1


@pytest.mark.parametrize(
    ("arch", "kind", "count"),
    [("resnet18", "BasicBlock", 8), ("vit_b_32", "EncoderBlock", 12), ("vgg11", "Sequential", 2)],
)
def test_a_models_repeated_blocks_are_found(arch, kind, count):
    with torch.device("meta"):
        model = torchvision.models.get_model(arch)
    assert [type(block).__name__ for block in blocks(model)].count(kind) == count
