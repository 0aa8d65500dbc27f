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


def summing(*ranges):
    found = []
    for rows in ranges:
        found.append((yield Reduction(column_sums, rows=rows)))
    return found


def counting(solver):
    passes = PassCounter(len(X))
    yield from solver
    return passes.spent


def test_solvers_share_their_reads_and_get_their_own_results():
    plans = [
        (None, None, None),
        (range(5), range(5, 20), None),
        (range(3, 12), None),
        (),
    ]
    loop = Plain(X, 3)
    results = drive(together([summing(*plan) for plan in plans], len(X)), loop)
    for plan, found in zip(plans, results, strict=True):
        expected = [X[rows or slice(None)].sum(axis=0) for rows in plan]
        np.testing.assert_array_equal(found, expected)
    assert loop.n_read < (3 + 1) * len(X)  # One that starts over has to catch up with the rest.


def test_work_that_reads_nothing_does_not_put_solvers_out_of_step():
    def sampling():
        solve_on(Block(X[:4]), summing(None, None))
        assert map_threads(abs, [-1, -2]) == [1, 2]
        return (yield from summing(None))

    loop = Plain(X, 7)
    n_passes = drive(counting(together([summing(None), sampling()], len(X))), loop)
    assert (n_passes, loop.n_read) == (1, len(X))


def test_each_solver_counts_its_own_passes():
    plans = [(None, None, None), (range(5), range(5, 20)), ()]
    solvers = [counting(summing(*plan)) for plan in plans]
    assert drive(together(solvers, len(X)), Plain(X, 3)) == [3, 1, 0]


def test_a_failure_closes_every_solver():
    closed = []

    def tidy():
        try:
            yield from summing(None, None)
        finally:
            closed.append(True)

    def failing():
        yield from summing(None)
        raise ValueError("no")

    with pytest.raises(ValueError, match="no"):
        drive(together([tidy(), failing(), tidy()], len(X)), Plain(X, 7))
    assert closed == [True, True]
