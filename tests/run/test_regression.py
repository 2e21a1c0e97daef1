"""--regression, from training to every use of the model."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error
from torch import nn

import hvdtrain
from hvdtrain import InputError, Mean, TrainConfig, Trainer
from hvdtrain.cli import main
from hvdtrain.config.resolve import resolve
from hvdtrain.config.schema import flag
from tests.support import jobs, measured, pictures

COUNT, VAL = 131, 23  # neither is a multiple of the batch or of the workers
SETTINGS = {"regression": True, "label_column": "age,taken", "epochs": 6, "batch_size": 9, "loader_workers": 0}
SKLEARN = {"mae": mean_absolute_error, "rmse": root_mean_squared_error, "r2": r2_score}


def fit(data, parts=None, **settings):
    config = TrainConfig(data=data, output="run", tensorboard=False, **SETTINGS).replace(**settings)
    return Trainer(config, **parts or {}).fit()


def table(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def columns(rows, prefix="predicted_"):
    return np.array([[float(row[prefix + name]) for name in ("age", "taken")] for row in rows])


def assert_as_sklearn(record, truths, answers):
    for name, metric in SKLEARN.items():
        assert record[name] == pytest.approx(metric(truths, answers), rel=1e-9)
        own = [record[f"{name}_age"], record[f"{name}_taken"]]
        assert own == pytest.approx(metric(truths, answers, multioutput="raw_values"), rel=1e-9)


class Trained:
    """One short run, with its data's numbers and what `predict` has answered for each image."""

    def __init__(self, root):
        self.data, self.folder, self.best = root / "d", root / "run", str(root / "run/best.pt")
        self.values = measured.write(self.data, COUNT, VAL)
        self.result = fit(self.data, output=self.folder)
        assert main(["predict", str(self.data / "images"), "--weights", self.best, "-o", str(root / "p.csv")]) == 0
        self.answers = columns(table(root / "p.csv"))
        self.images = sorted((self.data / "images").iterdir())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Trained(tmp_path_factory.mktemp("regression"))


@pytest.mark.launch
def test_metrics_are_scikit_learns_and_an_exact_run_is_one_model_on_any_workers_and_across_a_resume():
    values = measured.write("d", COUNT, VAL)
    train = ["--data", "d", "--regression", "--label-column", "age,taken", "--loss", "huber", "--mixup-alpha", "0.2"]
    train += ["--exact", "--epochs", "2", "-b", "6", "--global-batch-size", "24", "--loader-workers", "0"]

    def launch(workers, *commands):
        return jobs.run([*jobs.launcher(workers), *jobs.python("tests.workers.commands", *map(json.dumps, commands))])

    def whole(name):
        scoring = ["--weights", f"{name}/best.pt", "--loader-workers", "0"]
        scored = ["eval", "--data", "d", *scoring, "-b", "6", "--output", f"{name}-eval"]
        return [*train, "--output", name], scored, ["predict", "d/images", *scoring, "-o", f"{name}.csv"]

    assert "workers  3 (Horovod" in launch(3, *whole("three"), [*train, "--output", "resumed", "--max-steps", "7"])
    launch(1, *whole("one"), [*train, "--output", "resumed"])
    last = [jobs.records(name, "validation")[-1] for name in ("one", "three", "resumed")]
    assert len({(record["step"], record["model_digest"], *map(record.get, SKLEARN)) for record in last}) == 1
    for name in ("one", "three"):
        best = max(jobs.records(name, "validation"), key=lambda record: record["r2"])
        for folder, record in ((name, best), (f"{name}-eval", *jobs.records(f"{name}-eval", "validation"))):
            rows = sorted(table(f"{folder}/mistakes.csv"), key=lambda row: row["file"])
            assert record["total"] == VAL and columns(rows, "true_").tolist() == values[-VAL:].tolist()
            assert_as_sklearn(record, values[-VAL:], columns(rows))
            np.testing.assert_allclose(columns(table(f"{name}.csv"))[-VAL:], columns(rows), rtol=0, atol=1e-3)


