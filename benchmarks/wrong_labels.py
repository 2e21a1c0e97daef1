"""How well one training ranks CIFAR-10N's wrong labels, beside cleanlab on five folds of the same model.

    python -m benchmarks.wrong_labels FOLDER

FOLDER holds cifar10/train, and crowd-labels.csv with each file's clean, majority and single label.
"""

import argparse
import contextlib
import csv
import io
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold

import hvdtrain
from hvdtrain.step.margins import Margins


def train(folder, images, labels, epochs, **settings):
    folder.mkdir()
    np.savez(folder / "data.npz", train_images=images, train_labels=labels)
    usual = {"arch": "small_cnn", "epochs": epochs, "hflip": 0.5, "hold_out": 0, "batch_size": 64, "loader_workers": 0}
    with contextlib.redirect_stdout(io.StringIO()):
        hvdtrain.Trainer(
            hvdtrain.TrainConfig(data=folder / "data.npz", output=folder / "run", **usual | settings)
        ).fit()
    return folder / "run"


@contextlib.contextmanager
def timing_the_margins():
    """Yields a list whose sum is the CPU-seconds that were spent on margins."""
    spent = []

    def timed(method):
        def call(*arguments):
            began = time.thread_time()
            method(*arguments)
            spent.append(time.thread_time() - began)

        return call

    with contextlib.ExitStack() as patches:
        for name in ("add", "end_step", "exchange"):
            patches.enter_context(mock.patch.object(Margins, name, timed(getattr(Margins, name))))
        yield spent


def ours(folder, images, labels, epochs, **settings):
    began = time.thread_time()
    with timing_the_margins() as spent:
        run = train(folder, images, labels, epochs, **settings)
    cost = sum(spent) / (time.thread_time() - began)
    scores, suggested = np.zeros(len(labels)), np.zeros(len(labels), int)
    for row in csv.DictReader((run / "suspect-labels.csv").read_text().splitlines()):
        index = int(row["file"].rpartition(":")[2])
        scores[index], suggested[index] = float(row["score"]), int(row["suggested"])
    return scores, suggested, cost


def out_of_fold(folder, images, labels, epochs):
    probabilities = np.zeros((len(labels), labels.max() + 1))
    folder.mkdir()
    for fold, (trained, held) in enumerate(StratifiedKFold(5, shuffle=True, random_state=0).split(images, labels)):
        classifier = hvdtrain.load(train(folder / str(fold), images[trained], labels[trained], epochs))
        with torch.no_grad():
            for rows in np.array_split(held, 20):
                batch = torch.stack([classifier.transform(image) for image in images[rows]])
                probabilities[rows] = classifier.model(batch).softmax(1)
    return probabilities


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=20_000)
    parser.add_argument("--epochs", type=int, default=10)
    asked = parser.parse_args()
    from cleanlab.rank import get_label_quality_scores

    rows = list(csv.DictReader((asked.folder / "crowd-labels.csv").read_text().splitlines()))[: asked.images]
    images = np.stack([Image.open(asked.folder / "cifar10" / row["file"]).convert("RGB") for row in rows])
    names = sorted({row["clean"] for row in rows})
    clean = np.array([names.index(row["clean"]) for row in rows])
    for column in ("single", "majority"):
        labels = np.array([names.index(row[column]) for row in rows])
        is_wrong = labels != clean
        print(f"{column}: {is_wrong.mean():.1%} of {len(rows):,} labels are wrong", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            for title, settings in (("hvdtrain", {}), ("hvdtrain with mixup", {"mixup_alpha": 0.2})):
                scores, suggested, cost = ours(Path(scratch, title), images, labels, asked.epochs, **settings)
                worst = np.argsort(-scores)[:500]
                right = (suggested == clean)[worst][is_wrong[worst]].mean()
                found = f"{100 * average_precision_score(is_wrong, scores):.1f}"
                print(f"  {title}: AP {found}, {cost:.2%} of the time, {right:.0%} of suggestions right", flush=True)
            probabilities = out_of_fold(Path(scratch, "folds"), images, labels, asked.epochs)
        for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy"):
            quality = get_label_quality_scores(labels, probabilities, method=method)
            print(f"  cleanlab, {method}: AP {100 * average_precision_score(is_wrong, -quality):.1f}", flush=True)


if __name__ == "__main__":
    main()
