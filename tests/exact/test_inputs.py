"""Other channels, other shapes, the user's transforms and --grad-checkpointing keep a run exact."""

import pytest

from tests.support import jobs, planted


@pytest.mark.launch
@pytest.mark.extended
def test_each_keeps_its_digest_on_one_and_three_workers_and_across_a_resume(tmp_path):
    planted.banded("bands")
    planted.wide("wide")
    found = []
    for launch in ("1", "3"):
        (tmp_path / launch).mkdir()
        found += jobs.results_of("tests.workers.inputs", tmp_path, launch=launch, folder=tmp_path / launch)
    assert len(set(found[0].values())) == 5 and found[1:] == [found[0]] * 3
