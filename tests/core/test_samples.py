"""Solvers over a sample, and maps, on this process's threads."""

import threading

import numpy as np
import pytest
import scipy.sparse as sp
from threadpoolctl import threadpool_info

from mvca_dask._core.block import Block
from mvca_dask._core.passes import Needs, Reduction, once, solve_on
from mvca_dask._core.process import Cache, Workspace, map_threads, set_to, workspace

X = np.random.default_rng(0).random((4000, 40))
WEIGHTS = np.linspace(0, 2, len(X))
BUDGET = 2**22


@pytest.fixture(autouse=True)
def two_threads():
    with set_to(workspace, Workspace(n_threads=2, budget=BUDGET)):
        yield


def in_memory(rows):
    return Block(rows, 123, WEIGHTS, {"twice": 2 * rows})


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
def test_blocks_come_in_order_and_fit_the_budget(container):
    needs = Needs(row=5000)
    with set_to(workspace, Workspace(n_threads=2, budget=BUDGET, needs=needs)):
        blocks = solve_on(in_memory(container(X)), once(Reduction(lambda block: [block])))
    assert [block.start for block in blocks] == [0, *(block.stop for block in blocks[:-1])]
    assert 2 * needs.row * max(map(len, blocks)) <= BUDGET
    np.testing.assert_array_equal(np.concatenate([block.counts for block in blocks]), WEIGHTS)
    for block in blocks:
        expected = X[block.start : block.stop]
        np.testing.assert_array_equal(sp.csr_array(block.rows).toarray(), expected)
        np.testing.assert_array_equal(sp.csr_array(block.sides["twice"]).toarray(), 2 * expected)


def test_memos_last_for_one_solve():
    def visit(block):
        visits = (block.memo.take("visits") or 0) + 1
        block.memo.put("visits", visits, 8)
        return {visits}

    def twice():
        first = yield Reduction(visit, set.union)
        return first, (yield Reduction(visit, set.union))

    sample, before = in_memory(X), Cache.total_bytes
    assert solve_on(sample, twice()) == solve_on(sample, twice()) == ({1}, {2})
    assert Cache.total_bytes == before


def test_calls_run_side_by_side_with_one_blas_thread_each():
    both = threading.Barrier(2, timeout=60)

    def blas_threads(_):
        both.wait()
        return {lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"}

    assert map_threads(blas_threads, range(2)) == [{1}, {1}]


def test_a_map_inside_a_map_does_not_wait_for_its_own_threads():
    rows = map_threads(lambda i: map_threads(lambda j: 3 * i + j, range(3)), range(5))
    assert rows == np.arange(15).reshape(5, 3).tolist()
