"""The benchmarks run, at sizes that measure nothing. No time is asserted."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

from benchmarks import quality, racing, tables

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")


def table(module, arguments, folder, name=None):
    """Run a benchmark apart, since the peers bring their own thread pools, and read its table."""
    command = [sys.executable, "-m", f"benchmarks.{module}", "-o", folder, *arguments.split()]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    rows = tables.cells((folder / f"{name or module}.md").read_text("utf-8"))
    return [dict(zip(rows[0], row, strict=True)) for row in rows[2:]]


@pytest.mark.slow
def test_the_races_give_a_table_and_a_chart(tmp_path):
    all_but_the_slowest = "^(?!.*(NMF|FCM),.10×.the.rows)"
    rows = table("speed", f"--scale 0.001 --rounds 1 --only {all_but_the_slowest}", tmp_path)
    same_steps = [row for row in rows if "steps" in row["Work"]]
    assert len(same_steps) > 10
    for excess in {row["Our objective"] for row in same_steps} - {"same"}:
        assert abs(float(excess.rstrip("%"))) < 100 * racing.SAME_QUALITY
    assert (tmp_path / "speed.png").stat().st_size > 0


@pytest.mark.slow
def test_kernels(tmp_path):
    assert len(table("kernels", "--rows 1000", tmp_path)) == 8


@pytest.mark.slow
def test_cold_start(tmp_path):
    assert len(table("cold_start", "--repeats 1 --methods MVCA", tmp_path)) == 2


@linux
@pytest.mark.slow
def test_memory(tmp_path):
    (row,) = table("memory", "--times 0.02 --sparse-rows 0 --only PCA", tmp_path)
    assert row["Passes"] == "1"


@linux
@pytest.mark.slow
def test_no_rows_move_on_a_cluster(tmp_path):
    rows = table("cluster", "--rows 4000 --parts traffic", tmp_path, "cluster_traffic")
    for row in rows[1::2]:
        assert 0 < float(row["Moved in a pass, MB"]) < float(row["Matrix, MB"]) / 5


def test_a_worse_answer_does_not_count():
    race = racing.Race("", lambda _: 1.01, {"peer": lambda _: 1.0}, float, target=0)
    assert not racing.run(race, pause=0).met


@pytest.mark.parametrize(("seed_matters", "median"), [(False, 1), (True, 2)])
def test_a_slow_peer_runs_every_seed_where_the_seed_matters(monkeypatch, seed_matters, median):
    monkeypatch.setattr(racing, "SLOW_SECONDS", 0)
    peers = {"peer": lambda seed: seed + 1}
    race = racing.Race("", lambda _: 1, peers, float, rounds=3, seed_matters=seed_matters)
    assert racing.run(race, pause=0).quality["peer"] == median


@pytest.mark.parametrize("container", [np.asarray, sp.csr_array])
def test_the_objectives_are_their_definitions(container):
    rng = np.random.default_rng(0)
    X, W, H = rng.random((40, 6)), rng.random((40, 3)), rng.random((3, 6))
    squares = np.square(X[:, None] - H).sum(axis=2)
    shares = (1 / squares) / (1 / squares).sum(axis=1, keepdims=True)
    _, singular, axes = np.linalg.svd(X - X.mean(axis=0))
    given = container(X)
    assert quality.inertia(given, H) == pytest.approx(squares.min(axis=1).sum())
    assert quality.fuzzy_objective(given, H, 2) == pytest.approx((shares**2 * squares).sum())
    assert quality.factor_error(given, W, H) == pytest.approx(np.linalg.norm(X - W @ H))
    assert quality.left_by_axes(given, axes[:2]) == pytest.approx(np.square(singular[2:]).sum())


def test_the_chart_takes_the_ratio_that_the_table_states():
    assert tables.times_faster("37.3× faster") == 37.3
    assert tables.times_faster("1.25× its time") == 0.8