def test_it_learns_a_timestamp_to_seconds_and_stores_the_training_splits_scale(trained):
    metrics = trained.result.best.metrics
    assert metrics["r2_age"] > 0.9 and metrics["r2_taken"] > 0.9 and metrics["mae_taken"] < 3
    assert "acc1" not in metrics
    saved = jobs.load(trained.best)
    assert saved["classes"] == ["age", "taken"]
    np.testing.assert_allclose(saved["target_scale"]["mean"], trained.values[:-VAL].mean(0), rtol=1e-14)
    np.testing.assert_allclose(saved["target_scale"]["std"], trained.values[:-VAL].std(0), rtol=1e-9)


def test_eval_on_other_data_needs_no_flag_and_keeps_the_runs_scale(trained, capsys):
    rows = np.flatnonzero(trained.values[:, 0] > 25)
    pictures.write("other", {f"{n}.png": trained.images[n].read_bytes() for n in rows})
    lines = [f"{n}.png,7,{trained.values[n, 1]},{trained.values[n, 0]}" for n in rows]
    Path("other/labels.csv").write_text("\n".join(["file,height,taken,age", *lines]))
    assert main(["eval", "--val-dir", "other", "--weights", trained.best, "--output", "scored"]) == 0
    (record,) = jobs.records("scored", "validation")
    assert record["mae"] == pytest.approx(mean_absolute_error(trained.values[rows], trained.answers[rows]), abs=1e-4)
    assert "2 targets (age, taken)" in capsys.readouterr().out
    assert [row["target"] for row in table("scored/per-class.csv")] == ["age", "taken"]
    assert main(["eval", "--val-dir", "other", "--weights", trained.best, "--label-column", "age,height"]) == 2
    assert "has the targets age, taken, but the validation data has age, height" in capsys.readouterr().err


def scored_truths(weights, *words):
    shutil.rmtree("scored", ignore_errors=True)
    assert main(["eval", "--weights", weights, "--loader-workers", "0", "--output", "scored", *words]) == 0
    rows = table("scored/mistakes.csv")
    return {float(cell) for row in rows for name, cell in row.items() if name.startswith("true_")}


AGES = {f"{n % 2}/{n + 60.5}_x.png": n + 60.5 for n in range(8)}


def write_ages(folder, header=None):
    pictures.write(folder, {name: measured.picture(int(age), 0) for name, age in AGES.items()})
    if header:
        Path(folder, "labels.csv").write_text("\n".join([header, *(f"{x},{x[0]},{age}" for x, age in AGES.items())]))


def test_eval_takes_the_learnt_column_though_it_is_called_value():
    for folder in ("d", "other"):
        write_ages(folder, "file,label,value")
    fit("d", label_column="value", max_steps=1, hold_out=0.25)
    assert main(["export", "--weights", "run/last.pt", "--output", "model.safetensors"]) == 0
    for weights in ("run/last.pt", "model.safetensors"):
        assert scored_truths(weights, "--val-dir", "other") == set(AGES.values())


@pytest.mark.parametrize(("group", "name"), [("?P<age>", "age"), ("", "value")])
def test_eval_takes_neither_folders_nor_ids_for_numbers_that_were_learnt_from_names(group, name, capsys):
    pattern = rf"^({group}[\d.]+)_"
    write_ages("d")
    write_ages("folders")
    write_ages("table", f"file,label,{name}")
    fit("d", label_column=None, label_pattern=pattern, max_steps=1, hold_out=0.25)
    assert main(["export", "--weights", "run/last.pt", "--output", "model.safetensors"]) == 0
    assert scored_truths("run/last.pt", "--data", "d") < set(AGES.values())
    assert scored_truths("run/last.pt", "--val-dir", "folders", "--label-pattern", pattern) == set(AGES.values())
    for weights in ("run/last.pt", "model.safetensors"):
        assert scored_truths(weights, "--val-dir", "table") == set(AGES.values())
        assert main(["eval", "--weights", weights, "--val-dir", "folders"]) == 2
        assert "give --label-pattern" in capsys.readouterr().err


def test_a_pack_trains_and_scores_without_flags(trained):
    assert main(["pack", str(trained.data), "pack", "--regression", "--label-column", "age,taken"]) == 0
    assert main(["eval", "--data", "pack", "--weights", trained.best, "--output", "scored"]) == 0
    assert jobs.records("scored", "validation")[0]["mae"] == pytest.approx(trained.result.best.metrics["mae"], abs=1e-4)
    assert "mae_taken" in fit("pack", regression=None, label_column=None, max_steps=1).validation.metrics


