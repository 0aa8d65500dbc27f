import os

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

from mvca_dask import BudgetError, InputError
from mvca_dask._core.block import EVERY, Source
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.mapping import map_rows
from mvca_dask._engine.plan import make_plan
from mvca_dask._engine.session import Session
from mvca_dask._solvers.fitting import add_digests, digest_block
from mvca_dask._sources.arrays import DaskSource, MemorySource
from mvca_dask._sources.compressed import CsrSource
from mvca_dask._sources.stack import Part, Stack
from mvca_dask._sources.variable import FlatSource, Variable

X = np.random.default_rng(0).random((6000, 40))


class CountingSource(Source):
    """Counts how often each chunk is decoded, and can fail a few times first."""

    def __init__(self, array, grid, failures=0):
        self.array, self.grid, self.failures = array, grid, failures
        self.shape, self.dtype = array.shape, array.dtype
        self.chunk_bytes = grid[0] * grid[1] * array.itemsize
        self.decoded = np.zeros([-(-n // g) for n, g in zip(array.shape, grid, strict=True)], int)

    def read(self, rows, columns=EVERY):
        if self.failures:
            self.failures -= 1
            raise ConnectionResetError("connection reset")
        ranges = (rows.indices(self.shape[0]), columns.indices(self.shape[1]))
        touched = [
            slice(a // g, -(-b // g)) for (a, b, _), g in zip(ranges, self.grid, strict=True)
        ]
        self.decoded[tuple(touched)] += 1
        return self.array[rows, columns].copy()


def total(passes, **options):
    def weighted_sum(block):
        return block.rows.T @ (block.counts * np.arange(block.start, block.stop))

    return passes.run(Reduction(weighted_sum, phase="summing", **options))


SOURCES = {
    "memory": lambda: MemorySource(X),
    "csr": lambda: MemorySource(sp.csr_array(X)),
    "dask": lambda: DaskSource(da.from_array(X, chunks=((0, 700, 0, 2299, 3000, 1), (33, 7)))),
    "dask csr": lambda: DaskSource(da.from_array(X, (500, 25)).map_blocks(sp.csr_array), 40),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_blocks_carry_their_rows_weights_and_place(kind, scheduler):
    keep = np.arange(len(X)) % 7 > 0
    keep[1000:4000] = False
    columns = np.array([1, 5, 38])
    weights = np.linspace(0, 2, len(X))
    dataset = Dataset(
        SOURCES[kind](),
        keep,
        columns,
        weights=Dataset(DaskSource(da.from_array(weights[:, None], chunks=777))),
    )
    kept = X[keep][:, columns]
    with dask.config.set({"mvca.memory": "8MB"}):
        with Session(dataset, Needs()) as passes:
            for _ in range(2):
                expected = kept.T @ (weights[keep] * np.arange(len(kept)))
                np.testing.assert_allclose(total(passes), expected)
        sums = map_rows(dataset, lambda block: block.rows.sum(axis=1), None, float)
    assert len(set(sums.chunks[0][:-1])) <= 1
    np.testing.assert_allclose(sums.compute(), kept.sum(axis=1))


@pytest.mark.parametrize("grid", [(100, 40), (6000, 1), (3000, 3), (64, 7)])
def test_a_chunk_is_decoded_once_a_pass(grid, tmp_path):
    source = CountingSource(X, grid)
    settings = {"mvca.memory": "1MB", "temporary-directory": str(tmp_path)}
    with (
        dask.config.set(settings),
        Session(Dataset(source), Needs(), rereads=False) as p,
    ):
        np.testing.assert_allclose(total(p), X.T @ np.arange(len(X)))
        assert (source.decoded == 1).all()
        np.testing.assert_allclose(total(p, columns=slice(4, 9)), X.T[4:9] @ np.arange(len(X)))
    assert not os.listdir(tmp_path)


class CountingVector(Variable):
    def __init__(self, values, chunk):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype
        self.chunks, self.decoded = (chunk,), np.zeros(-(-len(values) // chunk), int)

    def read(self, box):
        if box[0].start < box[0].stop:
            self.decoded[box[0].start // self.chunks[0] : -(-box[0].stop // self.chunks[0])] += 1
        return self.values[box].copy()


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("chunk", [97, 4096, 30_000])
def test_chunks_that_blocks_straddle_are_decoded_once_a_task(chunk, stacked):
    rows, weights = sp.csr_array(X * (X > 0.3)), np.linspace(1, 2, len(X))
    vectors = [CountingVector(v, chunk) for v in (rows.data, rows.indices, rows.indptr, weights)]
    source = CsrSource(*vectors[:3], rows.shape, "X")
    source = Stack([Part(source)], X.shape[1]) if stacked else source
    dataset = Dataset(source, weights=Dataset(FlatSource(vectors[3], [0], [])))
    with (
        dask.config.set({"mvca.memory": "2MB", "num_workers": 1}),
        Session(dataset, Needs(), rereads=False) as passes,
    ):
        for vector in vectors:
            vector.decoded[:] = 0
        np.testing.assert_allclose(total(passes), rows.T @ (weights * np.arange(len(X))))
        n_blocks = passes.run(Reduction(lambda _: 1))
    n_tasks = 1 if chunk > 97 else 3
    assert n_blocks > n_tasks
    for vector in vectors:
        assert vector.decoded.sum() <= 2 * (len(vector.decoded) + n_tasks - 1)


@pytest.mark.parametrize("memory", ["130MB", "1GB"])
def test_large_summaries_leave_no_core_idle_and_cost_a_block_nothing(memory):
    made = []

    class Counting:
        def __init__(self):
            made.append(self)
            self.n_rows = 0

        def add(self, block):
            self.n_rows += len(block)

        def summary(self):
            return self.n_rows

    needs = Needs(task=50 * 10**6, summary=40 * 10**6, accumulates=True)
    with dask.config.set({"mvca.memory": memory, "num_workers": 2}):
        with Session(Dataset(CountingSource(X, (100, 40))), needs) as passes:
            assert passes.run(Reduction(accumulator=Counting)) == len(X)
    assert len(made) == 2


@pytest.mark.parametrize(("memory", "rereads"), [("100MB", (0, 0)), ("2MB", (1, 59))])
def test_blocks_that_fit_are_not_read_again(memory, rereads):
    source = CountingSource(X, (100, 40))
    with dask.config.set({"mvca.memory": memory}):
        with Session(Dataset(source), Needs()) as passes:
            total(passes), total(passes)
    assert rereads[0] <= (source.decoded == 2).sum() <= rereads[1]


def test_passing_read_errors_are_retried_a_bounded_number_of_times(monkeypatch):
    monkeypatch.setattr("mvca_dask._sources.location.PAUSES", (0, 0))
    with Session(Dataset(CountingSource(X[:9], (9, 40), 2)), Needs()) as passes:
        np.testing.assert_allclose(total(passes), X[:9].T @ np.arange(9))
    with Session(Dataset(CountingSource(X[:9], (9, 40), 3)), Needs()) as passes:
        with pytest.raises(InputError, match=r"3 tries.*connection reset"):
            total(passes)


def test_a_chunk_too_large_is_refused_with_the_figures():
    source = CountingSource(X, X.shape)
    with dask.config.set({"mvca.memory": "1MiB"}):
        with pytest.raises(BudgetError, match=r"mvca.memory is 1.00 MiB.*decodes to 1.83 MiB"):
            make_plan(Dataset(source), Needs())
    assert not source.decoded.any()


def test_sparse_blocks_are_sized_by_their_entries():
    crowded = sp.vstack([sp.csr_array((50_000, 40)), sp.csr_array(X)], format="csr")
    with dask.config.set({"mvca.memory": "2MB"}):
        plan = make_plan(Dataset(MemorySource(crowded)), Needs())
    assert np.diff(crowded.indptr[[*plan.cuts.starts, -1]]).max() * 12 <= plan.block_bytes


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e200, "1e")])
def test_a_bad_value_is_named_by_its_place_in_the_source(container, value, name):
    bad = X.copy()
    bad[5, 5] = bad[4321, 0] = np.nan  # masked
    bad[4321, 17] = value
    selection = Dataset(MemorySource(container(bad)), np.arange(6000) > 9, np.arange(1, 40))
    with Session(selection, Needs()) as passes:
        with pytest.raises(InputError, match=f"{name}.* at row 4321, column 17"):
            total(passes)


def test_the_digest_follows_the_values_alone():
    def digest(source):
        with Session(Dataset(source), Needs()) as passes:
            return passes.run(Reduction(digest_block, add_digests))

    assert len({digest(make()) for make in SOURCES.values()}) == 1
    assert digest(MemorySource(X[::-1])) != digest(MemorySource(X))
