"""eval, predict and export."""

import csv
import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from torchvision import transforms

from hvdtrain import TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.models.small_cnn import small_cnn
from hvdtrain.reporting import console
from hvdtrain.results import ValidationResult
from tests.support import jobs, needs, pictures

HOSTILE = "=cmd|' <b>é"


def table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def preprocessed(files, about):
    """As a user would, from the exported description alone."""
    steps = about["preprocessing"]
    transform = transforms.Compose(
        [
            transforms.Resize(steps["resize_size"], transforms.InterpolationMode(steps["interpolation"])),
            transforms.CenterCrop(steps["image_size"]),
            transforms.ToTensor(),
            transforms.Normalize(steps["mean"], steps["std"]),
        ]
    )
    return torch.stack([transform(Image.open(file).convert("RGB")) for file in files])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    data = pictures.data_set(root / "data")
    for split in ("train", "val"):
        (data / split / "red").rename(data / split / HOSTILE)
    shutil.copy(data / "val/blue/blue0.jpg", data / "val/green")
    flags = ["--arch", "small_cnn", "--epochs", "8", "-b", "6", "--mean", "0.5", "--interpolation", "bicubic"]
    assert main(["--data", str(data), *flags, "--output", str(root / "run")]) == 0
    return root


@pytest.mark.extended
@pytest.mark.launch
def test_fine_tuning_predict_and_onnx_agree_on_real_images():
    needs.resnet18_weights()
    data = needs.real_data_set(Path("data"))
    flags = ["--recipe", "finetune", "--arch", "timm:resnet18.a1_in1k", "--epochs", 1, "-b", 6]
    jobs.hvdtrain(2, "--data", data, *flags, "--output", "run")
    jobs.hvdtrain(3, "predict", data / "train", "--weights", "run/best.pt", "-b", 5)
    assert main(["export", "--weights", "run/best.pt", "--output", "model.onnx"]) == 0

    rows, session = table("predictions.csv"), onnxruntime.InferenceSession("model.onnx")
    files = sorted((data / "train").glob("*/*"))
    assert [data / "train" / row["file"] for row in rows] == files
    about = json.loads(session.get_modelmeta().custom_metadata_map["hvdtrain"])
    images = preprocessed(files, about)
    own = timm.data.create_transform(
        **timm.data.resolve_data_config(timm.get_pretrained_cfg("resnet18.a1_in1k").to_dict())
    )
    assert torch.equal(images[0], own(Image.open(files[0]).convert("RGB")))
    confidences, answers = torch.from_numpy(session.run(None, {"images": images.numpy()})[0]).softmax(1).max(1)
    assert [row["class"] for row in rows] == [about["classes"][answer] for answer in answers]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidences.tolist(), abs=1e-4)


def test_eval_needs_no_model_flag_and_counts_each_class(run, capsys):
    assert main(["eval", "--weights", f"{run}/run/best.pt", "--data", f"{run}/data", "--output", "out"]) == 0
    assert jobs.records("out", "validation")[0]["loss"] == pytest.approx(jobs.load(run / "run/best.pt")["best"]["loss"])
    expected = [[f"'{HOSTILE}", "3", "3", "100.0"], ["blue", "3", "3", "100.0"], ["green", "4", "3", "75.0"]]
    assert [list(row.values()) for row in table("out/per-class.csv")] == expected
    assert table("out/per-class.csv") == table(run / "run/per-class.csv")
    assert "worst classes  green (3 of 4)" in capsys.readouterr().out


def test_weights_bring_their_preprocessing_whatever_the_model_is_called(run):
    where = {"weights": f"{run}/run/best.pt", "data": f"{run}/data"}
    by_factory = Trainer(TrainConfig(arch="hvdtrain.models.small_cnn:small_cnn", **where))
    for trainer in (by_factory, Trainer(TrainConfig(**where), model=small_cnn(3))):
        assert trainer.validate().loss == pytest.approx(jobs.load(run / "run/best.pt")["best"]["loss"])