def test_exports_and_load_answer_as_predict_does(trained):
    for ending in ("onnx", "pt2", "safetensors"):
        assert main(["export", "--weights", trained.best, "--output", f"model.{ending}"]) == 0
    model = hvdtrain.load(trained.folder)
    images = torch.stack(list(map(model.transform, trained.images)))
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    assert main(["predict", str(trained.data / "images"), "--weights", "model.safetensors", "-o", "p.jsonl"]) == 0
    for answers in (
        session.run(["values"], {"images": images.numpy()})[0],
        torch.export.load("model.pt2").module()(images).detach(),
        model.model(images).detach(),
        [list(one.values.values()) for one in hvdtrain.load("model.safetensors").predict(trained.images)],
        columns(map(json.loads, Path("p.jsonl").read_text().splitlines())),
    ):
        np.testing.assert_allclose(answers, trained.answers, rtol=0, atol=1e-3)
    about = json.loads(session.get_modelmeta().custom_metadata_map["hvdtrain"])
    assert about["regression"] and about["target_scale"] == jobs.load(trained.best)["target_scale"]


def test_a_folder_for_timm_answers_in_own_units_unless_float32_cannot(trained, capsys):
    for name in ("age", "taken"):
        fit(trained.data, label_column=name, arch="resnet18", max_steps=1, output=name)
    assert main(["export", "--weights", "age/last.pt", "--output", "folder"]) == 0
    ours, theirs = hvdtrain.load("age"), timm.create_model("local-dir:folder", pretrained=True).eval()
    answer = theirs(ours.transform(trained.images[0])[None]).item()
    assert answer == pytest.approx(ours.predict(trained.images[0])[0].value, abs=1e-3)
    assert main(["export", "--weights", "taken/last.pt", "--output", "rounded"]) == 1
    assert "Try another format" in capsys.readouterr().err and not Path("rounded").exists()


def test_predict_gives_an_unreadable_image_a_row_and_replaces_only_its_own_table(trained, capsys):
    pictures.write("new", {"a.png": trained.images[0].read_bytes(), "b.png": b"no image"})
    for _ in range(2):
        assert main(["predict", "new", "--weights", trained.best]) == 0
    good, bad = table("predictions.csv")
    assert list(good) == ["file", "predicted_age", "predicted_taken", "error"]
    assert bad["predicted_age"] == "" and bad["error"] and not good["error"]
    for more, message in ((["--top-k", "2"], "--top-k ranks classes"), (["--no-regression"], "answer with numbers")):
        assert main(["predict", "new", "--weights", trained.best, *more]) == 2
        assert message in capsys.readouterr().err


def test_the_report_plots_answers_against_targets_and_keeps_their_names_text(trained):
    shutil.copytree(trained.data, "d")
    Path("d/labels.csv").write_text(Path("d/labels.csv").read_text().replace(",age,", ",=<b>age,", 1))
    fit("d", label_column="=<b>age,taken", max_steps=2)
    assert main(["report", "run", str(trained.folder), "--output", "report.html"]) == 0
    page = Path("report.html").read_text()
    assert "<h3>Answers against targets: =&lt;b&gt;age</h3>" in page and "=<b>age" not in page
    assert "Best r2" in page and f"{trained.result.best.metrics['r2']:.4f}" in page and "The largest errors" in page
    assert table("run/per-class.csv")[0]["target"] == "'=<b>age"


def test_the_dry_run_takes_real_steps(trained, capsys):
    words = ["--data", str(trained.data), "--regression", "--label-column", "age", "--loader-workers", "0"]
    assert main([*words, "--dry-run", "--output", "run"]) == 0
    assert "1 target (age)" in capsys.readouterr().out and not Path("run").exists()


@pytest.mark.parametrize(("metric", "pick"), [("mae", min), ("rmse_taken", min), ("r2_age", max)])
def test_the_best_model_is_picked_in_the_metrics_direction(trained, metric, pick):
    result = fit(trained.data, epochs=3, best_metric=metric)
    values = [record[metric] for record in jobs.records("run", "validation")]
    assert len(set(values)) == 3 and result.best.metrics[metric] == pick(values)


