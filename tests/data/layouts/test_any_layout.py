"""Layouts put together at random give the true labels and splits, or are refused."""

import json
import os
import random
from pathlib import Path

from hvdtrain import InputError
from tests.support.pictures import encoded, mask, opened, photo, write

CLASS_NAMES = [
    ("amber", "moss", "slate"),
    ("golden retriever", "great dane", "pug"),
    ("2", "9", "10"),
    ("bus", "train", "test tube"),
    ("mask", "no_mask", "visor"),
    ("n01440764", "n01443537", "n01484850"),
]
SPLIT_NAMES = [
    ("train", "val"),
    ("Training", "Testing"),
    ("train_set", "valid_set"),
    ("train", "dev"),
    ("lernen", "pruefen"),
]
PHOTO = encoded(photo(12, 12))


def table(chance, header, rows):
    """The file's extension and content."""
    kind = chance.choice([",", ";", "\t", ", ", "jsonl", "json"])
    if kind.startswith("json"):
        records = [dict(zip(header, row, strict=True)) for row in rows]
        return kind, json.dumps(records) if kind == "json" else "\n".join(map(json.dumps, records))
    order = chance.sample(range(len(header)), len(header))
    top = [chance.choice([str, str.upper])(cell) if cell.islower() and cell in KNOWN else cell for cell in header]
    text = [kind.join(str(row[column]) for column in order) for row in (top, *rows)]
    text[:0] = chance.choice([[], ["Our images", ""]])
    return "tsv" if kind == "\t" else "csv", chance.choice(["", "\ufeff"]) + chance.choice(["\n", "\r\n"]).join(text)


KNOWN = ("file", "label", "split")


def build(chance):
    """The files, each image's class and whether it is for validation, and whether nothing is left to doubt."""
    classes, split_names = chance.choice(CLASS_NAMES), chance.choice(SPLIT_NAMES)
    labels_in = chance.choice(["folders", "folders", "letters", "table", "one-hot", "ids"])
    splits_in = chance.choice(["folders", "folders", "inner folders", "lists", "column", "nowhere"])
    if labels_in == "letters" and not classes[0][:2].isalpha():
        labels_in = "folders"
    wrapper, container, repeats = chance.choice(["", "set-v2/"]), chance.choice(["", "images/"]), chance.random() < 0.5
    in_tables = labels_in not in ("folders", "letters")
    images = [(name, is_val) for name in classes for is_val in (0, 0, 0, 1, 1)]
    chance.shuffle(images)
    truth, counts = {}, {}
    for number, (name, is_val) in enumerate(images):
        of_class = "" if in_tables else f"{name[0]}/{name}/" if labels_in == "letters" else f"{name}/"
        of_split = f"{split_names[is_val]}/"
        folder = {"folders": of_split + container + of_class, "inner folders": container + of_class + of_split}.get(
            splits_in, container + of_class
        )
        counts[folder] = counts.get(folder, 0) + 1
        truth[f"{folder}{counts[folder] if repeats else f'im{number}'}.jpg"] = name, is_val
    files = dict.fromkeys(truth, PHOTO)

    def add(name, header, rows):
        extension, content = table(chance, header, rows)
        files[f"{chance.choice(['', 'meta/']) if splits_in == 'lists' else ''}{name}.{extension}"] = content

    def cells(path):
        name, is_val = truth[path]
        of_label = [int(name == other) for other in classes] if labels_in == "one-hot" else [name] * in_tables
        return [ids.get(path, path), *of_label, *[split_names[is_val]] * (splits_in == "column")]

    ids = {path: 500 + number for number, path in enumerate(sorted(truth))} if labels_in == "ids" else {}
    header = ["id" if ids else "file", *(classes if labels_in == "one-hot" else ["label"] * in_tables)]
    header += ["split"] * (splits_in == "column")
    if ids:
        add("images", ["id", "file"], [(number, path) for path, number in ids.items()])
    if splits_in == "lists":
        for is_val, name in enumerate(split_names):
            add(name, header, [cells(path) for path in truth if truth[path][1] == is_val])
    elif len(header) > 1:
        add(chance.choice(["labels", "metadata", "annotations"]), header, list(map(cells, truth)))
    litter = chance.choice(["", "", "text", "masks"])
    files |= (
        {"runs/log.txt": "1,2", "README.txt": "1.jpg is the first", "predictions.csv": "1.jpg,pug"}
        if litter == "text"
        else {}
    )
    files |= {f"masks/{path.rpartition('/')[2][:-4]}.png": mask() for path in truth} if litter == "masks" else {}
    # Splits whose names mean nothing to us cannot be told from any other folders or files that a table lists.
    is_unknowable = split_names[0] == "lernen" and (splits_in in ("folders", "inner folders", "lists"))
    is_plain = split_names[0] != "lernen" and litter != "masks" and "train" not in classes
    has_splits = splits_in != "nowhere" and not (is_unknowable and (in_tables or splits_in != "folders"))
    return (
        {wrapper + path: x for path, x in files.items()},
        {wrapper + path: x for path, x in truth.items()},
        has_splits,
        is_plain,
    )


def test_a_random_layout_gives_the_truth_or_an_input_error():
    refused = 0
    for seed in range(500):
        files, truth, has_splits, is_plain = build(random.Random(seed))
        write(root := Path(f"d{seed}").absolute(), files)
        try:
            data = opened(data=root)
        except InputError as error:
            assert not is_plain, (seed, error)
            refused += 1
            continue
        found = {
            os.path.relpath(split.name(row), root): (data.classes[target], is_val)
            for is_val, split in enumerate((data.train, data.val))
            for row, target in enumerate(split.targets())
        }
        assert len(found) == len(data.train) + len(data.val)
        if has_splits:
            assert found == truth, seed
        else:
            assert {path: name for path, (name, _) in found.items()} == {
                path: name for path, (name, _) in truth.items()
            }, seed
            assert any("held out" in notice for notice in data.notices), seed
    assert refused > 10