def test_an_export_holds_out_what_its_run_did(run):
    data = ["--data", f"{run}/data/train"]
    assert main([*data, "--arch", "small_cnn", "--hold-out", "0.5", "--epochs", "1", "--output", "half"]) == 0
    assert main(["export", "--weights", "half/best.pt", "-o", "half.safetensors"]) == 0
    assert main(["eval", "--weights", "half.safetensors", *data, "--output", "out"]) == 0
    assert jobs.records("out", "validation")[0]["total"] == jobs.records("half", "validation")[0]["total"] == 12


def test_predict_gives_every_image_a_row_and_no_cell_a_formula(run):
    files = {"+1.jpg": "red", "a,b\n.jpg": "blue", "bad.png": b"no", "deep/er/c.jpg": "green", "notes.txt": b""}
    pictures.write("new", files)
    for name in ("p.csv", "p.jsonl"):
        assert main(["predict", "new", "--weights", f"{run}/run/best.pt", "--top-k", "9", "-b", "1", "-o", name]) == 0
    lines = [json.loads(line) for line in Path("p.jsonl").read_text().splitlines()]
    assert [(line["file"], line["class"]) for line in lines] == list(
        zip(files, [HOSTILE, "blue", None, "green"], strict=False)
    )
    assert lines[2]["error"] == "it is not an image of a known format"
    assert sum(lines[0][f"confidence{place}"] for place in ("", "_2", "_3")) == pytest.approx(1, abs=1e-5)
    rows = table("p.csv")
    assert [row["file"] for row in rows] == ["'+1.jpg", *[line["file"] for line in lines[1:]]]
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row.values())

    assert main(["predict", "new/+1.jpg", "--weights", f"{run}/run/best.pt", "-o", "one.jsonl"]) == 0
    assert json.loads(Path("one.jsonl").read_text())["confidence"] == lines[0]["confidence"]


def test_exports_hold_the_model_its_classes_and_its_preprocessing(run):
    for name in ("m.safetensors", "m.pt2"):
        assert main(["export", "--weights", f"{run}/run/best.pt", "-o", name]) == 0
    stock, extra = small_cnn(3).eval(), {"hvdtrain": ""}
    stock.load_state_dict(safetensors.torch.load_file("m.safetensors"))
    program, about = torch.export.load("m.pt2", extra_files=extra).module(), json.loads(extra["hvdtrain"])
    images = preprocessed(
        [run / "data/val" / name / file for name, file in (("blue", "blue0.jpg"), (HOSTILE, "red0.jpg"))], about
    )
    torch.testing.assert_close(program(images), stock(images))
    assert [about["classes"][answer] for answer in stock(images).argmax(1)] == ["blue", HOSTILE]
    assert main(["eval", "--weights", "m.safetensors", "--val-dir", f"{run}/data/val", "--output", "out"]) == 0
    assert jobs.records("out", "validation")[0]["loss"] == pytest.approx(jobs.load(run / "run/best.pt")["best"]["loss"])


