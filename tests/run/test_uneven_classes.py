"""Class weights, balanced sampling, and the metrics that go with them."""

import csv
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from hvdtrain import InputError
from hvdtrain.cli import main
from hvdtrain.data.tables import weight_file
from hvdtrain.data.targets.multi_label import average_precision
from hvdtrain.plan.sampling import Balanced
from hvdtrain.plan.steps import Plan, Progress
from tests.support import jobs, pictures, toy
from tests.workers import uneven as worker


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """By the number of workers: the folder, and what each rank has found."""
    found = {}
    for workers in (1, 3):
        folder = tmp_path_factory.mktemp("uneven")
        (folder / "weights.txt").write_text("\n".join(f"{index} {x}" for index, x in enumerate(worker.WEIGHTS)))
        jobs.run([*jobs.launcher(workers), *jobs.python("tests.workers.uneven")], cwd=folder)
        found[workers] = folder, [jobs.load(folder / f"rank{rank}.pt") for rank in range(workers)]
    return found


@pytest.mark.parametrize("name", worker.RUNS)
def test_the_metrics_are_scikit_learns_on_every_worker(uneven, name):
    val = worker.validation_set()
    for found in (rank[name] for _, ranks in uneven.values() for rank in ranks):
        with warnings.catch_warnings(action="ignore"):
            if name == "tags":
                truths, scores = worker.tagged(val).tensors[1], found["scores"]
                expected = {f"{x}_f1": metrics.f1_score(truths, scores > 0, average=x) for x in ("micro", "macro")}
                expected["mAP"] = metrics.average_precision_score(truths, scores)
            else:
                answers = found["scores"].argmax(1)
                expected = {"balanced_acc": metrics.balanced_accuracy_score(val.labels, answers)}
                expected["macro_f1"] = metrics.f1_score(val.labels, answers, average="macro")
        assert {key: found["metrics"][key] / 100 for key in expected} == pytest.approx(expected, abs=1e-12)
        assert all(0 < value < 1 for value in expected.values())


@pytest.mark.parametrize("name", worker.RUNS)
def test_the_model_and_its_mistakes_do_not_depend_on_the_workers(uneven, name):
    (alone, (first,)), (together, (second, *_)) = uneven[1], uneven[3]
    assert first[name]["digest"] == second[name]["digest"]
    for table in ("mistakes.csv", "per-class.csv"):
        assert (alone / name / table).read_text() == (together / name / table).read_text()
    key = worker.RUNS[name].get("best_metric", "mAP" if name == "tags" else "acc1")
    best = max(jobs.records(alone / name, "validation"), key=lambda record: (record[key], -record["loss"]))
    assert jobs.load(alone / name / "best.pt")["step"] == best["step"]


def test_the_weighted_loss_is_torchs_over_the_global_batch(uneven):
    folder, data, model = uneven[3][0] / "weighted", worker.training_set(), worker.linear()
    optimizer, plan = torch.optim.SGD(model.parameters(), 1, 0.9, weight_decay=0.01), Plan(len(data), 32, 32, 3)
    loss_of = torch.nn.CrossEntropyLoss(torch.tensor(worker.WEIGHTS), label_smoothing=0.1)
    for request, record in zip(plan.requests(Progress(), 0, 1), jobs.records(folder, "step"), strict=True):
        loss = loss_of(model(data.images[request.indices]), data.labels[request.indices])
        assert record["loss"] == pytest.approx(loss.item(), rel=1e-4)
        optimizer.param_groups[0]["lr"] = record["lr"]
        optimizer.zero_grad()
        (loss * len(request.indices) / 32).backward()  # a short last step is a smaller one
        optimizer.step()
    toy.assert_same_state(jobs.load(folder / "last.pt")["state_dict"], model.state_dict())


