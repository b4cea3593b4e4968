import itertools

import pytest

import steplens
from tests.analysis.compare.jobs import saved


@pytest.fixture
def save(tmp_path):
    """Writes a simulated rank, a list of them, or a list of events."""
    names = itertools.count()
    return lambda job: saved(tmp_path / f"run{next(names)}", job)


@pytest.fixture
def compare(save):
    return lambda old, new, **options: steplens.compare(save(old), save(new), **options)
