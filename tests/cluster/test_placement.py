import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from hvdtrain import InputError
from hvdtrain.cluster.base import Cluster
from hvdtrain.cluster.placement import (
    HardwareSettings,
    claim,
    my_cores,
    place_loaders,
    precisions,
    require_own_gpus,
    share_cores,
)
from hvdtrain.cluster.start import tuning
from hvdtrain.cluster.team import Team
from hvdtrain.data.loading.prefetch import one_ahead
from hvdtrain.install import doctor
from hvdtrain.system.notices import Notices
from hvdtrain.system.resources import cores_near
from tests.support import jobs, pictures, toy
from tests.support.needs import DEVICES

GPU = torch.device("cuda", 0)


def test_local_workers_share_the_cores_unless_the_launcher_has():
    everything = set(range(64))
    assert my_cores(everything, [everything] * 8, None) == 8
    assert my_cores(everything, [everything] * 8, quota=16) == 2
    assert my_cores({0, 1}, [{0, 1}] * 8, None) == 1
    assert my_cores({0, 1, 2, 3}, [{0, 1, 2, 3}, {4, 5, 6, 7}], None) == 4


def test_a_gpus_cores_load_and_a_cpus_compute():
    assert share_cores(12, on_gpu=True, loaders=None) == (1, 11)
    assert share_cores(1, on_gpu=True, loaders=None) == (1, 1)
    assert share_cores(16, on_gpu=False, loaders=None) == (14, 2)
    assert share_cores(2, on_gpu=False, loaders=None) == (2, 0)
    assert share_cores(2, on_gpu=False, loaders=3) == (2, 3)


def test_loaders_stay_on_their_gpus_numa_node_if_it_has_room(tmp_path):
    (tmp_path / "0000:3b:00.0").mkdir()
    (tmp_path / "0000:3b:00.0/local_cpulist").write_text("0-23,48-70,71\n")
    near = cores_near("0000:3b:00.0", tmp_path)
    assert near == {*range(24), *range(48, 72)}
    assert place_loaders(11, near, [near] * 4 + [set(range(96)) - near] * 4) == (near, 5)
    assert place_loaders(11, near, [near] * 8) == (set(), 5)
    assert place_loaders(11, cores_near("0000:00:00.0", tmp_path), [set()]) == (set(), 5)


def test_a_driver_that_is_too_old_is_named_by_training_and_by_doctor(monkeypatch, capsys):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it")

    for name, value in {"is_available": lambda: False, "device_count": lambda: 8, "init": init}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    toy.trainer(device="auto", max_steps=1).fit()
    assert re.search(r"This run is on the CPU.*8 GPUs.*too old \(found version 12020\)", capsys.readouterr().err)
    with pytest.raises(InputError, match="too old"):
        toy.trainer(device="cuda").fit()
    assert (doctor._gpus(8).level, "too old" in doctor._gpus(8).text) == ("problem", True)


def test_an_elastic_job_on_gpus_is_given_time_for_nccl_to_start(monkeypatch):
    monkeypatch.setenv("HOROVOD_ELASTIC", "1")
    timeouts = [tuning(on_gpu=on_gpu, deterministic=False)["HOROVOD_GLOO_TIMEOUT_SECONDS"] for on_gpu in (False, True)]
    assert timeouts == ["5", "60"]


def test_auto_precision_is_mixed_only_for_training_on_a_gpu():
    assert precisions("auto", on_gpu=True, has_bf16=True) == ("bf16", "fp32")
    assert precisions("auto", on_gpu=True, has_bf16=False) == ("fp16", "fp32")
    assert precisions("auto", on_gpu=False, has_bf16=False) == ("fp32", "fp32")
    assert precisions("bf16", on_gpu=False, has_bf16=False) == ("bf16", "bf16")


@pytest.mark.parametrize(("gpus", "message"), [(("a", "b", "a"), "0 and 2 would share"), (("a", None), "Only one")])
def test_each_worker_needs_a_gpu_of_its_own(gpus, message):
    with pytest.raises(InputError, match=message):
        require_own_gpus(gpus)


