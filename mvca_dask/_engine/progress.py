"""Progress: a bar on a terminal, a line that updates in a notebook, and log lines elsewhere."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from time import monotonic
from typing import Any

import rich.progress
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from mvca_dask._core.settings import progress_wanted

#: Nothing is shown for work that ends sooner than this.
QUIET_SECONDS = 2.0
REDRAW_SECONDS = 0.2
LOG_SECONDS = 15.0
BAR_WIDTH = 20

#: A title, the share of the pass that is done if known, and figures.
Report = tuple[str, float | None, str]
# Two bars would overwrite each other, so only the last of these is shown.
_under_way: list["Progress"] = []


@dataclass
class _Pass:
    phase: str
    #: None for work whose rows are not counted.
    n_rows: int | None
    #: Rows per second. Until the first task ends, it is the previous pass's rate.
    rate: float | None
    done: int = 0
    started: float = field(default_factory=monotonic)

    def advance(self, rows: int) -> None:
        if rows:
            self.done += rows
            self.rate = self.done / max(monotonic() - self.started, 1e-9)

    def pace(self) -> str:
        spent = monotonic() - self.started
        so_far = f"{timedelta(seconds=round(spent))} so far"
        if self.rate is None or self.n_rows is None:
            return so_far
        left = round(self.n_rows / self.rate - spent)
        if left < 0:  # The estimate has proved wrong, as it does while a kernel is compiled.
            return so_far
        return f"{self.rate:,.0f} rows/s, {timedelta(seconds=left)} left in this pass"


class Progress:
    """Shows the pass that is under way, once a fit has run for `QUIET_SECONDS`.

    A thread does the drawing, so passes only count, and a long task does not freeze the display.
    """

    def __init__(self, name: str) -> None:
        self.objective: float | None = None
        self._name = name
        self._wanted = progress_wanted()
        self._closed = threading.Event()
        self._pass = _Pass("", None, None)
        self._thread: threading.Thread | None = None

    def start(self, phase: str, n_rows: int | None) -> Callable[[int], None]:
        """Begin a pass, and return the function to call with the rows that each task has done."""
        self._pass = _Pass(phase, n_rows, self._pass.rate if n_rows == self._pass.n_rows else None)
        if self._wanted and self._thread is None:
            _under_way.append(self)
            self._thread = threading.Thread(target=self._draw, name="mvca-progress", daemon=True)
            self._thread.start()
        return self._pass.advance

    def close(self) -> None:
        self._closed.set()
        if self._thread is not None and self in _under_way:
            _under_way.remove(self)
            self._thread.join()

    def _draw(self) -> None:
        if self._closed.wait(QUIET_SECONDS):
            return
        console = Console(stderr=True)
        show = _in_cell if console.is_jupyter else _on_terminal if console.is_interactive else _log
        seconds = LOG_SECONDS if show is _log else REDRAW_SECONDS
        while not self._closed.is_set():
            if _under_way[-1:] == [self]:
                show(console, self._reports(seconds))
            self._closed.wait(seconds)

    def _reports(self, seconds: float) -> Iterator[Report]:
        """Yield a report every so many seconds, until the work ends or other work is shown."""
        while _under_way[-1:] == [self] and not self._closed.is_set():
            now = self._pass
            facts = now.pace()
            if self.objective is not None:
                facts += f", objective {self.objective:.6g}"
            yield f"{self._name}: {now.phase}", now.done / now.n_rows if now.n_rows else None, facts
            self._closed.wait(seconds)


@contextmanager
def showing(name: str, phase: str) -> Iterator[None]:
    """Show the time spent on work that is not a pass, such as writing a file."""
    with closing(Progress(name)) as progress:
        progress.start(phase, None)
        yield


def _picture(title: str, share: float | None, facts: str) -> Group:
    columns = rich.progress.BarColumn(BAR_WIDTH), rich.progress.TaskProgressColumn()
    line = rich.progress.Progress(*(() if share is None else columns), "{task.description}")
    line.add_task(title, total=1, completed=share or 0)  # type: ignore[arg-type]
    return Group(line.get_renderable(), Text(facts, style="dim"))


def _log(console: Console, reports: Iterator[Report]) -> None:
    """Log to the program's own handlers if it logs at INFO, and otherwise to stderr."""
    logger = logging.getLogger("mvca_dask.progress")
    if not logger.isEnabledFor(logging.INFO):
        handler = logging.StreamHandler(console.file)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        logger = logging.Logger(logger.name)
        logger.addHandler(handler)
    for title, share, facts in reports:
        logger.info("%s: %s%s", title, "" if share is None else f"{share:.0%}, ", facts)


def _on_terminal(console: Console, reports: Iterator[Report]) -> None:
    # Rich would send standard output to the terminal, even if it was meant for a file.
    tty = sys.stdout.isatty()
    with Live(console=console, transient=True, auto_refresh=False, redirect_stdout=tty) as live:
        for report in reports:
            live.update(_picture(*report), refresh=True)


def _in_cell(_: Console, reports: Iterator[Report]) -> None:
    """Update a notebook cell's output. rich's own live display would need ipywidgets."""
    from IPython.display import display

    console = Console(force_jupyter=False, force_terminal=True, color_system="standard")
    handle: Any = display({"text/plain": ""}, raw=True, display_id=True)
    for report in reports:
        with console.capture() as capture:
            console.print(_picture(*report))
        handle.update({"text/plain": capture.get()}, raw=True)
    handle.update({"text/plain": ""}, raw=True)
