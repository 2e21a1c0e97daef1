"""`--weights` and `eval` take a run's folder."""

import shutil
from pathlib import Path

import pytest

from hvdtrain.cli import main
from hvdtrain.models import weights
from tests.support import jobs, pictures

QUICK = ["--loader-workers", "0"]
TRAINING = ["--epochs", "1", "--no-tensorboard", *QUICK]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = pictures.data_set(folder / "data", 4, 2)
    assert main(["--data", str(data), "--arch", "small_cnn", *TRAINING, "--output", str(folder / "run")]) == 0
    return folder


@pytest.fixture
def say(trained, capsys):
    shutil.copytree(trained / "run", "run")
    Path("data").symlink_to(trained / "data")

    def run(*words, code=0):
        capsys.readouterr()
        assert main(words) == code
        return " ".join("".join(capsys.readouterr()).split())

    return run


def test_the_best_weights_are_taken_or_else_the_last(say):
    assert "best weights: run/best.pt" in say("eval", "--weights", "run", "--data", "data", *QUICK)
    Path("run/best.pt").unlink()
    assert "since it has no best ones: run/last.pt" in say("predict", "data/val", "--weights", "run", *QUICK)
    Path("run/last.pt").unlink()
    assert "is a folder, but has no best.pt or last.pt" in say("eval", "run", code=2)


def test_eval_of_a_run_repeats_its_validation(say):
    assert "the run's validation images" in say("eval", "run", "--output", "scored", *QUICK)
    (ours,), (of_run,) = (jobs.records(name, "validation") for name in ("scored", "run"))
    assert all(ours[name] == of_run[name] for name in ("total", "correct_top1", "loss", "model_digest"))
    assert "both name the weights" in say("eval", "data", "--weights", "run", code=2)


def test_eval_fetches_nothing_from_an_address_that_only_the_run_names(say, closed_port):
    Path("run/config.yaml").write_text(f"data: http://127.0.0.1:{closed_port}/images")
    assert "Give --data or --val-dir" in say("eval", "run", code=2)


def test_a_fine_tune_from_a_folder_resumes_only_from_the_same_weights(say):
    words = ["--data", "data", *TRAINING, "--output", "tuned"]
    say(*words, "--weights", "run")
    say(*words, "--weights", "run/best.pt")
    assert "holds a run that started from" in say(*words, "--weights", "tuned", code=2)


def test_a_run_in_a_bucket_is_found(trained, minio, proxy):
    address = f"s3://{minio.bucket(trained / 'run')}"
    tensors, origin = weights.read(address)
    assert tensors.keys() == jobs.load(trained / "run/best.pt")["state_dict"].keys()
    assert origin.notices == (f"--weights takes the run's best weights: {address}/best.pt",)
