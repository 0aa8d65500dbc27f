"""The compiled products of sparse rows, against SciPy's and NumPy's."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from mvca_dask._kernels import sparse_products
from mvca_dask._kernels.tiles import squared_lengths


@pytest.mark.parametrize(("dtype", "width", "rtol"), [("float32", 32, 5e-6), ("float64", 8, 1e-11)])
def test_a_long_sum_of_equal_products_keeps_its_digits(dtype, width, rtol):
    rng = np.random.default_rng(0)
    few = sp.random_array((5, 9), density=0.4, format="csr", dtype="float32", rng=rng)
    rows, counts = few[np.arange(100_000) % 5], np.full(100_000, 0.5)
    vectors, centres = rng.random((9, width)).astype(dtype), -rng.random(width)
    totals = np.zeros((10, width))
    sums = sparse_products.GramSums(vectors, centres, totals)
    sums.add(rows, counts)
    sums.close()
    scores = 10_000 * (few.toarray() @ vectors.astype(float) - centres)
    assert_allclose(totals, np.vstack([few.toarray().T @ scores, scores.sum(axis=0)]), rtol=rtol)


@given(n_rows=st.integers(1, 60), k=st.sampled_from([1, 8, 20, 40]), dtype=st.sampled_from("fd"))
def test_sparse_products_are_scipys(n_rows, k, dtype):
    rng = np.random.default_rng(n_rows)
    rows = sp.random_array((n_rows, 30), density=0.05, format="csr", dtype=dtype, rng=rng)
    columns = rng.random((30, k))
    scores = sparse_products.SparseFactors(columns).times(rows)
    assert_allclose(scores, rows @ columns)
    sums = sparse_products.SparseSums(30, k)
    sums.add(rows, scores)
    assert_allclose(sums.total, rows.T @ scores)
    assert_allclose(squared_lengths(rows), np.square(rows.toarray(), dtype=float).sum(axis=1))


def test_long_sparse_sums_in_float32_keep_their_digits():
    rows = sp.csr_array(np.full((100, 2), 0.1, "f4"))
    sums = sparse_products.SparseSums(2, 1, np.float32)
    for _ in range(2000):
        sums.add(rows, np.ones((100, 1)))
    assert_allclose(sums.total, 20_000, rtol=1e-5)
