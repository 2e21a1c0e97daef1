"""Look-alikes of well-known data sets as they are downloaded, built from their published descriptions."""

import gzip
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from hvdtrain import InputError
from tests.support.pictures import COLOURS, assert_right, mask, opened, seen, write


def each(count):
    return [(colour, n) for colour in COLOURS for n in range(count)]


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def tiny_imagenet():
    ids = {"blue": "n01443537", "green": "n01629819", "red": "n02124075"}
    files = {f"train/{ids[c]}/images/{ids[c]}_{n}.JPEG": c for c, n in each(4)}
    files |= {f"train/{ids[c]}/{ids[c]}_boxes.txt": f"{ids[c]}_0.JPEG\t0\t10\t63\t58\n" for c in COLOURS}
    files |= {f"{s}/images/{s}_{k}.JPEG": c for s in ("val", "test") for k, (c, _) in enumerate(each(2))}
    files["val/val_annotations.txt"] = lines(
        f"val_{k}.JPEG\t{ids[c]}\t0\t32\t44\t62" for k, (c, _) in enumerate(each(2))
    )
    files |= {"wnids.txt": lines(reversed(ids.values())), "words.txt": lines(f"{i}\t{c}" for c, i in ids.items())}
    return "tiny-imagenet-200", files, ids


def food_101():
    files = {f"images/{c}/{c[0] == 'r':d}{len(c)}{n}.jpg": c for c, n in each(6)}
    for split, numbers in (("train", range(4)), ("test", (4, 5))):
        listed = {c: [f"{c}/{c[0] == 'r':d}{len(c)}{n}" for n in numbers] for c in COLOURS}
        files[f"meta/{split}.json"] = json.dumps(listed)
        files[f"meta/{split}.txt"] = lines(name for names in listed.values() for name in names)
    files |= {
        "meta/classes.txt": lines(COLOURS),
        "meta/labels.txt": lines(map(str.title, COLOURS)),
        "README.txt": "Food",
    }
    return "food-101", files, None


def oxford_pets():
    """The class ids follow the alphabet, though cats have a capital letter."""
    breeds = {"blue": ("Abyssinian", "1 1 1"), "green": ("basset_hound", "2 2 1"), "red": ("Bengal", "3 1 2")}
    files = {f"images/{breeds[c][0]}_{n}.jpg": c for c, n in each(7)} | {"images/Abyssinian_100.mat": b""}
    files |= {f"annotations/trimaps/{breeds[c][0]}_{n}.png": mask() for c, n in each(7)}
    for name, numbers in (("trainval", range(4)), ("test", (4, 5)), ("list", range(6))):
        rows = lines(f"{breed}_{n} {ids}" for breed, ids in breeds.values() for n in numbers)
        files[f"annotations/{name}.txt"] = "#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37\n" * (name == "list") + rows
    return "oxford-iiit-pet", files, {colour: breed for colour, (breed, _) in breeds.items()}


def cub_200():
    names = {colour: f"{number:03}.{colour.title()}_Bird" for number, colour in enumerate(COLOURS, 1)}
    rows = list(enumerate(each(6), 1))
    files = {f"images/{names[c]}/{c}_Bird_{n:04}_1.jpg": c for _, (c, n) in rows}
    files |= {
        "images.txt": lines(f"{k} {names[c]}/{c}_Bird_{n:04}_1.jpg" for k, (c, n) in rows),
        "image_class_labels.txt": lines(f"{k} {int(names[c][:3])}" for k, (c, _) in rows),
        "train_test_split.txt": lines(f"{k} {int(n % 3 > 0)}" for k, (_, n) in rows),
        "classes.txt": lines(f"{int(name[:3])} {name}" for name in names.values()),
        "bounding_boxes.txt": lines(f"{k} 60.0 27.0 325.0 304.0" for k, _ in rows),
        "parts/part_locs.txt": lines(f"{k} 1 0.0 0.0 0" for k, _ in rows),
        "attributes/image_attribute_labels.txt": lines(f"{k} 1 0 3 27.7" for k, _ in rows),
        "../attributes.txt": "1 has_bill_shape::curved\n",
    }
    return "CUB_200_2011", files, names


