"""What a fit shows. Each fit here is endless, and is stopped once it has shown what is awaited."""

import logging
import os
import re
import sys
import threading
from contextlib import contextmanager, suppress

import dask
import pytest
from dask.utils import key_split
from distributed import get_task_stream
from jupyter_client.manager import run_kernel

import mvca_dask as md
from mvca_dask._engine import progress
from mvca_dask._engine.session import Session
from tests.faults.conftest import store  # noqa: F401
from tests.faults.harness import FITS

TITLE = r"FuzzyCMeans: iteration \d+"
FACTS = r"[\d,]+ rows/s, \d+:\d\d:\d\d left in this pass, objective (?P<objective>[\d.e+]+)"
COLOUR = re.compile(r"\x1b\[[\d;]*m")
HIDE_CURSOR, SHOW_CURSOR, ERASE_LINE = "\x1b[?25l", "\x1b[?25h", "\x1b[2K"


@pytest.fixture(autouse=True)
def at_once(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.02)
    with dask.config.set({"mvca.progress": True}):
        yield


@pytest.fixture
def fit_until(store, monkeypatch):  # noqa: F811
    """Fit until a condition holds, then press Ctrl-C. Return the objectives on the way."""

    def fit_until(condition):
        objectives, report = [], Session.report

        def reporting(session, objective):
            if condition():
                raise KeyboardInterrupt
            objectives.append(f"{objective:.6g}")
            report(session, objective)

        monkeypatch.setattr(Session, "report", reporting)
        with pytest.raises(KeyboardInterrupt):
            FITS["fcm"]().set_params(max_iter=10**9).fit(store)
        return objectives

    return fit_until


@contextmanager
def terminal(monkeypatch, encoding):
    """Make standard error a terminal, and gather the bytes that it is sent."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("COLUMNS", "100")
    master, slave = os.openpty()
    screen = bytearray()

    def gather():
        with open(master, "rb", buffering=0) as file, suppress(OSError):
            while received := file.read(4096):
                screen.extend(received)

    reader = threading.Thread(target=gather)
    reader.start()
    with open(slave, "w", encoding=encoding) as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", file)
        yield screen
    reader.join()


@pytest.mark.parametrize(("encoding", "bar"), [("utf-8", "[━╸╺]{20}"), ("ascii", "[- ]{20}")])
def test_a_terminal_gets_a_bar_that_is_then_erased(
    encoding, bar, fit_until, scheduler, monkeypatch, capsys
):
    wanted = re.compile(rf"{bar} +\d+% {TITLE}\s+{FACTS}")
    with terminal(monkeypatch, encoding) as screen:
        objectives = fit_until(
            lambda: wanted.search(COLOUR.sub("", screen.decode(errors="ignore")))
        )
    shown = COLOUR.sub("", screen.decode())
    assert wanted.search(shown)["objective"] in objectives
    assert shown.rindex(SHOW_CURSOR) > shown.rindex(HIDE_CURSOR)
    assert shown.endswith(ERASE_LINE)
    assert capsys.readouterr().out == ""


def test_a_batch_job_gets_plain_lines(fit_until, scheduler, tmp_path, monkeypatch):
    wanted, log = re.compile(rf"^\d\d:\d\d:\d\d {TITLE}: \d+%, {FACTS}$", re.M), tmp_path / "log"
    with log.open("w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", file)
        objectives = fit_until(lambda: wanted.search(log.read_text()))
    assert wanted.search(log.read_text())["objective"] in objectives
    assert re.fullmatch(rb"[ -~\n]+", log.read_bytes())
    assert "mvca-progress" not in [thread.name for thread in threading.enumerate()]


def test_a_program_that_logs_gets_the_lines_itself(fit_until, caplog, capsys):
    with caplog.at_level(logging.INFO, "mvca_dask"):
        fit_until(lambda: any(re.match(TITLE, line) for line in caplog.messages))
    assert {record.name for record in caplog.records} == {"mvca_dask.progress"}
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_a_notebook_gets_one_output_that_updates_and_is_then_emptied(store, two_workers):  # noqa: F811
    address = two_workers.scheduler_address
    fit = f"md.FuzzyCMeans(4, m=1.5, init=START, tol=0, max_iter=10**9).fit({str(store)!r})"
    cells = [
        f"import mvca_dask as md, numpy as np; START = np.eye(4, 12); {fit}",
        f"from distributed import Client; client = Client({address!r}); {fit}",
    ]
    wanted = re.compile(rf"[━╸╺ ]{{20}} +\d+% {TITLE}\s+{FACTS}")
    with run_kernel() as kernel:
        for cell in cells:
            kinds, texts = [], []

            def watch(message, kinds=kinds, texts=texts):
                if message["msg_type"] in ("display_data", "update_display_data", "stream"):
                    kinds.append(message["msg_type"])
                    text = message["content"].get("data", {}).get("text/plain", "")
                    texts.append(COLOUR.sub("", text))
                    if wanted.match(texts[-1]) and sum(bool(wanted.match(t)) for t in texts) == 2:
                        kernel.parent.interrupt_kernel()

            # The hook sees only the messages that belong to this cell.
            reply = kernel.execute_interactive(cell, output_hook=watch, stop_on_error=False)
            assert reply["content"]["ename"] == "KeyboardInterrupt"
            assert (kinds[0], set(kinds[1:])) == ("display_data", {"update_display_data"})
            assert texts[-1] == ""


def test_a_short_fit_is_silent_and_does_not_wait(store, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setattr(progress, "QUIET_SECONDS", 3600)
    FITS["fcm"]().fit(store)
    assert capsys.readouterr() == ("", "")


def test_progress_can_be_turned_off(store, capsys):  # noqa: F811
    with dask.config.set({"mvca.progress": False}):
        FITS["fcm"]().fit(store)
    assert capsys.readouterr() == ("", "")


def test_the_rate_and_the_time_left_follow_the_rows_done(monkeypatch):
    under_way = progress._Pass("accumulating", 10_000, None, started=100)
    monkeypatch.setattr(progress, "monotonic", lambda: 120)
    assert under_way.pace() == "0:00:20 so far"
    under_way.advance(2_000)
    assert under_way.pace() == "100 rows/s, 0:01:20 left in this pass"
    monkeypatch.setattr(progress, "monotonic", lambda: 210)
    assert under_way.pace() == "0:01:50 so far"


def test_tasks_are_named_for_their_method_and_phase(store, client):  # noqa: F811
    with get_task_stream() as stream:
        FITS["fcm"]().fit(store)
        md.MVCA(2).fit(store).transform(store).compute()
    names = {key_split(task["key"]) for task in stream.data}
    assert names >= {"fuzzycmeans-iteration", "mvca-accumulating", "mvca-rows"}