@pytest.mark.parametrize("name", ["mse", "l1", "huber"])
def test_each_loss_is_torchs_on_standardised_targets_even_for_outputs_without_a_column(trained, name):
    class Constant(nn.Module):
        def __init__(self):
            super().__init__()
            self.value = nn.Parameter(torch.tensor(0.25))

        def forward(self, images):
            return self.value + 0 * images.mean((1, 2, 3))

    ages = torch.tensor(trained.values[:, 0])
    mean, std = ages[:-VAL].mean(), ages[:-VAL].std(correction=0)
    parts = {"model": Constant(), "metrics": {"bias": Mean(lambda answers, targets: answers - targets)}}
    result = fit(trained.data, parts, label_column="age", loss=name, epochs=1, lr=0, batch_size=COUNT)
    loss = getattr(nn.functional, f"{name}_loss")(torch.full((COUNT - VAL,), 0.25), (ages[:-VAL] - mean) / std)
    assert jobs.records("run", "step")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert result.validation.metrics["bias"] == pytest.approx((mean + 0.25 * std - ages[-VAL:]).mean().item())


def test_trainer_predicts_in_own_units(trained):
    images = list(map(hvdtrain.load(trained.folder).transform, trained.images[:5]))
    trainer = Trainer(TrainConfig(data=trained.data, weights=trained.best, loader_workers=0))
    np.testing.assert_allclose(trainer.predict(images), trained.answers[:5], rtol=0, atol=1e-3)


def head(path):
    return jobs.load(path)["state_dict"]["classifier.3.weight"]


def test_a_fine_tune_keeps_head_and_scale_only_for_like_targets(trained):
    still = {"weights": trained.best, "regression": None, "lr": 0, "weight_decay": 0, "max_steps": 1}
    measured.write("like", 60, 10)
    fit("like", output="kept", **still)
    assert torch.equal(head("kept/last.pt"), head(trained.best))
    assert jobs.load("kept/last.pt")["target_scale"] == jobs.load(trained.best)["target_scale"]
    for asked, rows in (("taken,age", [1, 0]), ("taken", [1])):
        fit("like", output=asked, label_column=asked, **still)
        assert torch.equal(head(f"{asked}/last.pt"), head(trained.best)[rows])
        means = [jobs.load(path)["target_scale"]["mean"] for path in (f"{asked}/last.pt", trained.best)]
        assert means[0] == [means[1][row] for row in rows]
    values = measured.write("swapped", 60, 10)
    Path("swapped/labels.csv").write_text(Path("like/labels.csv").read_text().replace("age,taken", "taken,age"))
    fit("swapped", output="afresh", **still)
    assert not torch.isclose(head("afresh/last.pt"), head(trained.best)).any()
    assert jobs.load("afresh/last.pt")["target_scale"]["mean"] == pytest.approx(values[:50].mean(0)[::-1])


def test_a_head_never_passes_between_classes_and_numbers_even_under_the_same_names(trained, capsys):
    pictures.write("c", {f"{name}/{n}.png": measured.picture(n, 0) for name in ("age", "taken") for n in range(9)})
    still = {"lr": 0, "weight_decay": 0, "max_steps": 1}
    fit("c", weights=trained.best, regression=False, label_column=None, output="classes", **still)
    fit(trained.data, weights="classes/last.pt", output="numbers", seed=1, **still)
    assert jobs.load("classes/last.pt")["target_scale"] is None
    assert not torch.isclose(head("classes/last.pt"), head(trained.best)).any()
    assert not torch.isclose(head("numbers/last.pt"), head("classes/last.pt")).any()
    assert main(["eval", "--data", str(trained.data), "--weights", "classes/last.pt", "--regression"]) == 2
    assert "not trained with --regression" in capsys.readouterr().err


def test_a_resume_refuses_changed_numbers():
    measured.write("d", 40, 8)
    fit("d", max_steps=1)
    Path("d/labels.csv").write_text(Path("d/labels.csv").read_text().replace(",17", ",27", 1))
    with pytest.raises(InputError, match="other training data"):
        fit("d")


