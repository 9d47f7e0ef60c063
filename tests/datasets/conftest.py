from pathlib import Path

import pytest

from lodflow_core.primitives import random_state
from lodflow_datasets import config


@pytest.fixture(autouse=True)
def fresh_config(monkeypatch):
    monkeypatch.setattr(config, "_seed", None)
    monkeypatch.setattr(config, "_start_method", None)
    random_state.seed(0)
    yield
    random_state.seed(0)


@pytest.fixture
def fixtures():
    return Path(__file__).parent / "fixtures"


@pytest.fixture
def rows_of():
    """Read one epoch, as lists of arrays."""
    return lambda dataset, **options: list(
        dataset.create_tuple_iterator(output_numpy=True, **options)
    )


@pytest.fixture
def lists_of(rows_of):
    """Read one epoch, as lists of plain Python values."""
    return lambda dataset, **options: [
        [value.tolist() for value in row] for row in rows_of(dataset, **options)
    ]


@pytest.fixture
def column_of(lists_of):
    return lambda dataset, **options: [row[0] for row in lists_of(dataset, **options)]