def test_each_labels_precision_and_recall_are_scikit_learns(uneven):
    folder, (found, *_) = uneven[3]
    scores = worker.linear().requires_grad_(False)
    scores.load_state_dict(jobs.load(folder / "tags/best.pt")["state_dict"])
    images, truths = worker.tagged(worker.validation_set()).tensors
    expected = metrics.precision_recall_fscore_support(truths, scores(images) > 0, zero_division=0)
    rows = list(csv.DictReader((folder / "tags/per-class.csv").read_text().splitlines()))
    for column, values in zip(("precision", "recall", "f1"), expected, strict=False):
        assert [float(row[column]) for row in rows] == pytest.approx(100 * values, abs=1e-4)
    assert "acc1" not in found["tags"]["metrics"]


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=2).filter(lambda pairs: any(x for _, x in pairs)))
def test_average_precision_with_ties_is_scikit_learns(pairs):
    scores, truths = (np.array(column) for column in zip(*pairs, strict=True))
    assert average_precision(scores.astype(float), truths) == pytest.approx(
        metrics.average_precision_score(truths, scores)
    )


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.integers(0, 9))
def test_balanced_sampling_evens_out_the_classes_and_within_them_the_samples(classes, seed):
    classes = np.array(classes)
    epochs = [Balanced(classes).order(seed, epoch) for epoch in range(4)]
    assert all(np.ptp(np.bincount(classes[order], minlength=6)[np.unique(classes)]) <= 1 for order in epochs)
    drawn = np.bincount(np.concatenate(epochs), minlength=len(classes))
    assert drawn.sum() == 4 * len(classes)
    assert all(np.ptp(drawn[classes == one]) <= 1 for one in np.unique(classes))


@pytest.mark.parametrize(
    "text",
    [
        "cat 2.5\ngreat dane 1\nclass 3 0",
        "Weights 2026\r\n\r\nClass;Weight\r\nCat;2,5\r\n;\r\nGreat Dane;1\r\nclass 3;0;\r\n",
        '"class","weight"\n"great dane",1.0\n"class 3",0\n"cat","2,5"',
        "# mine\ncat: 25e-1\n'great dane': 1\nclass 3 = 0",
        '{"cat": 2.5, "class 3": 0,\n"great dane": 1}',
        "[2.5, 1, 0]",
        "2.5\n1\n0\n",
    ],
)
def test_a_weights_file_as_people_save_it(text):
    Path("w").write_text(text, "utf-8-sig", newline="")
    assert weight_file.read("w", ["cat", "great dane", "class 3"]) == {0: 2.5, 1: 1, 2: 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cta 1\ndog 2", "line 1: there is no class 'cta'. Did you mean cat"),
        ("class,weight\ncat,1\nbird,2", "line 3: there is no class 'bird'"),
        ("cat 1\ncat 2", "second weight"),
        ('{"cat": 1, "cat": 2}', "second weight"),
        ("cat -1", "weight -1"),
        ("cat 1\ndog nan", "not a class and a number"),
        ("cat high\ndog 1", "line 1: 'cat high' is not a class and a number"),
        ("", "has no weights"),
        ("{cat", "not valid JSON"),
        ("class,proportion\ncat,0.9\ndog,0.1", "has counts"),
        ("class,num_images\ncat,90\ndog,10", "has counts"),
    ],
)
def test_a_wrong_weights_file_gets_one_message(text, message):
    Path("w").write_text(text)
    with pytest.raises(InputError, match=message):
        weight_file.read("w", ["cat", "dog"])


def test_the_header_points_to_the_remedies_and_an_empty_class_is_refused(capsys):
    pictures.class_folders(pictures.data_set(Path("balanced"), train=2) / "train", 25, ["red"])
    words = ["--data", "balanced", "--arch", "small_cnn", "--max-steps", "1"]
    for flags in ([], ["--class-weights", "balanced"], ["--sampling", "balanced"]):
        assert main([*words, *flags]) == 0
        assert ("very uneven: red has 25 training images, and blue 2" in "".join(capsys.readouterr())) == (not flags)
    Path("classes.txt").write_text("red\ngreen\nblue\nblack")
    assert main([*words, "--classes", "classes.txt", "--sampling", "balanced"]) == 2
    assert "there is none of black" in capsys.readouterr().err

    Path("w.txt").write_text("blue 3")
    assert main([*words, "--class-weights", "w.txt", "--output", "run"]) == 0
    Path("w.txt").write_text("blue 4")
    assert main([*words[:-2], "--output", "run"]) == 2
    assert "other class weights" in capsys.readouterr().err
