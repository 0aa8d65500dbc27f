"""The rules of a race, and how its outcome is told. Entrants state their own times."""

import time
from argparse import Namespace
from functools import partial

import pytest

from benchmarks import racing, standings, tables
from benchmarks.racing import Quality, Race, Timed

run = partial(racing.run, pause=0)


def sleeper(seconds):
    return lambda _: time.sleep(seconds)


def entrant(seconds, objective):
    return lambda _: Timed(seconds, objective)


@pytest.mark.parametrize(
    ("ours", "rule", "met"),
    [
        (1.01, Quality(float), False),
        (1.01, Quality(float, slack=0.02), True),
        (float("inf"), Quality(float, slack=0.02), False),
        (float("nan"), Quality(float, slack=0.02), False),
        (0.5, Quality(float, bound=0.1), False),
    ],
)
def test_speed_counts_only_with_a_good_enough_answer(ours, rule, met):
    outcome = run(Race(entrant(1, ours), {"peer": entrant(9, 1.0)}, rule))
    assert (outcome.ratio, outcome.met) == (9, met)
    assert ("missed" in standings.row(outcome)[4]) != met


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
def test_a_child_is_timed_or_stopped_and_its_errors_come_back():
    assert racing.within(60, partial(sleeper, 0)) < 60
    assert racing.within(0.01, partial(sleeper, 60)) is None
    with pytest.raises(ValueError, match="non-negative"):
        racing.within(60, partial(sleeper, -1))


def test_a_loss_is_told_as_plainly_as_a_win_and_charted_as_told():
    for ours, told, charted in [(1, "4.0× faster", 4), (5, "**1.25× slower**", 0.8)]:
        ratio = standings.row(run(Race(entrant(ours, 0), {"peer": entrant(4, 0)}, None)))[3]
        assert (ratio, standings.times_faster(ratio)) == (told, charted)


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