def test_an_export_that_computes_something_else_is_not_kept(capsys, monkeypatch):
    Path("moody.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, num_classes):\n"
        "        super().__init__(3, num_classes)\n"
        "    def forward(self, x):\n"
        "        return super().forward(x.mean((2, 3))) + torch.compiler.is_exporting()\n"
    )
    monkeypatch.setattr("sys.path", [path for path in sys.path if path])
    torch.save(torch.nn.Linear(3, 1000).state_dict(), "w.pt")
    assert main(["export", "--weights", "w.pt", "--arch", "moody:Net", "-o", "out/m.pt2"]) == 1
    assert "outputs differ" in capsys.readouterr().err
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize(
    ("scores", "words", "message"),
    [
        (lambda _, x: x, ["--embeddings", "e.npz"], "does not call its last layer, fc"),
        (lambda _, x: x, ["--top-k", "4"], "has 3 outputs"),
        (lambda _, x: torch.arange(9.0).expand(len(x), 9), ["--num-classes", "2"], "has 9 outputs"),
        (lambda head, x: head(x) * torch.nan, [], "not numbers"),
    ],
)
def test_predict_writes_nothing_where_the_model_has_no_answer(scores, words, message, capsys, monkeypatch):
    class Net(torch.nn.Module):
        def __init__(self, num_classes):
            super().__init__()
            self.fc = torch.nn.Linear(3, num_classes)

        def forward(self, x):
            return scores(self.fc, x.mean((2, 3)))

    monkeypatch.setitem(sys.modules, "odd", SimpleNamespace(Net=Net))
    torch.save(Net(2 if "--num-classes" in words else 5).state_dict(), "w.pt")
    pictures.photo(9, 9).save("a.png")
    assert main(["predict", "a.png", "--weights", "w.pt", "--arch", "odd:Net", *words]) == 2
    assert message in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == {"a.png", "w.pt"}


def test_an_accuracy_of_zero_is_shown():
    result = ValidationResult(total=4, correct_top1=0, correct_top5=0, loss=9.0, class_metrics={"macro_f1": 0.0})
    assert console.scores(result).startswith("top-1 0.00% (0 of 4)")


def test_torchvisions_published_weights_come_from_its_cache_with_their_preprocessing(run, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(Path.cwd()))
    published = torchvision.models.ShuffleNet_V2_X1_5_Weights.DEFAULT
    model = torchvision.models.shufflenet_v2_x1_5()
    for layer in model.modules():
        layer.momentum = 1
    model(torch.randn(2, 3, 224, 224))  # statistics with which the input matters
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(model.state_dict(), Path("hub/checkpoints", Path(published.url).name))
    pictures.photo(300, 280).save("a.png")
    assert main(["predict", "a.png", "--arch", "shufflenet_v2_x1_5", "--pretrained"]) == 0
    confidence, answer = model.eval()(published.transforms()(Image.open("a.png"))[None]).softmax(1).max(1)
    (row,) = table("predictions.csv")
    assert (int(row["class"]), float(row["confidence"])) == (answer, pytest.approx(confidence.item(), abs=2e-6))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["predict", "--weights", "BEST"], "no images to label"),
        (["predict", "nowhere", "--weights", "BEST"], "nowhere does not exist"),
        (["predict", ".", "--weights", "BEST"], "holds no images"),
        (["predict", ".", "--weights", "BEST", "-o", "p.xlsx"], "should end in .csv or .jsonl"),
        (["predict", ".", "--weights", "BEST", "-o", "/dev/null/p.csv"], "Cannot write"),
        (["export", "--weights", "BEST", "-o", "m.pt"], "chooses the format"),
        (["export", "--weights", "m.safetensors", "-o", "m.safetensors"], "would be lost"),
        (["export", "--weights", "BEST", "--ema", "-o", "m.pt2"], "no averaged weights"),
        (["--arch", "timm:resnet_18"], "Did you mean timm:resnet18?"),
        (["--arch", "timm:resnet18.a1_in1"], "Did you mean timm:resnet18.a1_in1k?"),
        (["--arch", "nomodule:net"], "No module named 'nomodule'"),
        (["--arch", "hvdtrain.models.small_cnn:smal_cnn"], "Did you mean small_cnn?"),
        (["--arch", "torch.nn:Linear"], "must take num_classes"),
        (["--arch", "builtins:dict"], "returned a dict"),
        (["--arch", "small_cnn", "--pretrained"], "no published weights"),
        (["--num-class", "2"], "there are 6 classes"),
        (["--best-metric", "acc"], "Did you mean acc"),
        (["report", "."], "has no records"),
    ],
)
def test_a_mistake_gets_one_line(run, words, message, capsys):
    assert main([f"{run}/run/best.pt" if word == "BEST" else word for word in words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
