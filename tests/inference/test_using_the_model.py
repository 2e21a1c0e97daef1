"""Mistakes, `hvdtrain.load`, embeddings, and models from and for the hub."""

import base64
import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import timm
import torch
import transformers
from PIL import Image

import hvdtrain
from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.config.schema import part
from hvdtrain.data.augmentation.preprocessing import Preprocessing
from hvdtrain.inference.classifier import Transform
from hvdtrain.models import hub
from tests.support import jobs, needs, pictures, toy

EVIL = "<img src=x onerror=alert(1)>&.jpg"


def table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its validation has an unreadable image, and after that two under a wrong label."""
    root = tmp_path_factory.mktemp("used")
    data = pictures.data_set(root / "data")
    pictures.write(data / "val", {"blue/0.jpg": "cut", f"blue/{EVIL}": "red", "red/z.jpg": "green"})
    flags = "--arch small_cnn --epochs 8 -b 6 --optimizer adamw --lr 0.003 --skip-unreadable --loader-workers 0"
    assert main(["--data", str(data), *flags.split(), "--output", str(root / "run")]) == 0
    return root / "run"


def test_mistakes_name_the_wrong_images_and_the_report_shows_them(run):
    rows = table(run / "mistakes.csv")
    assert {(Path(x["file"]).name, x["class"], x["answer"]) for x in rows} == {
        (EVIL, "blue", "red"),
        ("z.jpg", "red", "green"),
    }
    predicted = hvdtrain.load(run).predict(row["file"] for row in rows)
    assert [float(row["confidence"]) for row in rows] == pytest.approx(
        sorted(x.confidence for x in predicted)[::-1], abs=1e-5
    )
    words = ["eval", "--weights", str(run / "best.pt"), "--data", str(run.parent / "data"), "--skip-unreadable"]
    assert main([*words, "-b", "2", "--output", "scored"]) == main(["report", str(run), "-o", "page.html"]) == 0
    assert [row["file"] for row in table("scored/mistakes.csv")] == [row["file"] for row in rows]
    page = Path("page.html").read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page and "Confusion matrix" in page
    thumbnails = [
        Image.open(io.BytesIO(base64.b64decode(x)))
        for x in re.findall(r'<figure><img alt="" src="data:image/jpeg;base64,(.*?)"', page)
    ]
    assert [int(np.mean(x, (0, 1)).argmax()) for x in thumbnails] == [("red", "green").index(x["answer"]) for x in rows]


@pytest.mark.launch
def test_predict_writes_the_same_rows_and_embeddings_on_any_workers(run, monkeypatch):
    words = ["predict", str(run.parent / "data"), "--weights", str(run / "best.pt"), "-b", "3"]
    monkeypatch.setattr("hvdtrain.inference.predict._LARGEST_CHUNK", 6)
    assert main([*words, "-o", "alone.csv", "--embeddings", "alone.npz"]) == 0
    jobs.hvdtrain(3, *words, "-o", "three.csv", "--embeddings", "three.parquet")
    rows, arrays, columns = (
        table("alone.csv"),
        np.load("alone.npz"),
        pyarrow.parquet.read_table("three.parquet").to_pydict(),
    )
    assert rows == table("three.csv")
    readable = [row for row in rows if not row["error"]]
    assert (
        arrays["files"].tolist() == columns["file"] == [row["file"] for row in readable]
        and len(readable) == len(rows) - 1
    )
    np.testing.assert_allclose(arrays["embeddings"], columns["embedding"], atol=1e-6)
    confidences = hvdtrain.load(run).model.classifier[-1](torch.from_numpy(arrays["embeddings"])).softmax(1).amax(1)
    assert confidences.tolist() == pytest.approx([float(row["confidence"]) for row in readable], abs=1e-5)


WITHOUT_HOROVOD = """
import json, sys
sys.modules["horovod"] = sys.modules["mpi4py"] = None
import hvdtrain
from PIL import Image
classifier, paths = hvdtrain.load("model.safetensors"), sys.argv[1:]
images = [path if number % 2 else Image.open(path) for number, path in enumerate(paths)]
json.dump([(x.label, x.confidence) for x in classifier.predict(images)], open("loaded.json", "w"))
"""


@pytest.mark.extended
@pytest.mark.launch
def test_load_agrees_with_predict_on_the_imagenet_sample_without_horovod():
    sample, model = needs.imagenet_sample(), ["--arch", "resnet18", "--weights", needs.resnet18_weights()]
    assert main(["export", *model, "--classes", str(sample / "synsets.txt"), "-o", "model.safetensors"]) == 0
    assert main(["predict", str(sample / "val"), "--weights", "model.safetensors"]) == 0
    rows = table("predictions.csv")
    jobs.run([*jobs.interpreter(fresh=True), "-c", WITHOUT_HOROVOD, *(sample / "val" / row["file"] for row in rows)])
    labels, confidences = zip(*json.loads(Path("loaded.json").read_text()), strict=True)
    assert list(labels) == [row["class"] for row in rows]
    assert confidences == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-4)
    assert sum(row["file"].startswith(row["class"]) for row in rows) == 207


def test_load_imports_no_factory_unasked_and_says_what_is_wrong(run, monkeypatch):
    saved = jobs.load(run / "best.pt")
    torch.save(saved | {"settings": saved["settings"] | {"arch": "theirs:net"}}, "theirs.pt")
    Path("theirs.py").write_text("open('imported', 'w')\nfrom hvdtrain.models.small_cnn import small_cnn as net")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(InputError, match="pass arch='theirs:net'"):
        hvdtrain.load("theirs.pt")
    assert not Path("imported").exists()
    classifier = hvdtrain.load("theirs.pt", arch="theirs:net")
    assert classifier.predict(Image.new("RGBA", (9, 50), "blue"))[0].label == "blue"
    toy.trainer("own", max_steps=1, num_classes=7).fit()
    assert hvdtrain.load("own", model=toy.model(seed=1)).classes == list("0123456")
    torch.save(saved["state_dict"], "bare.pt")
    for path, message in {
        "own": "pass it as model=",
        "bare.pt": "does not name its classes",
        ".": "has no best.pt",
    }.items():
        with pytest.raises(InputError, match=message):
            hvdtrain.load(path)
    with pytest.raises(InputError, match=r"theirs\.py cannot be read: it is not an image"):
        classifier.predict(["theirs.py"])


@pytest.fixture
def tiny_vit():
    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, image_size=32
    )
    transformers.ViTModel(config).save_pretrained("vit")  # without a head
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")


@pytest.mark.parametrize(
    "model", ["hf:vit", "resnet18 --image-size 40", "timm:deit_tiny_patch16_224 --image-size 48 --model-kwargs depth=1"]
)
def test_an_exported_folder_gives_the_same_logits_through_its_own_library(model, tiny_vit):
    pictures.data_set(Path("data"))
    assert main(["--data", "data", "--arch", *model.split(), "--max-steps", "2", "-b", "8", "--output", "run"]) == 0
    assert main(["export", "--weights", "run/last.pt", "-o", "folder"]) == 0
    ours, image = hvdtrain.load("run/last.pt"), pictures.photo(90, 70)
    if model.startswith("hf:"):
        assert main(["export", "--arch", "hf:folder", "-o", "back.safetensors"]) == 0
        assert hvdtrain.load("back.safetensors").classes == ours.classes
        theirs = transformers.AutoModelForImageClassification.from_pretrained("folder")
        inputs = transformers.AutoImageProcessor.from_pretrained("folder", backend="pil")(
            image, return_tensors="pt"
        ).pixel_values
        names, scores, expected = (
            list(theirs.config.id2label.values()),
            theirs(inputs).logits,
            ours.model(inputs).logits,
        )
    else:
        theirs = timm.create_model("local-dir:folder", pretrained=True).eval()
        inputs = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))(image)[None]
        names, scores, expected = theirs.pretrained_cfg["label_names"], theirs(inputs), ours.model(inputs)
    torch.testing.assert_close(inputs[0], ours.transform(image), rtol=0, atol=1e-5)
    torch.testing.assert_close(scores, expected, rtol=0, atol=1e-5)
    assert names == ["blue", "green", "red"]
    assert main(["export", "--weights", "run/last.pt", "-o", "folder"]) == 2


def test_a_hub_models_own_code_is_never_run(tiny_vit, capsys):
    config = json.loads(Path("vit/config.json").read_text())
    Path("vit/config.json").write_text(
        json.dumps(config | {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Mine"}})
    )
    Path("vit/mine.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    assert main(["--arch", "hf:vit"]) == 2
    assert "never runs" in capsys.readouterr().err and not Path("ran").exists()


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224", "facebook/dinov2-small"])
def test_a_hub_model_brings_its_own_preprocessing(name):
    image, ours = (
        pictures.photo(400, 300),
        Transform(part(hvdtrain.TrainConfig(**hub.preprocessing(f"hf:{name}")), Preprocessing)),
    )
    theirs = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(
        image, return_tensors="pt"
    ).pixel_values[0]
    torch.testing.assert_close(ours(image), theirs, rtol=0, atol=1e-5)


def test_mlflow_has_the_records_of_a_resumed_run(monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').absolute()}")
    toy.trainer("run", mlflow="mine", max_steps=3).fit()
    toy.trainer("run", epochs=1).fit()
    client = mlflow.MlflowClient()
    (found,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert (found.info.status, found.data.params["epochs"], found.data.tags["resumed.epochs"]) == ("FINISHED", "3", "1")
    for key, (event, name) in {
        "train/loss": ("step", "loss"),
        "validation/macro_f1": ("validation", "macro_f1"),
    }.items():
        logged = sorted((x.step, x.value) for x in client.get_metric_history(found.info.run_id, key))
        assert logged == [(record["step"], record[name]) for record in jobs.records("run", event)]
