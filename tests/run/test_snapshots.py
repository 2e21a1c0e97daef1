"""The copies, checksums and digests that a run takes between epochs."""

import pytest
import torch
from torch import nn

from hvdtrain.models.checksum import checksum
from hvdtrain.models.digest import EarlyDigest, model_digest
from hvdtrain.run.snapshots import SnapshotMemory, make_contiguous


def test_a_snapshot_takes_over_the_last_ones_memory_and_is_written_contiguously():
    live = {"conv": torch.randn(4, 3, 5, 5).to(memory_format=torch.channels_last), "part": torch.randn(9, 9)[::2, 1:]}
    memory, places = SnapshotMemory(), []
    for _ in range(3):
        memory.recycle()
        expected, snapshot = {name: x.clone() for name, x in live.items()}, memory.copy(live)
        for tensor in live.values():
            tensor.add_(1)
        make_contiguous(snapshot)
        torch.testing.assert_close(snapshot, expected, rtol=0, atol=0)
        assert all(x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes for x in snapshot.values())
        places.append([x.data_ptr() for x in snapshot.values()])
    assert places[0] == places[1] == places[2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int8])
@pytest.mark.parametrize("size", [1, 100, 5000, 70_001])
def test_a_checksum_notices_any_one_bit(dtype, size):
    torch.manual_seed(size)
    values = (10 * torch.randn(size)).to(dtype)
    for bit in [0, 8 * values.nbytes - 1, *torch.randint(8 * values.nbytes, [30]).tolist()]:
        other = values.clone()
        assert checksum([other]) == checksum([values])
        other.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        assert checksum([other]) != checksum([values])


def test_a_checksum_tells_apart_tensors_with_the_same_sums():
    weight = torch.randn(64, 64, 4, 4)
    others = [weight, -weight, weight.flip(3), torch.ones_like(weight), torch.zeros_like(weight)]
    assert len({checksum([x]) for x in others}) == len(others)


@pytest.mark.parametrize("change", [0, 1e-3])
def test_an_early_digest_is_that_of_the_model_in_the_end(change):
    model = nn.Conv2d(30, 30, 3).to(memory_format=torch.channels_last)
    digest = EarlyDigest(model)
    assert digest.result() == model_digest(model)
    model.weight.data[3, 4] += change
    assert digest.result() == model_digest(model)
