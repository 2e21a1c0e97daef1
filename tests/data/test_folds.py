"""Folds hold every image once, part no group, and come back when a fold's run is resumed or scored."""

import numpy as np
import pytest

from hvdtrain import InputError, TrainConfig
from hvdtrain.data import folds
from hvdtrain.data.classes import Known
from hvdtrain.data.formats.groups import NO_GROUP
from hvdtrain.data.hold_out import group_codes
from hvdtrain.run.data import open_images
from tests.support.pictures import class_folders, coloured, data_set, opened, write


def names(split):
    return [split.name(index) for index in range(len(split))]


def reopened(known, training, **settings):
    return open_images(TrainConfig(image_size=8, resize_size=8, **settings), training=training, known=known)


def patients_table(patients=6, label=lambda number: "ab"[number % 2]):
    rows = [f"images/{number}.jpg,{label(number)},P{number % patients}" for number in range(24)]
    images = {f"images/{number}.jpg": coloured("red") for number in range(24)}
    write("d", images | {"info.csv": "\n".join(["file,label,patient", *rows])})


@pytest.mark.parametrize("seed", range(4))
def test_folds_hold_every_image_once_and_part_no_group(seed):
    chance = np.random.default_rng(seed)
    for _ in range(100):
        images = chance.integers(2, 200)
        labels = chance.geometric(chance.uniform(0.1, 1), images)
        groups = chance.integers(NO_GROUP, chance.integers(1, 60), images)
        count = min(chance.integers(2, 12), group_codes(groups).max() + 1)
        fold_of = folds.assign(labels, groups, count)
        assert fold_of.shape == (images,)
        assert set(fold_of) == set(range(count))
        assert all(len(set(fold_of[groups == group])) == 1 for group in set(groups) - {NO_GROUP})


@pytest.mark.parametrize("seed", range(4))
def test_without_groups_folds_differ_by_one_image_at_most_in_all_and_in_each_class(seed):
    labels = np.random.default_rng(seed).geometric(0.2, 503)
    fold_of = folds.assign(labels, None, 7)
    for chosen in (fold_of, *(fold_of[labels == label] for label in set(labels))):
        assert np.ptp(np.bincount(chosen, minlength=7)) <= 1


def test_the_folds_of_a_data_set_cover_its_training_split_whatever_the_seed(tmp_path):
    root = str(data_set(tmp_path / "d"))
    everything = sorted(names(opened(data=root).train))
    each = [opened(data=root, folds=4, fold=fold, seed=fold) for fold in range(4)]
    assert sorted(name for data in each for name in names(data.val)) == everything
    for data in each:
        assert sorted(names(data.train) + names(data.val)) == everything
        assert data.val.class_counts(3).tolist() == [2, 2, 2]
        assert data.val_groups is None
        assert any("own validation split is not used" in notice for notice in data.notices)
    assert names(opened(data=root, folds=4).val) == names(each[0].val)


@pytest.mark.parametrize("form", [{}, {"regression": True}, {"multi_label": True}])
def test_a_patient_is_in_one_fold_and_has_one_code(form):
    patients_table(label=lambda number: f"x|{number % 4}" if "multi_label" in form else number % 4)
    data = opened(data="d", folds=3, fold=2, **form)
    patient = [int(name.rpartition("/")[2][:-4]) % 6 for name in names(data.val)]
    assert (len(patient), len(set(patient))) == (8, 2)
    assert len(set(zip(patient, data.val_groups, strict=True))) == len(set(data.val_groups)) == 2


def test_a_folds_run_is_resumed_and_scored_on_its_own_images_after_others_were_added(tmp_path):
    root = data_set(tmp_path / "d")
    first = opened(data=str(root), folds=4, fold=1)
    class_folders(root / "train", 11)
    known = Known(classes=first.classes, held_out=first.held_out)
    resumed = reopened(known._replace(is_resumed=True), True, data=str(root), folds=4, fold=1)
    assert (names(resumed.val), resumed.held_out) == (names(first.val), first.held_out)
    assert names(reopened(known, False, data=str(root)).val) == names(first.val)
    assert all("/val/" in name for name in names(reopened(known, False, val_dir=str(root / "val")).val))


def test_weights_that_were_trained_on_the_data_are_refused_and_those_that_may_be_get_a_warning(tmp_path):
    root = str(class_folders(tmp_path / "d", 8))
    known = Known(held_out=opened(data=root, folds=4, fold=0).held_out)
    with pytest.raises(InputError, match="would score images that they have seen"):
        reopened(known, True, data=root, folds=4, fold=1)
    data = reopened(Known(classes_of_weights=["blue", "green", "red"]), True, data=root, folds=4, fold=1)
    assert any("too high" in notice for notice in data.notices)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fold": 1}, "needs the number of folds"),
        ({"folds": 3, "fold": 3}, "Give 0 to 2"),
        ({"folds": 7}, "only 6 values of patient.*--group-column none"),
        ({"folds": 25, "group_column": "none"}, "only 24 training images. Give fewer folds"),
    ],
)
def test_what_cannot_be_folded_is_refused_with_a_remedy(settings, message):
    patients_table()
    with pytest.raises(InputError, match=message):
        opened(data="d", **settings)
