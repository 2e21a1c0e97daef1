import os
import shutil
from pathlib import Path

import pytest

from hvdtrain import HvdtrainError, InputError
from hvdtrain.cli import main
from hvdtrain.install import doctor, patches, toolchain
from hvdtrain.install.installer import reason_to_install, remedy_for
from hvdtrain.install.probe import Installed, examine
from tests.support import jobs

STOCK = Installed("0.28.1", ("Gloo", "MPI"))


@pytest.mark.extended
@pytest.mark.launch
def test_a_working_horovod_is_proved_and_left_alone(capsys):
    import horovod

    before = os.stat(horovod.__file__)
    assert main(["install-horovod"]) == 0
    output = capsys.readouterr().out
    assert "right sum under Gloo" in output
    assert "left alone" in output
    assert os.stat(horovod.__file__).st_ctime_ns == before.st_ctime_ns


@pytest.mark.parametrize(
    ("found", "options", "reason"),
    [
        (None, {}, "not installed"),
        (Installed("0.28.1", problem="undefined symbol"), {}, "undefined symbol"),
        (STOCK, {"needs_nccl": True}, "without NCCL"),
        (STOCK, {"force": True}, "as asked"),
        (Installed("0.28.1+hvdtrain.r00000000", ("Gloo",)), {}, "another version of hvdtrain"),
    ],
)
def test_reasons_to_replace_a_horovod(found, options, reason):
    assert reason in reason_to_install(found, **{"needs_nccl": False, "force": False} | options)


def test_a_compiler_newer_than_the_systems_library_has_its_own_remedy():
    assert "LD_LIBRARY_PATH" in remedy_for("libstdc++.so.6: version `CXXABI_1.3.15' not found")
    assert "--force" in remedy_for("undefined symbol")


def test_a_users_own_working_build_is_no_reason():
    assert reason_to_install(STOCK, needs_nccl=False, force=False) is None


@pytest.mark.launch
def test_a_horovod_built_for_another_torch_is_found_out(tmp_path):
    import horovod

    copy = shutil.copytree(Path(horovod.__file__).parent, tmp_path / "horovod")  # the working folder comes first
    (copy / "metadata.json").write_text('{"pytorch": "2.0.0"}')
    assert "2.0.0" in examine().problem
    next(copy.glob("torch/mpi_lib*.so")).write_bytes(b"")  # as unloadable as one that lacks its torch's symbols
    output = jobs.run([*jobs.python("horovod.runner.launch"), "-np", 2, "true"], expect=1)
    assert output.strip().endswith("Run: hvdtrain install-horovod")


@pytest.mark.launch
def test_an_archive_with_another_hash_is_refused(capsys):
    Path("horovod-0.28.1.tar.gz").write_bytes(b"something else")
    assert main(["install-horovod", "--sdist", "horovod-0.28.1.tar.gz"]) == 2
    assert "sha256 92a43f5a" in capsys.readouterr().err


def test_everything_missing_is_named_before_the_build(monkeypatch, tmp_path):
    for name in ("PATH", "CUDA_HOME", "HOROVOD_CUDA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(InputError) as refusal:
        toolchain.find(gpu=True)
    for remedy in ("apt-get install g++", "apt-get install make", "CUDA"):
        assert remedy in str(refusal.value)


def test_a_source_that_the_patches_do_not_fit_is_refused(tmp_path):
    (tmp_path / patches.EDITS[0].file).parent.mkdir(parents=True)
    (tmp_path / patches.EDITS[0].file).write_text("something else")
    with pytest.raises(HvdtrainError, match="Cannot patch"):
        patches.apply(tmp_path)


@pytest.mark.extended
@pytest.mark.launch
def test_doctor_passes_this_installation(capsys):
    assert main(["doctor"]) == 0
    subjects = [line[9:24].strip() for line in capsys.readouterr().out.splitlines() if line.startswith("ok")]
    assert subjects[:4] == ["torch", "Horovod", "MPI", "GPUs"]


def test_doctor_warns_if_the_driver_lacks_the_library_for_its_jpeg_decoder():
    missing, present = doctor.judge_jpeg_decoder("libabsent.so.1"), doctor.judge_jpeg_decoder("libm.so.6")
    assert (missing.level, present.level) == ("warning", "ok")
    assert "NVIDIA_DRIVER_CAPABILITIES" in missing.remedy


def test_doctor_has_a_remedy_for_each_problem():
    findings = [
        *doctor.judge_horovod(None, gpus=0, mpi=None),
        *doctor.judge_horovod(STOCK, gpus=8, mpi=None),
        doctor.judge_cores(16, gpus=8),
        doctor.judge_shared_memory(64 << 20),
    ]
    remedies = [finding.remedy for finding in findings if finding.level != "ok"]
    expected = ["install-horovod", "--gpu", "openmpi", "--force", "48 cores", "--shm-size"]
    assert [words in remedy for words, remedy in zip(expected, remedies, strict=True)] == [True] * 6
