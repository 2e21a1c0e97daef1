from pathlib import Path

import pytest
import torch

from hvdtrain.cli import COMMANDS, main
from hvdtrain.cli.parsing import settings_of
from hvdtrain.config.schema import TrainConfig, about, flag, given
from hvdtrain.models.small_cnn import small_cnn
from tests.support import jobs, pictures
from tests.support.flags import parse_config

HOROVODS_EXAMPLE = (
    "--train-dir data/train --val-dir data/val --log-dir logs --checkpoint-format ./out/checkpoint-{epoch}.pth.tar "
    "--fp16-allreduce --batches-per-allreduce 2 --gradient-predivide-factor 2 --batch-size 3 --val-batch-size 4 "
    "--epochs 3 --base-lr 0.0125 --warmup-epochs 0 --momentum 0.9 --wd 0.00005 --no-cuda --seed 42"
)


@pytest.mark.parametrize(
    ("line", "meaning"),
    [
        ("--bs 8 --learning-rate 0.2", {"batch_size": 8, "lr": 0.2}),
        ("--num_warmup_epochs 2 --num_loader_threads=3", {"warmup_epochs": 2, "loader_workers": 3}),
        ("--warmup_epochs 2 --num-class 10 --print-freq 5", {"warmup_epochs": 2, "num_classes": 10, "log_every": 5}),
        ("-we 1 -p 7 -seed 3", {"warmup_epochs": 1, "log_every": 7, "seed": 3}),
        ("--seed_num 4 --local_rank=1 --gpu_device 2 --local-rank -1", {"seed": 4}),
        ("--no-cuda --wd 0.1 --use-adasum", {"device": "cpu", "weight_decay": 0.1, "use_adasum": True}),
        ("--train_dir=my_data --output my_run", {"train_dir": "my_data", "output": "my_run"}),
    ],
)
def test_old_flags_keep_their_meaning(line, meaning):
    assert given(parse_config("train", line.split())) == meaning


def test_help_is_short_and_help_all_is_whole(capsys, monkeypatch):
    def shown(*words):
        with pytest.raises(SystemExit):
            main(words)
        return capsys.readouterr().out

    monkeypatch.setenv("COLUMNS", "120")
    brief, whole = {name: shown(name, "--help") for name in COMMANDS}, shown("--help-all")
    assert all(text.count("\n") <= (44 if name == "train" else 35) for name, text in brief.items())
    assert all(flag(name) in brief["eval"] for name in settings_of("eval"))
    assert all(flag(name) in whole for name in TrainConfig.model_fields if about(name).group != "python")
    assert "--seed-num" not in whole
    assert shown("--help_all") == whole


def test_the_command_line_of_horovods_example_goes_on_from_its_checkpoints(capsys):
    pictures.data_set(Path("data"))
    words, model = [*HOROVODS_EXAMPLE.split(), "--arch", "small_cnn"], small_cnn(3)
    words += ["--milestones", "30", "60", "80"]  # the example's, in a run of any length
    optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.9)
    model.classifier[3].bias.grad = torch.tensor([1000.0, 0, 0])
    optimizer.step()
    Path("out").mkdir()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "out/checkpoint-1.pth.tar")
    theirs = Path("out/checkpoint-1.pth.tar").read_bytes()

    assert main([*words, "--max-steps", "5"]) == 0
    moved = jobs.load("out/checkpoint-run/last.pt")["state_dict"]["classifier.3.bias"] - model.classifier[3].bias
    assert moved.tolist() == pytest.approx([-0.025 * 0.9 * 1000, 0, 0], abs=0.1)
    assert main(words) == 0
    assert [record["step"] for record in jobs.records("out/checkpoint-run", "validation")] == [4, 5, 8, 12]
    assert Path("out/checkpoint-1.pth.tar").read_bytes() == theirs
    for epoch in (2, 3):
        model.load_state_dict(jobs.load(f"out/checkpoint-{epoch}.pth.tar")["model"])
    assert len(list(Path("logs").glob("events.out.tfevents.*"))) == 2

    assert main([*words, "--output", "another"]) == 2
    assert "belongs to another run" in capsys.readouterr().err
