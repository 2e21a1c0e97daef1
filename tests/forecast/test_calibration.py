import json

import pytest

from hvdtrain.forecast import calibration
from tests.support import needs

STORED = sorted(needs.ROOT.glob("tests/fixtures/release-*/stored/calibration.json"))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.parents[1].name)
def test_a_releases_calibration_is_read_whole(path):
    assert calibration.read(str(path)).model_dump(exclude_unset=True) == json.loads(path.read_text())
