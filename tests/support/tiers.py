"""`make test` leaves out the tests that are marked `extended`, and `make test-all` runs them too."""

import pytest


def extended(*values):
    """Returns a case for `parametrize` that runs only in `make test-all`."""
    return pytest.param(*values, marks=pytest.mark.extended)


def cases(first_tier, everything):
    """Returns `everything` as cases for `parametrize`, of which only those in `first_tier` run in `make test`."""
    everything = list(everything)
    assert all(case in everything for case in first_tier)
    return [case if case in first_tier else extended(case) for case in everything]
