"""Wrong labels are found by the run itself, and folds score every image once."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics

import hvdtrain
from hvdtrain import Callback, InputError, TrainConfig, Trainer
from hvdtrain.cli import main
from tests.support import jobs, pictures

QUICK = {"epochs": 4, "batch_size": 8, "lr": 0.03, "loader_workers": 0, "tensorboard": False}
WRONG = {"red/0.png": "blue", "green/1.png": "red", "blue/2.png": "green"}  # with the colour that each really has


def colours(root="d", per_class=20):
    chance = np.random.default_rng(0)
    for name in pictures.COLOURS:
        for number in range(per_class):
            file = f"{name}/{number}.png"
            pixels = pictures.COLOURS[WRONG.get(file, name)] + chance.integers(-20, 21, (8, 8, 3))
            pictures.write(root, {file: pictures.encoded(Image.fromarray(pixels.astype(np.uint8)), "PNG")})
    return str(root)


def fit(output="run", parts=None, **settings):
    return Trainer(TrainConfig(**QUICK | settings, output=output), **parts or {}).fit()


def table(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


def short(file):
    return "/".join(Path(file).parts[-2:])


def worst_suspects(run):
    return {short(row["file"]): row["suggested"] for row in table(f"{run}/suspect-labels.csv")[: len(WRONG)]}


@pytest.mark.parametrize(
    "settings",
    [{}, {"mixup_alpha": 1, "cutmix_alpha": 1, "epochs": 8}, {"repeats": 2, "batch_size": 20, "epochs": 8}],
    ids=str,
)
def test_wrong_labels_come_first_with_their_true_classes(settings):
    fit(data=colours(), hold_out=0, **settings)
    assert worst_suspects("run") == WRONG
    assert sum(x.nbytes for x in jobs.load("run/last.pt")["margins"].values()) == 16 * 60
    assert main(["report", "run"]) == 0
    assert "<b>red</b>, but may be <b>blue</b>" in Path("run/report.html").read_text()


def test_a_score_is_the_mean_margin_that_the_steps_have_seen():
    seen = {}

    def step(model, batch):
        outputs = model(batch[0])
        for image, target, logits in zip(*batch, outputs.detach(), strict=True):
            rival = max(logits[index] for index in range(3) if index != target)
            seen.setdefault(float(image.double().square().sum()), []).append(float(rival - logits[target]))
        return torch.nn.functional.cross_entropy(outputs, batch[1]), outputs

    whole = {"small_images": False, "resize_mode": "squash", "hflip": 0, "image_size": 8, "arch": "small_cnn"}
    fit(data=colours(), hold_out=0, parts={"step": step}, **whole)
    scores = [float(row["score"]) for row in table("run/suspect-labels.csv")]
    assert scores == pytest.approx(sorted(map(np.mean, seen.values()), reverse=True), abs=1e-5)


def tagged_rows():
    shown = {path: WRONG.get(short(path), path.parent.name) for path in sorted(Path(colours()).glob("*/*"))}
    return [f"{short(path)},{path.parent.name}{'|warm' * (colour == 'red')}" for path, colour in shown.items()]


def test_with_several_labels_one_is_suggested_for_adding_or_removing():
    Path("tags.csv").write_text("\n".join(["file,labels", *tagged_rows()]))
    fit(data="d", train_labels="tags.csv", multi_label=True, hold_out=0, epochs=10, lr=0.1)
    found = worst_suspects("run")
    assert found.keys() == WRONG.keys() and found["red/0.png"] in ("", "blue|red")


def test_the_summary_and_the_report_give_the_interval_and_compare_two_runs(capsys):
    result = fit(data=colours(), hold_out=0.5).best
    low, high = result.interval
    assert low < result.metrics["acc1"] < high
    worded = f"{low:.2f}% to {high:.2f}%"
    assert f"95% interval of {worded}" in capsys.readouterr().out
    assert main(["eval", "--weights", "run/best.pt", "--data", "d"]) == 0
    assert worded in capsys.readouterr().out
    fit("idle", data="d", hold_out=0.5, lr=0, epochs=1)
    assert main(["report", "run", "idle"]) == 0
    verdict = "The difference is beyond chance, in favour of run"
    page = Path("report.html").read_text()
    assert verdict in capsys.readouterr().out
    assert page.index(worded) < page.index(verdict) < page.index("Settings that differ") < page.index("<svg")


def test_folds_score_each_image_by_the_model_that_has_not_seen_it(capsys):
    pooled = fit(data=colours(), folds=3).validation
    rows = table("run/out-of-fold.csv")
    assert [row["file"] for row in rows] == sorted(map(str, Path("d").resolve().glob("*/*")))
    for fold in "012":
        held = [row for row in rows if row["fold"] == fold]
        trained = {row["file"] for row in table(f"run/fold-{fold}/suspect-labels.csv")}
        assert trained == {row["file"] for row in rows} - {row["file"] for row in held}
        answers = hvdtrain.load(f"run/fold-{fold}/last.pt").predict([row["file"] for row in held])
        assert [x.confidence for x in answers] == pytest.approx([float(row["confidence"]) for row in held], abs=1e-5)
    truths, answers = ([row[column] for row in rows] for column in ("label", "class"))
    assert pooled.total == 60 and pooled.metrics["acc1"] == pytest.approx(100 * metrics.accuracy_score(truths, answers))
    assert pooled.metrics["macro_f1"] == pytest.approx(100 * metrics.f1_score(truths, answers, average="macro"))
    assert {short(row["file"]) for row in table("run/mistakes.csv")} == WRONG.keys()

    capsys.readouterr()
    assert fit("run/fold-1", data="d", folds=3).validation == pooled  # as a stopped fold says to resume
    assert capsys.readouterr().out.count("nothing to do") == 3
    assert main(["report", "run"]) == 0 and "95.00%" in Path("run/report.html").read_text()
    with pytest.raises(InputError, match="holds the runs of --folds"):
        fit(data="d")


def test_folds_pool_numbers_and_tags_too():
    Path("tags.csv").write_text("\n".join(["file,labels", *tagged_rows()]))
    assert fit("tags", data="d", train_labels="tags.csv", multi_label=True, folds=2, epochs=1).validation.total == 60
    Path("n.csv").write_text("\n".join(["file,age", *(f"{short(x)},{len(short(x))}" for x in Path("d").glob("*/*"))]))
    pooled = fit(data="d", train_labels="n.csv", regression=True, folds=2, epochs=1, lr=0.001).validation
    truths, answers = ([float(row[x]) for row in table("run/out-of-fold.csv")] for x in ("label", "predicted_age"))
    assert pooled.metrics["r2"] == pytest.approx(metrics.r2_score(truths, answers))


def test_what_would_carry_one_fold_into_the_next_is_refused():
    colours()
    for parts in ({"model": torch.nn.Linear(1, 1)}, {"callbacks": [Callback()]}):
        with pytest.raises(InputError, match="from one fold into the next"):
            fit(data="d", folds=2, parts=parts)
    assert fit(data="d", folds=2, fold=1, epochs=1, parts={"callbacks": [Callback()]}).output == Path("run/fold-1")
    fit("plain", data="d", max_steps=1)
    with pytest.raises(InputError, match="holds a run without folds"):
        fit("plain", data="d", folds=2)


@pytest.mark.launch
@pytest.mark.extended
def test_neither_depends_on_the_workers_or_on_a_resume(tmp_path):
    data, found = colours(tmp_path / "d"), []
    for launch in ("1", "3", "3 under torchrun"):
        (folder := tmp_path / launch).mkdir()
        files = ("mixed/suspect-labels.csv", "folds/out-of-fold.csv")
        for rank in jobs.results_of("tests.workers.trusted", data, launch=launch, folder=folder):
            found.append((json.dumps(rank), *((folder / name).read_text() for name in files)))
    assert len(set(found)) == 1 and worst_suspects("3/mixed") == WRONG


def test_folds_that_do_not_belong_together_are_not_pooled():
    fit("g", data=colours(), folds=2, fold=0, epochs=1, seed=1)
    with pytest.raises(InputError, match="Folds 0 and 1 were trained with different --seed"):
        fit("g", data="d", folds=2, epochs=1)
    for number in range(12):
        photo = pictures.photo(40, 40, number)
        pictures.write("e", {f"{number % 2}/{n}{number}.jpg": pictures.encoded(photo) for n in "ab"})
    fit("h", data="e", folds=2, fold=0, epochs=1, near_duplicates=False)
    with pytest.raises(InputError, match="do not hold each image once"):
        fit("h", data="e", folds=2, epochs=1)
    assert fit("x/fold-7", data="e", folds=2, epochs=1).output == Path("x/fold-7")


def test_weights_that_have_seen_the_images_are_refused_also_through_a_manifest():
    fit(data=colours(), max_steps=1)
    assert main(["check-data", "d", "--manifest", "m.csv"]) == 0
    with pytest.raises(InputError, match="a fold would score images that they have seen"):
        fit("folds", data="m.csv", folds=2, weights="run/last.pt")


def test_a_packs_tables_name_each_image_as_its_manifest_does():
    assert main(["pack", colours(), "packed", "--hold-out", "0"]) == 0
    assert main(["check-data", "packed", "--manifest", "m.csv"]) == 0
    fit(data="packed", epochs=1, folds=2)
    labels = {Path(row["file"]).name: row["label"] for row in table("m.csv")}
    assert {Path(row["file"]).name: row["label"] for row in table("run/out-of-fold.csv")} == labels
    assert all(labels[Path(row["file"]).name] == row["class"] for row in table("run/fold-0/suspect-labels.csv"))
