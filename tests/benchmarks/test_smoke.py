"""The benchmarks run, on simulated stand-ins too small to measure anything. No time is asserted."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import zarr

from benchmarks import quality, racing, real, simulated, tables
from benchmarks.builders.writing import csr_store
from benchmarks.data import read_rows

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")


def run(module, *arguments):
    """Run a benchmark apart, since the peers bring their own thread pools."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *arguments]
    # Beside other tests, the peers' idle threads would spin for longer than they work.
    subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


def need(*peers):
    for peer in peers:
        if find_spec(peer) is None:
            pytest.skip(f"the peers extra is not installed: {peer} is absent")


@pytest.fixture
def table(tmp_path):
    """Run a benchmark, and read its table."""

    def read(module, *arguments, name=None):
        run(module, "-o", tmp_path, *arguments)
        header, _, *rows = tables.cells((tmp_path / f"{name or module}.md").read_text("utf-8"))
        return [dict(zip(header, row, strict=True)) for row in rows]

    return read


@pytest.fixture
def tiny(tmp_path):
    """The flags for a folder of stand-ins for the real matrices."""
    sparse, dense = simulated.topics(300, 150, per_row=20), simulated.mixtures(300, 64)
    for name in ("gcide", "pbmc_facs", "Reuters"):
        real.save(sparse, tmp_path / name)
    for name in ("fashion", "minilm"):
        real.save(dense, tmp_path / name)
    csr_store(tmp_path / "code.zarr", sparse)
    zarr.create_array(tmp_path / "patches.zarr", data=dense, chunks=(64, 64))
    return "--matrices", tmp_path, "--scale", "0.001"


def test_the_races_in_memory(table, tiny, tmp_path):
    need("faiss", "skfuzzy", "superkmeans")
    rows = table("speed", *tiny, "--rounds", "1", "--only", "gcide|minilm|fashion")
    same_steps = [row for row in rows if "steps" in row["Work"]]
    assert len(same_steps) == 2
    for row in same_steps:
        said = row["Our quality"].split(";")[0]
        if said != "same objective":
            assert abs(float(said.split()[1].rstrip("%*"))) < 100 * racing.SAME_QUALITY, row
    (mvca,) = (row for row in rows if row["Work"] == "MVCA(10), gcide")
    assert mvca["Our quality"].startswith("error 0, the peer's 0; 10 proved")
    assert "OpenBLAS kernels: " in (tmp_path / "speed.md").read_text("utf-8")


@linux
def test_the_stores_are_judged_by_converged_fits(table, tiny, tmp_path):
    chosen = r"^(MVCA.*code|PCA.*patches|KL|KMeans\(100\)|MVCA\(100\))"
    flags = *tiny, "--references", tmp_path / "references.json", "--only", chosen
    run("stores", *flags, "--converge")
    mvca, divergence, pca, kmeans, many = (row["Quality"] for row in table("stores", *flags))
    assert mvca == "10 proved; 10 of 10 ranks as the reference's"
    assert many.startswith("100 proved; 100 of 100 ranks")
    assert float(pca.removeprefix("50 known variances within ")) < 1e-5
    for said in (divergence, kmeans):
        assert abs(float(said.split()[2].rstrip("%"))) < 1, said


@linux
def test_the_peers_out_of_core(table, tiny, tmp_path):
    """crest-sc and pyplanc run too where the store-peers extra is installed."""
    need("faiss", "scanpy")
    said = {row["Work and entrant"]: row["Quality"] for row in table("out_of_core", *tiny)}
    sparse, dense = (read_rows(tmp_path / f"{name}.zarr") for name in ("code", "patches"))
    # The bounds are what zeros, or the mean row as the one centre, would leave.
    bounds = {
        "PCA": 1e-3,
        "NMF": 0.9 * sparse.multiply(sparse).sum() ** 0.5,
        "KMeans": 0.9 * quality.inertia(dense, dense.mean(axis=0)[None]),
    }
    assert len(said) == 6 + sum(find_spec(peer) is not None for peer in ("crest", "pyplanc"))
    for name, figure in said.items():
        assert float(figure.split()[-1]) < bounds[name.partition("(")[0]], name


@linux
def test_the_atlas(table, tiny, tmp_path):
    pytest.importorskip("scanpy")
    real.save(simulated.topics(300, 150, per_row=60).ceil(), tmp_path / "pbmc_facs")
    (row,) = table("atlas", *tiny, "--cells", "2000", "--least-genes", "1")
    assert "genes alike" in row["Result"]


@linux
def test_the_programmes_and_the_groups(table, tiny, tmp_path):
    need("cnmf")
    real.save(simulated.topics(300, 150, per_row=60).ceil(), tmp_path / "pbmc_facs")
    (row,) = table("programmes", *tiny, "--cells", "2000", "--only", "^5 programmes|atlas")
    assert row["Spectra over 0.9"].endswith(" of 5")
    assert "12 programmes in" in (tmp_path / "programmes_large.md").read_text("utf-8")
    assert all(float(row["Ratio"]) > 0 for row in table("groups", *tiny, "--cells", "2000"))


def test_two_checkouts_are_compared(table, tiny):
    rows = table(
        "regression", ROOT, *tiny, "--seconds", "0", "--only", "gcide|steps.*(minilm|fash)"
    )
    assert len(rows) == 9


def test_distance(table):
    rows = table("distance", "--rows", "2048", "--shards", "3")
    assert all(int(row["Requests"]) > 0 for row in rows)


def test_kernels(table):
    assert all(float(row["ns a row"]) > 0 for row in table("kernels", "--rows", "1000"))


def test_a_cluster_moves_a_model_and_a_summary_for_each_worker(table):
    (row,) = table("cluster", "--only", "^4 workers", name="cluster_traffic")
    model = float(row["Model, MB"])
    # Each enters the scheduler and leaves it once, and passes to or from three other workers.
    assert 3 * model < float(row["Through the scheduler, MB"]) < 5 * model
    assert 4 * model < float(row["Between workers, MB"]) < 7 * model


def test_a_fit_on_one_worker_and_on_two(table, tiny):
    (row,) = table("cluster", *tiny, "--only", "^PCA.*patches", name="cluster_speeds")
    assert 0 < float(row["Driver's share of CPU on 2"].rstrip("%")) < 100
