"""Trainer gives what a plain loop gives, for programs that are built at random."""

import pytest
import torch

from tests.support import jobs
from tests.support.random_programs import LOSSES, Program, outcome
from tests.support.tiers import cases
from tests.workers.random_programs import SEEDS


def assert_like_a_plain_loop(program, ended, folder):
    (state, metrics, _), (right_state, right_losses, right_metrics) = ended, program.plain_loop()
    torch.testing.assert_close(dict(state), dict(right_state), rtol=0, atol=2e-5)
    assert metrics == pytest.approx(right_metrics, abs=2e-5)
    assert [record["loss"] for record in jobs.records(folder, "step")] == pytest.approx(right_losses, abs=2e-5)


@pytest.mark.parametrize("seed", cases(range(len(LOSSES)), range(2 * len(LOSSES))))
def test_any_micro_batch_gives_the_whole_batchs_training(seed, tmp_path):
    program = Program.of(seed)
    for batch_size in (2, 7, 18):
        folder = tmp_path / str(batch_size)
        assert_like_a_plain_loop(program, outcome(program.trainer(batch_size, folder)), folder)


@pytest.mark.parametrize("seed", range(100, 100 + len(LOSSES)))
def test_a_resume_in_mid_epoch_changes_nothing(seed, tmp_path):
    program = Program.of(seed)
    program.trainer(4, "run", max_steps=3).fit()
    assert_like_a_plain_loop(program, outcome(program.trainer(4, "run")), tmp_path / "run")


@pytest.mark.extended
@pytest.mark.launch
def test_several_workers_give_it_too_and_with_exact_to_the_bit(tmp_path):
    jobs.run([*jobs.launcher(2), *jobs.python("tests.workers.random_programs")], cwd=tmp_path)
    ranks = [jobs.load(tmp_path / f"rank{rank}.pt") for rank in range(2)]
    for seed in SEEDS:
        program = Program.of(seed)
        alone = outcome(program.trainer(5, f"alone{seed}", exact=True))
        for plain, exact in (ended[seed] for ended in ranks):
            assert_like_a_plain_loop(program, plain, tmp_path / f"plain{seed}")
            assert_like_a_plain_loop(program, exact, tmp_path / f"exact{seed}")
            assert exact[1:] == alone[1:], seed
