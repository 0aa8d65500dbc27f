"""The benchmarks run, on simulated stand-ins too small to measure anything. No time is asserted."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks import racing, real, simulated, tables

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")


@pytest.fixture
def table(tmp_path):
    """Run a benchmark apart, since the peers bring their own thread pools, and read its table."""

    def run(module, *arguments, name=None):
        command = [sys.executable, "-m", f"benchmarks.{module}", "-o", tmp_path, *arguments]
        # Beside other tests, the peers' idle threads would spin for longer than they work.
        subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        header, _, *rows = tables.cells((tmp_path / f"{name or module}.md").read_text("utf-8"))
        return [dict(zip(header, row, strict=True)) for row in rows]

    return run


@pytest.fixture
def tiny(tmp_path):
    """The flags for a folder of stand-ins for the real matrices."""
    for name in ("gcide", "pbmc_facs", "Reuters"):
        real.save(simulated.topics(300, 150, per_row=20), tmp_path / name)
    for name in ("fashion", "minilm", "MNIST", "Samson"):
        real.save(simulated.mixtures(300, 64), tmp_path / name)
    return "--matrices", tmp_path, "--scale", "0.001"


def test_the_races_give_a_table_and_a_chart(table, tiny, tmp_path):
    for peer in ("dask_ml", "faiss", "skfuzzy", "superkmeans"):
        if find_spec(peer) is None:
            pytest.skip(f"the peers extra is not installed: {peer} is absent")
    one_of_a_kind = "^(?!.*(pbmc_facs|MNIST|(NMF|FCM)(, 10×| command)))"
    rows = table("speed", *tiny, "--rounds", "1", "--only", one_of_a_kind)
    same_steps = [row for row in rows if "steps" in row["Work"]]
    assert len(same_steps) > 10
    for row in same_steps:
        said = row["Our quality"].split(";")[0]
        if said != "same objective":
            assert abs(float(said.split()[1].rstrip("%*"))) < 100 * racing.SAME_QUALITY, row
    (mvca,) = (row for row in rows if row["Work"] == "MVCA(10), gcide")
    assert mvca["Our quality"].startswith("error 0, the peer's 0; 10 proved")
    assert (tmp_path / "speed.png").stat().st_size > 0


def test_every_solver_is_timed_or_stopped(table, tiny):
    (row,) = table("solvers", *tiny, "--only", "MVCA.*Reuters transposed")
    assert float(row[f"{row['auto chose']}, s"]) >= 0
    assert float(row["Over the best"].rstrip("×")) >= 1


def test_passes(table, tiny):
    *bounded, shared = table("passes", *tiny, "--only", "max_passes.*sorted|fit_many")
    assert [int(row["Passes"]) <= 3 for row in bounded] == [True] * 3
    assert "missed" not in shared["Aim"]


@linux
def test_the_largest_jobs(table, tiny):
    pytest.importorskip("faiss")
    pca, workers, clusters = table("large", *tiny, "--only", "^PCA|MVCA's first|16384")
    assert float(pca["Result"].removeprefix("variances within ")) <= 1e-5
    assert "of one worker's" in workers["Result"]
    assert clusters["Result"].startswith("0 empty")


@linux
def test_the_atlas(table, tiny, tmp_path):
    pytest.importorskip("scanpy")
    real.save(simulated.topics(300, 150, per_row=60).ceil(), tmp_path / "pbmc_facs")
    (row,) = table("atlas", *tiny, "--cells", "2000", "--least-genes", "1")
    assert "genes alike" in row["Result"]


def test_two_checkouts_are_compared(table, tiny):
    rows = table("regression", ROOT, *tiny, "--seconds", "0", "--only", "mixtures|stored|Samson")
    assert len(rows) == 18


def test_kernels(table):
    assert all(float(row["ns a row"]) > 0 for row in table("kernels", "--rows", "1000"))


def test_cold_start(table):
    assert len(table("cold_start", "--repeats", "1", "--methods", "MVCA")) == 2


@linux
def test_memory(table):
    (row,) = table("memory", "--times", "0.02", "--sparse-rows", "0", "--only", "PCA")
    assert row["Passes"] == "1"


@linux
def test_no_rows_move_on_a_cluster(table):
    rows = table("cluster", "--rows", "4000", "--parts", "traffic", name="cluster_traffic")
    for row in rows[1::2]:
        assert 0 < float(row["Moved in a pass, MB"]) < float(row["Matrix, MB"]) / 5