def places_365():
    names = {"blue": "/a/airfield", "green": "/a/arena/hockey", "red": "/b/beach"}
    index = {colour: number for number, colour in enumerate(COLOURS)}
    files = {f"data_256{names[c]}/{n:08}.jpg": c for c, n in each(4)}
    files |= {f"{s}_256/Places365_{s}_{k:08}.jpg": c for s in ("val", "test") for k, (c, _) in enumerate(each(2))}
    files |= {
        "categories_places365.txt": lines(f"{names[c]} {index[c]}" for c in COLOURS),
        "places365_train_standard.txt": lines(f"{names[c]}/{n:08}.jpg {index[c]}" for c, n in each(4)),
        "places365_val.txt": lines(f"Places365_val_{k:08}.jpg {index[c]}" for k, (c, _) in enumerate(each(2))),
        "places365_test.txt": lines(f"Places365_test_{k:08}.jpg" for k in range(6)),
    }
    return ".", files, names


def roboflow():
    files = {"README.dataset.txt": "# Colours", "README.roboflow.txt": "Exported"}
    for split, count in (("train", 4), ("valid", 2), ("test", 1)):
        named = {f"{k}_jpg.rf.{split}{k:04x}.jpg": c for k, (c, _) in enumerate(each(count))}
        files |= {f"{split}/{name}": c for name, c in named.items()}
        rows = (", ".join([name, *(str(int(c == other)) for other in COLOURS)]) for name, c in named.items())
        files[f"{split}/_classes.csv"] = lines(["filename, " + ", ".join(COLOURS), *rows])
    return ".", files, None


def hub_folder():
    files = {}
    for split, count in (("train", 4), ("test", 2)):
        files |= {f"data/{split}/{k}.jpg": c for k, (c, _) in enumerate(each(count))}
        records = ({"file_name": f"{k}.jpg", "text": "a b", "label": c} for k, (c, _) in enumerate(each(count)))
        files[f"data/{split}/metadata.jsonl"] = lines(map(json.dumps, records))
    return ".", files, None


PUBLISHED = [tiny_imagenet, food_101, oxford_pets, cub_200, places_365, roboflow, hub_folder]


def unpacked(make, root="d"):
    folder, files, names = make()
    write(Path(root, folder), files)
    return names


@pytest.mark.parametrize("make", PUBLISHED)
def test_it_works_with_data_alone_for_training_and_for_scoring(make):
    names = unpacked(make)
    data = opened(data="d")
    assert_right(data, 12, 6, names)
    for known in (None, data.classes):
        assert_right(opened(data="d", training=False, known_classes=known), 0, 6, names)
    assert bool(data.test) == (make is roboflow)


@pytest.mark.parametrize("whole_folder", [False, True])
@pytest.mark.parametrize(
    ("make", "kind"), [(food_101, "gztar"), (cub_200, "tar"), (places_365, "tar"), (tiny_imagenet, "zip")]
)
def test_its_archive_gets_the_command_that_unpacks_it(make, kind, whole_folder):
    names = unpacked(make, "source")
    archive = shutil.make_archive("my downloads/set", kind, "source")
    with pytest.raises(InputError, match="cannot be read in place") as refusal:
        opened(data="my downloads" if whole_folder else archive)
    command, folder = re.search(r"`(.*)`, and then give --data '(.*)'", str(refusal.value)).groups()
    subprocess.run(command, shell=True, check=True, timeout=60)
    assert_right(opened(data=folder), 12, 6, names)


def test_imagenet_v2_is_scored_whole_with_its_numbers_as_indices():
    write("d/imagenetv2-matched-frequency-format-val", {f"{k}/{n}a.jpeg": "red" for k in range(12) for n in range(2)})
    for known in (None, [f"n{k:08}" for k in range(12)]):
        val = opened(data="d", training=False, known_classes=known).val
        assert [val.name(row).split("/")[-2] for row in range(24)] == list(map(str, val.targets()))


def test_a_compressed_shard_is_not_to_be_unpacked():
    write("d", {"x.jpg": "red", "x.cls": "0"})
    write(".", {"shard.tar.gz": gzip.compress(Path(shutil.make_archive("x", "tar", "d")).read_bytes())})
    with pytest.raises(InputError, match="Decompress it first"):
        opened(data="shard.tar.gz")


