"""Messy data sets, built at random: each is read rightly, or is refused with flags that then give the truth.

The manifest of each, written and read back, gives the same images in the same order.
"""

import itertools
import json
import os
import random
import re
import shlex
from pathlib import Path

import pytest

from hvdtrain import InputError
from hvdtrain.cli.parsing import DATA_SETTINGS, Parser
from hvdtrain.config.schema import given
from hvdtrain.data.tools import write_manifest
from tests.support.pictures import encoded, mask, opened, photo, write

PHOTO, MASK = encoded(photo(12, 12)), mask()
CLASSES = [("amber", "moss", "slate"), ("great dane", "pug", "tabby cat"), ("10", "10,000", "50"), ("=a", "-1", "é")]
CLUTTER = {
    "README.md": "---\nlicense: mit\n---\nOur images",
    "LICENSE": "MIT",
    "train.py": "print(1)",
    "notes.txt": "im1.jpg is blurred",
    "config.json": '{"epochs": 3, "classes": 3}',
    "runs/metrics.csv": "epoch,loss\n1,0.5\n",
    "sample_submission.csv": "file,label\nim1.jpg,0\nim2.jpg,0\n",
    ".DS_Store": "x",
    "__MACOSX/._im1.jpg": "x",
    "means.npz": "x",
}
TROUBLES = ("twins", "marked twins", "rival column", "second table", "other sidecars", "coded splits")


def saved(chance, header, rows):
    separator = chance.choice([";", "\t", ","])
    lines = [separator.join(f'"{cell}"' if "," in str(cell) else str(cell) for cell in row) for row in (header, *rows)]
    return chance.choice(["", "\ufeff", "Our images\n\n"]) + chance.choice(["\n", "\r\n"]).join(lines)


def build(chance):
    """Returns the files, each image's class, split and patient, the flags it needs, and whether it may be refused."""
    classes = chance.choice(CLASSES)
    labels_in = chance.choice(["folders", "table", "sidecars", "names"])
    splits_in = chance.choice(["folders", "column", "nowhere"])
    troubles = set(chance.sample(TROUBLES, chance.choice([0, 0, 1, 1, 2])))
    has_patients = chance.random() < 0.4
    truth, files, rows = {}, {}, []
    for number in range(36):
        name, patient = classes[number // 2 % 3], f"P{number // 2}"
        split = "val" if number >= 24 else "train"
        folder = f"{split}/" * (splits_in == "folders") + (f"{name}/" if labels_in == "folders" else "images/")
        stem = folder + (f"{name}~{number}" if labels_in == "names" else f"im{number}")
        truth[f"{stem}.jpg"] = name, split, patient
        files[f"{stem}.jpg"] = PHOTO
        if "twins" in troubles:
            files[f"{stem}.png"] = MASK
        if "marked twins" in troubles:
            files[f"{stem}_outline.bmp"] = MASK
        if labels_in == "sidecars":
            files[f"{stem}.json"] = json.dumps({"label": name, "width": 12})
        elif "other sidecars" in troubles and labels_in == "folders":
            files[f"{stem}.json"] = json.dumps({"category": "ab"[number % 2]})
        elif number % 12 == 0:  # stray ones
            files[f"{stem}.json"] = chance.choice(['{"camera": "x"}', '{"label": "todo"}', "not JSON"])
        row = {"file": f"{stem}.jpg", "age": 20 + number % 7}
        if labels_in == "table":
            row["label"] = name
            row |= {"category": "xy"[number % 2]} if "rival column" in troubles else {}
        if splits_in == "column":
            row["split"] = {"train": "A", "val": "B"}[split] if "coded splits" in troubles else split
        rows.append(row | ({"Patient ID": patient} if has_patients else {}))
    header = chance.sample(list(rows[0]), len(rows[0]))
    files[chance.choice(["data.csv", "info.csv"])] = saved(chance, header, [[row[x] for x in header] for row in rows])
    if "second table" in troubles and labels_in in ("table", "folders"):
        wrong = [[path, classes[number % 3]] for number, path in enumerate(truth)]
        files["labels_old.csv"] = saved(chance, ["file", "label"], wrong)
    files |= dict(chance.sample(sorted(CLUTTER.items()), chance.randint(0, len(CLUTTER))))
    if not has_patients:
        truth = {path: (name, split, path) for path, (name, split, _) in truth.items()}
    flags = ["--label-pattern", r"(.+)~\d+"] if labels_in == "names" else []
    return files, truth, splits_in != "nowhere", flags, bool(troubles)


def offered(message):
    """Returns the groups of flags that a refusal prints. A user would fill in VALUE."""
    flags = re.findall(r"--[a-z-]+(?: (?:'[^']*'|[^\s']*[^\s'.,]))(?: '[^']*')*", message.replace("=VALUE", "=B"))
    return [shlex.split(flag) for flag in flags]


def opened_with(root, words):
    config, _ = Parser("check-data").parse_settings(words, DATA_SETTINGS)
    return opened(data=root, **given(config))


def images(data):
    return [
        (name, split.name(row), data.classes[target])
        for name, split in data.splits.items()
        for row, target in enumerate(split.targets())
    ]


def is_true(data, root, truth, has_splits):
    found = {os.path.relpath(path, root): (label, split) for split, path, label in images(data)}
    if {path: label for path, (label, _) in found.items()} != {path: own[0] for path, own in truth.items()}:
        return False
    if has_splits:
        return all(split.startswith(truth[path][1]) for path, (_, split) in found.items())
    sides = {(truth[path][2], split) for path, (_, split) in found.items()}
    return len(sides) == len({patient for patient, _ in sides}) and bool(data.val)


def outcomes(root, words, refusal, depth=4):
    """Yields the data as it is read after following the refusals in every way that they offer."""
    for flags in offered(str(refusal)) if depth else ():
        try:
            yield opened_with(root, [*words, *flags])
        except InputError as error:
            if str(error) != str(refusal):
                yield from outcomes(root, [*words, *flags], error, depth - 1)


@pytest.mark.parametrize("seeds", [range(0, 75), range(75, 150)], ids=["first", "second"])
def test_the_truth_or_a_refusal_that_leads_to_it_and_the_same_from_the_manifest(seeds):
    refusals = 0
    for seed in seeds:
        files, truth, has_splits, words, may_be_refused = build(random.Random(seed))
        write(root := Path(f"d{seed}").absolute(), files)
        try:
            data = opened_with(root, words)
            assert is_true(data, root, truth, has_splits), seed
        except InputError as refusal:
            assert may_be_refused, (seed, refusal)
            refusals += 1
            read = itertools.islice(outcomes(root, words, refusal), 20)
            data = next((data for data in read if is_true(data, root, truth, has_splits)), None)
            assert data, (seed, refusal)
        manifest = root / "m.csv" if seed % 2 else Path(f"m{seed}.csv")
        write_manifest.write(data, manifest, str(root))
        again = opened(data=manifest)
        assert (images(again), again.classes) == (images(data), data.classes), seed
    assert 10 < refusals < 50
