"""The rules of a race, and how its outcome is told. Entrants state their own times."""

import os
import subprocess
import sys
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from benchmarks import blas, isolated, racing, references, standings, tables
from benchmarks.racing import Quality, Race, Timed

run = partial(racing.run, pause=0)


def sleeper(seconds):
    return lambda _: time.sleep(seconds)


def allocator(n_bytes):
    np.ones(4 * n_bytes, np.uint8)  # A higher peak before the fit must not count.
    return lambda _: int(np.ones(n_bytes, np.uint8).sum())


def entrant(seconds, objective):
    return lambda _: Timed(seconds, objective)


@pytest.mark.parametrize(
    ("ours", "rule", "good"),
    [
        (1.01, Quality(float), False),
        (1.01, Quality(float, slack=0.02), True),
        (float("inf"), Quality(float, slack=0.02), False),
        (float("nan"), Quality(float, slack=0.02), False),
        (0.5, Quality(float, bound=0.1), False),
    ],
)
def test_a_worse_answer_is_told_in_bold(ours, rule, good):
    outcome = run(Race(entrant(1, ours), {"peer": entrant(9, 1.0)}, rule))
    assert (outcome.ratio, outcome.good_enough) == (9, good)
    assert standings.row(outcome)[4].startswith("**") != good


@pytest.mark.parametrize(("ours", "peer", "n_run"), [(3, "a", 1), (2, "b", 2), (0, "c", 3)])
def test_a_ladder_stops_at_the_first_setting_that_equals_ours(ours, peer, n_run):
    peers = {"a": entrant(1, 3), "b": entrant(2, 2), "c": entrant(3, 1)}
    outcome = run(Race(entrant(1, ours), peers, Quality(float), ladder=True))
    assert (outcome.peer, len(outcome.seconds) - 1) == (peer, n_run)


@pytest.mark.parametrize(("equal_only", "peer"), [(False, "rough"), (True, "exact")])
def test_a_rough_peer_counts_unless_the_race_says_not(equal_only, peer):
    peers = {"rough": entrant(1, 2), "exact": entrant(2, 1)}
    assert run(Race(entrant(1, 1), peers, Quality(float), equal_peers_only=equal_only)).peer == peer


@pytest.mark.parametrize(("seed_matters", "median"), [(False, 1), (True, 2)])
def test_a_slow_peer_runs_every_seed_where_the_seed_matters(monkeypatch, seed_matters, median):
    monkeypatch.setattr(racing, "SLOW_SECONDS", 0)
    race = Race(
        lambda _: 1, {"peer": lambda seed: seed + 1}, Quality(float), seed_matters=seed_matters
    )
    assert run(race).quality["peer"] == median


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
def test_a_child_is_measured_or_stopped_and_its_errors_come_back():
    done = isolated.measure(partial(allocator, 10**8), None)
    assert (done.result, done.compiled) == (10**8, False)
    assert done.peak == pytest.approx(10**8, rel=0.1)
    assert isolated.measure(partial(sleeper, 60), 0.01) is None
    with pytest.raises(ValueError, match="non-negative"):
        isolated.measure(partial(sleeper, -1), None)


def test_a_loss_is_told_as_plainly_as_a_win():
    for ours, told in [(1, "4.0× faster"), (5, "**1.25× slower**")]:
        assert standings.row(run(Race(entrant(ours, 0), {"peer": entrant(4, 0)}, None)))[3] == told


@pytest.mark.parametrize(
    ("cpuinfo", "kernel"),
    [
        ("AuthenticAMD avx2 avx512f avx512cd avx512bw avx512dq avx512vl", "SkylakeX"),
        ("AuthenticAMD avx2", "Zen"),
        ("GenuineIntel avx2 avx512f avx512cd", "Haswell"),
        ("asimd sve", None),
    ],
)
def test_an_old_openblas_is_told_only_a_kernel_that_the_cpu_runs(cpuinfo, kernel):
    assert blas.best_kernel(cpuinfo) == kernel


def test_a_benchmark_restarts_without_the_machines_pins():
    # The child pins only itself, and never loads OpenBLAS.
    script = (
        "import os, sys; from benchmarks import blas; blas.restart_unpinned();"
        "print(sys.argv[1], *sorted(set(os.environ) & {*blas.PINS, 'OTHER'}))"
    )
    pinned = os.environ | dict.fromkeys([*blas.PINS, "OTHER"], "1")
    command, root = [sys.executable, "-c", script, "argument"], Path(__file__).parents[2]
    assert subprocess.check_output(command, env=pinned, cwd=root).split() == [b"argument", b"OTHER"]


def test_a_reference_is_the_best_objective_on_a_store_of_its_shape(tmp_path):
    path = tmp_path / "references.json"
    for objective in (210, 200, 205):
        references.record(path, "fit", (9, 3), {"objective": objective}, "a test")
    said = [
        references.verdict({"objective": 201}, references.look_up(path, "fit", shape))
        for shape in [(9, 3), (8, 3)]
    ]
    assert said == ["objective 201, +0.50% on the best known", "objective 201; no reference"]


def test_wrong_axes_are_told():
    ranks = references.verdict({"ranks": [1, 3, 2], "proved": 2}, {"ranks": [1, 3, 4]})
    assert ranks == "2 proved; 2 of 3 ranks as the reference's"
    found, known = {"variances": {"1": 8, "2": 5, "3": 0.9}}, {"variances": {"1": 8, "3": 1}}
    assert references.verdict(found, known) == "2 known variances within 0.1"


def test_a_table_keeps_this_machines_rows_in_their_order(tmp_path):
    path = tmp_path / "table.md"
    update = partial(tables.update, path, ["Work", "Seconds"], names=["a", "b"])
    update(["b", "1"])
    update(["a", "2"])
    assert update(["b", "3"]) == [["a", "2"], ["b", "3"]]
    path.write_text(path.read_text("utf-8").replace("cores", "other cores"), "utf-8")
    assert update(["b", "4"]) == [["b", "4"]]


def test_a_row_that_fails_or_lacks_its_input_stops_no_other(tmp_path, capsys):
    def lacking():
        raise racing.Unavailable("R")

    entries = {"a": lambda: [1 / 0], "b": lacking, "c": lambda: [3], "unchosen": lambda: [4]}
    options = Namespace(only="^.$", list=False, output=tmp_path)
    with pytest.raises(SystemExit, match=r"These failed: a\.$"):
        tables.measure_rows(entries, ["Work", "Seconds"], options, "table.md")
    assert tables.cells((tmp_path / "table.md").read_text("utf-8"))[2:] == [["c", "3"]]
    assert "b: skipped, since it needs R" in capsys.readouterr().out
