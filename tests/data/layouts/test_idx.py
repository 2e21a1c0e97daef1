import numpy as np
import pytest

from hvdtrain import InputError
from hvdtrain.data.layouts import idx
from hvdtrain.storage.tree import local
from tests.support import pictures


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_are_read_gzipped_or_not(tmp_path, suffix):
    source = idx.read(local(pictures.idx_folder(tmp_path, suffix)), "val")
    assert source.labels().tolist() == [0, 1, 2] * 3
    assert source.images[:, 0, 0].tolist() == [0, 100, 200] * 3


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cut short"),
        (lambda path: path.write_text("<html>Not found</html>"), "not an IDX file"),
        (lambda path: path.unlink(), "lacks train-labels-idx1-ubyte"),
        (lambda path: pictures.write_idx(path, np.zeros(5)), "24 images, but there are 5 labels"),
    ],
)
def test_a_damaged_idx_folder_is_named(tmp_path, damage, message):
    damage(pictures.idx_folder(tmp_path) / "train-labels-idx1-ubyte.gz")
    with pytest.raises(InputError, match=message):
        idx.read(local(tmp_path), "train")
