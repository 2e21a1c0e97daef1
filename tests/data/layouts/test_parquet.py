from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hvdtrain import TrainConfig, Trainer
from hvdtrain.data.formats import parquet
from hvdtrain.errors import InputError
from tests.support import pictures, shards

NAMES = ["red", "blue", "green"]  # not in sorted order
SAMPLES = [(pictures.coloured(NAMES[number % 3]), number % 3) for number in range(24)]
IMAGES, LABELS = map(list, zip(*SAMPLES, strict=True))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HVDTRAIN_CACHE", str(tmp_path / "cache"))


def written(columns, **options):
    Path("data").mkdir(exist_ok=True)
    for split in ("train", "validation"):
        pq.write_table(pa.table(columns), f"data/{split}.parquet", row_group_size=10, **options)
    return "data"


@pytest.mark.parametrize("columns", [("image", "label"), ("img", "fine_label"), ("Photo.Raw", "species")])
def test_the_hubs_layout_keeps_its_class_order_and_passes_over_an_unlabelled_test_split(columns):
    hidden = [(content, -1) for content, _ in SAMPLES]
    for split, samples in {"train": SAMPLES, "validation": SAMPLES[:9], "test": hidden}.items():
        shards.write_parquet("set/data", split, samples, NAMES, columns=columns)
    Path("set/README.md").write_text("A data set")
    data = pictures.opened(data="set")
    assert data.classes == NAMES and data.test is None
    assert data.train.targets().tolist() == LABELS
    assert pictures.seen(data, "val") == [(NAMES[label],) * 2 for label in LABELS[:9]]
    assert any("test split will not be scored" in notice for notice in data.notices)


@pytest.mark.parametrize(("other", "held"), [("validation", 24), ("extra", 3)])
def test_a_test_split_of_placeholders_and_files_of_no_split_are_passed_over_with_a_notice(other, held):
    for split, samples in {"train": SAMPLES, other: SAMPLES, "test": [(image, 0) for image in IMAGES]}.items():
        shards.write_parquet("data", split, samples, NAMES, files=1)
    data = pictures.opened(data="data")
    assert (len(data.val), data.test) == (held, None)
    assert "will not be scored: all its images have the same label" in " ".join(data.notices)
    assert ("00001.parquet are not used" in " ".join(data.notices)) == (other == "extra")


def test_repeated_class_names_and_rows_without_a_label():
    shards.write_parquet("data", "train", [*SAMPLES, (IMAGES[0], -1)], ["a", "b", "c"], files=1)
    table = pq.read_table(path := "data/train-00000-of-00001.parquet")
    pq.write_table(
        table.replace_schema_metadata({"huggingface": table.schema.metadata[b"huggingface"].replace(b'"c"', b'"a"')}),
        path,
    )
    data = pictures.opened(data="data", hold_out=0)
    assert (data.classes, data.train.targets().tolist()) == (["a", "b", "a"], LABELS)
    assert any("1 images" in notice and "no label" in notice for notice in data.notices)


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary_view()])
def test_other_writers_files_are_read(compression, kind):
    names = pa.array([NAMES[label] for label in LABELS]).dictionary_encode()
    folder = written({"id": range(24), "jpg": pa.array(IMAGES, kind), "Class": names}, compression=compression)
    pictures.assert_right(pictures.opened(data=folder), 24, 24)


def test_a_column_that_is_not_called_a_label_must_be_named():
    folder = written({"image": IMAGES, "height": range(24), "colour": [NAMES[label] for label in LABELS]})
    with pytest.raises(InputError, match="name it with --label-column"):
        pictures.opened(data=folder)
    with pytest.raises(InputError, match="columns of labels: height, colour"):
        pictures.opened(data=folder, label_column="color")
    for column in ("Colour", "3"):
        pictures.assert_right(pictures.opened(data=folder, label_column=column), 24, 24)


def test_what_is_passed_over_is_named():
    folder = written({"image": IMAGES, "label": [0.5] * 24, "class": ["red", "blue", " "] * 8})
    data = pictures.opened(data=folder)
    assert (data.classes, len(data.train)) == (["blue", "red"], 16)
    assert "the column class, not label" in data.notices[0]
    shards.write_parquet("data/more", "train", SAMPLES, NAMES)
    assert "2 .parquet files in the folders inside" in " ".join(pictures.opened(train_dir=folder).notices)


def test_a_table_beside_class_folders_changes_nothing():
    pictures.data_set(Path(written({"file": ["a.jpg"], "label": [1]})))
    pictures.assert_right(pictures.opened(data="data"), 24, 9)


def test_bad_files_are_refused_by_name():
    with pytest.raises(InputError, match=r"validation.parquet has no column of images among file, label"):
        pictures.opened(data=written({"file": ["a.jpg"], "label": [1]}))
    Path("data/validation.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match=r"validation.parquet is cut short"):
        pictures.opened(data="data")
    for number, names in enumerate((NAMES, NAMES[::-1])):
        shards.write_parquet("two", f"train-{number}", SAMPLES, names, files=1)
        shards.write_parquet(f"hub/{names[0]}", "train", SAMPLES, names, files=1)
    with pytest.raises(InputError, match="or in another order"):
        pictures.opened(data="two")
    with pytest.raises(InputError, match=r"has shards in green/, red/. Name one"):
        pictures.opened(data="hub")


def test_files_that_mix_splits_or_disagree_on_their_column_are_refused():
    with pytest.raises(InputError, match="mixes the splits test, train in its column Split"):
        pictures.opened(data=written({"image": IMAGES, "label": LABELS, "Split": ["Train", "test"] * 12}))
    written({"image": IMAGES, "label": LABELS, "split": ["train"] * 24})
    pq.write_table(pa.table({"image": IMAGES, "category": LABELS}), "data/train-2.parquet")
    with pytest.raises(InputError, match=r"in the column label, and \S+ in category"):
        pictures.opened(data="data")


def test_a_row_group_is_read_once_and_never_for_one_image(monkeypatch):
    shards.write_parquet("data", "train", shards.noisy(400, side=32), NAMES)
    read, column = [], parquet.column
    monkeypatch.setattr(parquet, "column", lambda *where: (read.append(where[2]), column(*where))[1])
    config = TrainConfig(data="data", arch="small_cnn", image_size=16, epochs=2, tensorboard=False)
    with pytest.raises(InputError, match=r"Parquet cannot be read an image at a time. Raise --cache-size"):
        Trainer(config.replace(shuffle="global", cache_size="300KB", near_duplicates=False)).fit()
    Trainer(config.replace(shuffle="global")).fit()
    assert read.count("image.bytes") == 20
