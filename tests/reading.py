"""Fixtures for the tests of what is read and written."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

from mvca_dask._engine.dataset import MAIN, Rule
from mvca_dask._engine.mapping import map_rows


@pytest.fixture(scope="session")
def values_of():
    """Return the dense values that a method sees of a matrix or a selection."""

    def densify(block):
        return block.rows.toarray() if sp.issparse(block.rows) else block.rows

    def read(matrix):
        selection = getattr(matrix, "_dataset", matrix)
        dataset = replace(selection, rules={MAIN: Rule(missing=True)})
        return map_rows(dataset, densify, selection.shape[1], selection.dtype).compute()

    return read


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def X(rng):
    return rng.normal(size=(23, 7))


@pytest.fixture
def counts(rng):
    """Sparse counts with an empty row and an empty column."""
    dense = rng.poisson(0.4, size=(31, 12)).astype(np.float64)
    dense[4], dense[:, 5] = 0, 0
    return dense