def test_horovod_is_tuned_for_a_cpu_and_left_quick_for_a_gpu():
    assert float(tuning(on_gpu=False, deterministic=False)["HOROVOD_CYCLE_TIME"]) > 1
    assert tuning(on_gpu=False, deterministic=False)["OMPI_MCA_mpi_yield_when_idle"] == "1"
    assert "HOROVOD_CYCLE_TIME" not in tuning(on_gpu=True, deterministic=False)


def test_horovod_fuses_nothing_on_a_gpu_where_it_would_round_integers():
    assert tuning(on_gpu=True, deterministic=False)["HOROVOD_FUSION_THRESHOLD"] == "0"


@pytest.mark.launch
@pytest.mark.extended
@pytest.mark.parametrize(("threshold", "rounds"), [({}, True), ({"HOROVOD_FUSION_THRESHOLD": "0"}, False)])
def test_a_script_that_starts_horovod_itself_is_judged_by_the_fusion_that_it_started_with(threshold, rounds):
    Path("script.py").write_text(
        "import horovod.torch as hvd\n"
        "from hvdtrain.cluster.start import connect\n"
        "hvd.init()\n"
        "print(f'rounds: {connect(deterministic=True).rounds_integers_on_gpus}')\n"
    )
    output = jobs.run([*jobs.launcher(2, "gloo"), *jobs.interpreter(), "script.py"], env=threshold)
    assert output.count(f"rounds: {rounds}") == 2


@pytest.mark.parametrize("scripts_choice", ["none", "ieee", "tf32", "high", "medium"])
def test_tf32_follows_the_run_whatever_the_script_has_chosen(scripts_choice):
    backends = torch.backends
    hardware = replace(claim(HardwareSettings("cpu", "auto", None, False, 0), Team(Cluster()), Notices()), device=GPU)
    if scripts_choice in ("high", "medium"):
        torch.set_float32_matmul_precision(scripts_choice)
    else:
        backends.fp32_precision = scripts_choice
    try:
        for training, precision in ((False, "ieee"), (True, "tf32")):
            hardware.choose_kernels(training=training, is_usual=False)
            operators = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)
            assert [operator.fp32_precision for operator in operators] == [precision] * 3
            assert backends.cudnn.allow_tf32 == backends.cuda.matmul.allow_tf32 == training  # --compile reads these
            assert torch.get_float32_matmul_precision() == ("high" if training else "highest")
    finally:
        backends.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"
        backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32 = True, False


@pytest.mark.parametrize("device", DEVICES)
def test_batches_are_prepared_one_ahead_and_arrive_whole(device):
    device, prepared = torch.device(device), []

    def prepare(number):
        prepared.append(number)
        return torch.full([1 << 20], number).to(device, non_blocking=True) * 2

    batches = one_ahead(prepare, range(5), device)
    assert [(len(prepared), batch.unique().item()) for batch in batches] == [(2, 0), (3, 2), (4, 4), (5, 6), (5, 8)]
    assert not list(one_ahead(prepare, [], device))


@pytest.mark.launch
@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        ["--gpu-decode", "--no-small-images", "--profile"],
        ["--precision", "fp16", "--fp16-allreduce", "--clip-grad-norm", 5],
        ["--precision", "fp32", "--tf32", "--compile"],
    ],
)
def test_training_on_every_gpu_learns(tmp_path, options):
    data = pictures.data_set(tmp_path / "data", train=64)
    flags = ["--data", data, "--arch", "small_cnn", "--epochs", 8, "-b", 8, *options, "--output", "run"]
    output = jobs.hvdtrain(min(2, torch.cuda.device_count()), *flags, how="gloo", gpus=True)
    assert torch.cuda.get_device_name() in output
    assert jobs.records("run", "validation")[-1]["correct_top1"] == 9


@pytest.mark.gpu
def test_cudnn_searches_only_for_the_usual_batch_and_validation_has_no_tf32():
    seen, net = set(), toy.model()

    def look(layer, inputs):
        seen.add((layer.training, len(inputs[0]), torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32))

    net.register_forward_pre_hook(look)
    toy.trainer(net=net, device="cuda", channels_last=True, epochs=1).fit()
    assert seen == {(True, 8, True, True), (True, 3, False, True), (False, 8, True, False), (False, 5, False, False)}