def test_the_lists_may_be_named_too():
    unpacked(food_101)
    for kind in ("txt", "json"):
        lists = {"train_labels": f"d/food-101/meta/train.{kind}", "val_labels": f"d/food-101/meta/test.{kind}"}
        assert_right(opened(data="d/food-101", **lists), 12, 6)
        assert_right(opened(train_dir="d/food-101/images", val_dir="d/food-101/images", **lists), 12, 6)
    names = unpacked(cub_200, "cub")
    assert_right(opened(data="cub", train_labels="cub/CUB_200_2011/image_class_labels.txt"), 12, 6, names)


def test_ids_are_joined_though_they_look_like_the_files_names():
    write("d", {f"images/{k}.jpg": c for k, (c, _) in enumerate(each(3))})
    rows = [((k + 4) % 9, k, c, "val" if n == 0 else "train") for k, (c, n) in enumerate(each(3))]
    tables = {"images": ("file", "{1}.jpg"), "labels": ("class", "{2}"), "splits": ("split", "{3}")}
    for name, (heading, cell) in tables.items():
        write("d", {f"{name}.csv": lines([f"image_id,{heading}", *(f"{row[0]},{cell.format(*row)}" for row in rows)])})
    assert_right(opened(data="d"), 6, 3)


def test_a_competitions_test_images_take_no_labels_from_the_sample_or_the_training_set():
    write("d", {f"{split}/{k}.jpg": c for split in ("train", "test") for k, (c, _) in enumerate(each(10))})
    table = lines(["id,label", *(f"{k},{c}" for k, (c, _) in enumerate(each(10)))])
    write("d", {"labels.csv": table, "sample_submission.csv": table})
    data = opened(data="d")
    assert_right(data, 27, 3)
    assert all("/train/" in data.val.name(row) for row in range(3))


@pytest.mark.parametrize("cell", ["{split}/{k}.jpg,{c}", "{k}.jpg,{c},{split}"])
def test_one_table_above_two_folders_whose_files_are_numbered_alike(cell):
    rows = [("train", k, c) for k, (c, _) in enumerate(each(2))] + [
        ("val", k, c) for k, c in enumerate(reversed(COLOURS))
    ]
    write("d", {f"{split}/{k}.jpg": c for split, k, c in rows})
    write("d", {"metadata.csv": lines(cell.format(split=split, k=k, c=c) for split, k, c in rows)})
    assert_right(opened(data="d"), 6, 3)


def test_a_table_beside_class_folders_gives_the_split_and_must_not_contradict_them():
    write("d", {f"{c}/{n}.jpg": c for c, n in each(3)})
    write(
        "d",
        {
            "index.csv": lines(
                ["path,label,subset", *(f"{c}/{n}.jpg,{len(c)},{'train' if n else 'test'}" for c, n in each(3))]
            )
        },
    )
    assert_right(opened(data="d"), 6, 3, {colour: colour for colour in ("red", "blue", "green")})
    Path("d/index.csv").unlink()
    write("d", {"labels.csv": lines(["path,label", *(f"{c}/{n}.jpg,{n}" for c, n in each(3))])})
    with pytest.raises(InputError, match=r"other classes than their folders.*--train-labels \S+labels.csv"):
        opened(data="d")
    assert_right(opened(data="d", class_folders="top"), 6, 3)
    Path("d/labels.csv").rename("d/metadata.csv")
    assert [label for _, label in seen(opened(data="d", hold_out=0), "train")] == list("012") * 3


def test_lists_that_overlap_or_compete_are_refused():
    write("d", {f"images/{c}/{n}.jpg": c for c, n in each(2)} | {"train.txt": "red/0\nblue/0\n", "val.txt": "red/0\n"})
    with pytest.raises(InputError, match=r"red/0.jpg is in both \S+train.txt and \S+val.txt"):
        opened(data="d")
    write("d", {"train2.txt": "red/1\nblue/1\n"})
    with pytest.raises(InputError, match=r"Several files list.*--train-labels \S+train.txt"):
        opened(data="d")