def test_only_a_run_that_has_not_learnt_says_so(trained, capsys):
    fit(trained.data, epochs=1, lr=0)
    assert "has not learnt: its best r2 is" in capsys.readouterr().out
    fit(trained.data, output="good")
    assert "has not learnt" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "label_smoothing": 0.1,
        "cutmix_alpha": 1,
        "class_weights": "balanced",
        "sampling": "balanced",
        "teacher": "resnet18",
        "num_classes": 5,
        "multi_label": True,
        "bce_sum": True,
        "loss": "ce",
        "best_metric": "mae_height",
    }.items(),
)
def test_a_setting_without_a_meaning_is_refused_by_name(trained, name, value):
    with pytest.raises(InputError, match=flag(name)):
        fit(trained.data, **{name: value})


def test_a_recipes_settings_for_classes_are_dropped_and_its_config_repeats_the_run(trained):
    small = {"arch": "resnet18", "image_size": 12, "global_batch_size": 18, "max_steps": 1}
    digest = fit(trained.data, recipe="rsb-a2", **small).model_digest
    settings = jobs.load("run/last.pt")["settings"]
    assert [settings[name] for name in ("loss", "cutmix_alpha", "mixup_alpha")] == ["mse", 0, 0.1]
    assert settings["auto_augment"] == "none"
    assert main(["--config", "run/config.yaml", "--output", "again"]) == 0
    assert jobs.records("again", "validation")[-1]["model_digest"] == digest


@pytest.mark.parametrize(("asked", "erased"), [({}, 0), ({"random_erase": 0.3}, 0.3)])
def test_only_the_users_own_erasing_is_kept(trained, asked, erased):
    fit(trained.data, recipe="speedrun", epochs=6, max_steps=1, **asked)
    assert jobs.load("run/last.pt")["settings"]["random_erase"] == erased


@pytest.mark.parametrize(
    ("asked", "expected"),
    [({}, ["adamw", 1e-3]), ({"lr": 0.02}, ["adamw", 0.02]), ({"optimizer": "sgd"}, ["sgd", None])],
)
def test_the_optimizer_is_adamw_unless_another_is_asked_for(asked, expected):
    config = resolve(TrainConfig(regression=True, **asked), {}, 1, own_lr=False)
    assert [config.optimizer, config.lr] == expected


@pytest.mark.parametrize(
    ("asked", "is_shifted"), [({}, False), ({"recipe": "speedrun", "epochs": 10}, False), ({"shift": 1}, True)]
)
def test_small_images_are_shifted_only_on_request_since_the_number_may_be_a_place(asked, is_shifted):
    pixels = np.zeros((12, 12, 3), np.uint8)
    pixels[5, 7] = 255
    measured.write("d", 24, 4)
    for path in Path("d/images").iterdir():
        Image.fromarray(pixels).save(path)
    places = set()

    def note_bright_pixel(model, arguments):
        if model.training:
            places.update(arguments[0][:, 0].flatten(1).argmax(1).tolist())

    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, 2))
    model.register_forward_pre_hook(note_bright_pixel)
    fit("d", {"model": model}, random_erase=0, near_duplicates=False, max_steps=2, **asked)
    assert 5 * 12 + 7 in places
    assert (len(places) > 1) == is_shifted


def test_the_users_own_auto_augment_is_kept_even_across_a_resume(trained):
    fit(trained.data, auto_augment="trivial", max_steps=1)
    fit(trained.data, max_steps=2)
    saved = jobs.load("run/last.pt")
    assert (saved["step"], saved["settings"]["auto_augment"]) == (2, "trivial")


def test_what_would_miss_the_standardising_is_refused(trained):
    pairs = [(torch.zeros(3), 1.0)] * 4
    with pytest.raises(InputError, match=r"your own data set's.*MSELoss"):
        fit(None, {"model": nn.Linear(3, 1), "train_data": pairs})
    with pytest.raises(InputError, match="rules out your own loss="):
        fit(trained.data, {"loss": nn.MSELoss()})
    with pytest.raises(InputError, match="Give its last layer that many outputs"):
        fit(trained.data, {"model": nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, 1))})
    with pytest.raises(InputError, match="--loss l1 is for numbers"):
        fit(pictures.class_folders(Path("photos")), regression=False, label_column=None, loss="l1")
