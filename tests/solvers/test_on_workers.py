"""On a cluster the workers do the work on a sample, and the results are those of threads."""

import os
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp

import mvca_dask as md
from mvca_dask._core import process
from mvca_dask._core.passes import Context, Needs, Reduction, once
from mvca_dask._core.process import map_workers
from mvca_dask._engine.session import Job, run_job, run_jobs
from mvca_dask._solvers import spilled
from tests.estimators.simulated import blobs, store

X = np.abs(blobs(6000, 12, 4, spread=0.5)[0])


def forbid(monkeypatch, *names):
    """Make functions fail in this process. The workers have their own copies."""
    for name in names:
        monkeypatch.setattr(f"mvca_dask.{name}", lambda *_, n=name: pytest.fail(f"{n} ran here"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "attribute", "memory", "weighted"),
    [
        (md.KMeans(4, n_init=3), "cluster_centers_", "1GB", False),
        (md.KMeans(4, metric="cosine", sample_size=3000), "cluster_centers_", "1GB", True),
        (md.NMF(3), "components_", "1GB", True),
        (md.ConsensusNMF(3, n_init=3, tol=1e-3), "components_", "1GB", False),
    ],
)
def test_the_driver_solves_no_sample(
    model, attribute, memory, weighted, client, monkeypatch, tmp_path
):
    path = store(tmp_path, X, (500, 12))
    weights = np.random.default_rng(0).random(len(X)) if weighted else None
    model.set_params(random_state=0)
    with dask.config.set({"mvca.memory": memory}):
        with dask.config.set(scheduler="threads"):
            expected = getattr(model.fit(path, sample_weight=weights), attribute)
        forbid(monkeypatch, "_core.passes._plan_sample")
        found = getattr(model.fit(path, sample_weight=weights), attribute)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-8)


def test_calls_are_shared_among_the_workers_unless_they_lack_the_memory(client):
    def where(item):
        return item, os.getpid(), process.workspace.get().budget

    def solver():
        yield from ()
        return list(map_workers(where, range(5)))

    dataset = md.open_matrix(X)._dataset
    with dask.config.set({"mvca.memory": 10**8}):
        shared, here = (
            run_job(Job("test", dataset, Needs(on_sample=size), solver()))
            for size in (10**6, 10**9)
        )
    items, processes, budgets = zip(*shared, strict=True)
    assert (items, set(budgets)) == ((0, 1, 2, 3, 4), {10**8})
    assert set(processes) == set(client.run(os.getpid).values())
    assert {pid for _, pid, _ in here} == {os.getpid()}


@pytest.mark.parametrize("size", [3, 900])
@pytest.mark.parametrize("container", [np.asarray, sp.csr_array, lambda X: da.from_array(X, 700)])
def test_tasks_keep_a_sample_and_draw_again_what_they_lose(size, container, scheduler, tmp_path):
    """Two jobs share the passes, and each sees its own multiple of the rows."""
    index = np.sort(np.random.default_rng(0).choice(len(X), size, replace=False, shuffle=False))

    def solver():
        context, rng = Context(X.shape), np.random.default_rng(0)
        sample = yield from spilled.spill(context, size, 160, rng)
        found = [sample.solve(once(Reduction(lambda block: [(block.start, block.rows)])))]
        files = sorted(tmp_path.glob(f"*/{sample.name}-*.rows"))
        files[len(files) // 2].unlink()
        found.append(sample.solve(once(Reduction(lambda block: [(block.start, block.rows)]))))
        return found

    def times(factor):
        return lambda block: replace(block, rows=block.rows * factor)

    dataset = md.open_matrix(container(X))._dataset
    jobs = [Job("test", replace(dataset, adapt=times(f)), Needs(), solver()) for f in (1, 2)]
    with dask.config.set({"temporary-directory": str(tmp_path), "mvca.memory": "4MB"}):
        results = run_jobs(jobs)
    for factor, passes in enumerate(results, 1):
        for pieces in passes:
            starts, rows = zip(*pieces, strict=True)
            assert list(starts) == np.cumsum([0, *(part.shape[0] for part in rows[:-1])]).tolist()
            stacked = sp.vstack(list(map(sp.csr_array, rows))).toarray()
            np.testing.assert_array_equal(stacked, factor * X[index])
    assert not list(tmp_path.glob("mvca-*"))


def test_a_dask_array_is_computed_for_its_sample_only_if_a_file_is_lost(scheduler, tmp_path):
    log = tmp_path / "computed"

    def noting(chunk):
        with log.open("a") as file:
            file.write(".")
        return chunk

    def solver():
        sample = yield from spilled.spill(Context(X.shape), 900, 160, np.random.default_rng(0))
        n_computed = []
        for n_lost in (0, 1, 0):
            for file in sorted(tmp_path.glob("*/*.rows"))[:n_lost]:
                file.unlink()
            log.write_text("")
            assert sample.solve(once(Reduction(len))) == 900
            n_computed.append(len(log.read_text()))
        return n_computed

    lazy = da.from_array(X, 700).map_blocks(noting, meta=np.empty((0, 0)))
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        job = Job("test", md.open_matrix(lazy)._dataset, Needs(), solver(), rereads=False)
        assert run_job(job) == [0, lazy.npartitions, 0]


def test_a_samples_memos_last_until_the_next_pass_over_the_matrix():
    def visit(block):
        visits = (block.memo.take("visits") or 0) + 1
        block.memo.put("visits", visits, 8)
        return {visits}

    def solver():
        sample = yield from spilled.spill(Context(X.shape), 900, 160, np.random.default_rng(0))
        visits = [sample.solve(once(Reduction(visit, set.union))) for _ in range(2)]
        yield Reduction(len)
        return [*visits, sample.solve(once(Reduction(visit, set.union)))]

    assert run_job(Job("test", md.open_matrix(X)._dataset, Needs(), solver())) == [{1}, {2}, {1}]


def test_a_checkpoint_too_large_for_the_budget_is_refused_unread(tmp_path):
    wide = sp.random_array((300, 250), density=0.04, format="csr", rng=0)
    model = md.PCA(3, solver="krylov", checkpoint=tmp_path, random_state=0)
    expected = model.fit(wide).explained_variance_
    np.testing.assert_allclose(model.fit(wide).explained_variance_, expected)
    # As large as the state of a fit with far more memory.
    os.truncate(max(tmp_path.glob("checkpoint-*.npz")), 10**8)
    with dask.config.set({"mvca.memory": "100MB"}), pytest.raises(md.BudgetError, match="made in"):
        model.fit(wide)
