import random

import numpy as np
import pytest

from hvdtrain.tuning.search import _seeded


@pytest.mark.extended
def test_sample_from_draws_the_same_trials_again_and_others_for_another_seed():
    from ray import tune
    from ray.tune.search.variant_generator import generate_variants

    space = {
        "lr": tune.sample_from(lambda config: config.inner.width * random.random()),
        "inner": {"width": tune.sample_from(lambda: np.random.rand())},
    }

    def trials(seed):
        seeded = _seeded(space, seed)
        return [next(generate_variants(seeded))[1]["lr"] for _ in range(3)]

    first = trials(0)
    assert first == trials(0) != trials(1)
    assert len(set(first)) == 3
