"""Solvers side by side, run by a plain loop over a list of blocks."""

import numpy as np
import pytest

from mvca_dask._core.block import Block
from mvca_dask._core.passes import PassCounter, Reduction, drive, solve_on, together
from mvca_dask._core.process import map_threads
from tests.looping import Plain

X = np.arange(40.0).reshape(20, 2)


def column_sums(block):
    return block.rows.sum(axis=0)


def summing(n_passes, factor=1):
    found = []
    for _ in range(n_passes):
        found.append((yield Reduction(column_sums, finish=lambda sums: factor * sums)))
    return found


def counting(solver):
    passes = PassCounter()
    yield from solver
    return passes.spent


def test_solvers_share_their_reads_and_get_their_own_results():
    plans, loop = [(3, 1), (1, 2), (2, 3), (0, 4)], Plain(X, 3)
    results = drive(together([summing(*plan) for plan in plans]), loop)
    for (n_passes, factor), found in zip(plans, results, strict=True):
        np.testing.assert_array_equal(found, n_passes * [factor * X.sum(axis=0)])
    assert loop.n_read == 3 * len(X)


def test_work_that_reads_nothing_does_not_put_solvers_out_of_step():
    def sampling():
        solve_on(Block(X[:4]), summing(2))
        assert map_threads(abs, [-1, -2]) == [1, 2]
        return (yield from summing(1))

    loop = Plain(X, 7)
    n_passes = drive(counting(together([summing(1), sampling()])), loop)
    assert (n_passes, loop.n_read) == (1, len(X))


def test_each_solver_counts_its_own_passes():
    solvers = [counting(summing(n_passes)) for n_passes in (3, 1, 0)]
    assert drive(together(solvers), Plain(X, 3)) == [3, 1, 0]


def test_a_failure_closes_every_solver():
    closed = []

    def tidy():
        try:
            yield from summing(2)
        finally:
            closed.append(True)

    def failing():
        yield from summing(1)
        raise ValueError("no")

    with pytest.raises(ValueError, match="no"):
        drive(together([tidy(), failing(), tidy()]), Plain(X, 7))
    assert closed == [True, True]
