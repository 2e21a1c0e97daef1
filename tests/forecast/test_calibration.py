import json

import pytest

from hvdtrain.forecast import calibration
from hvdtrain.forecast.scaling import Network, traffic
from tests.support import needs

STORED = sorted(needs.ROOT.glob("tests/fixtures/release-*/stored/calibration.json"))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.parents[1].name)
def test_a_releases_calibration_is_read_whole(path):
    assert calibration.read(str(path)).model_dump(exclude_unset=True) == json.loads(path.read_text())


def measured(workers, seconds):
    """Returns a calibration with the given seconds for each allreduce's bytes."""
    worker = calibration.Worker(host="a", device="H100", gflops=1, images_per_s=1)
    allreduces = [calibration.Allreduce(bytes=size, seconds=time) for size, time in seconds.items()]
    return calibration.Calibration(format_version=1, engine="", workers=[worker] * workers, allreduces=allreduces)


def test_horovods_cycle_does_not_count_as_transfer_time():
    nvlink, cycle = 300e9, 1e-3
    found = measured(8, {size: cycle + traffic(size, 8) / nvlink for size in (1 << 10, 1 << 20, 1 << 25)})
    assert found.bandwidth == pytest.approx(nvlink, rel=1e-3)
    assert found.bandwidth_of(found.allreduces[1]) is None
    forecast = Network(found.bandwidth, found.latency).allreduce_seconds(1 << 25, 8)
    assert forecast == pytest.approx(found.allreduces[-1].seconds)


@pytest.mark.parametrize("seconds", [{1000: 2.0}, {10: 2.1, 1000: 2.0}, {10: 1.99, 1000: 2.0}])
def test_a_transfer_too_short_to_time_gives_a_lower_bound(seconds):
    assert measured(2, seconds).bandwidth == 500
