"""What every command shares: plain errors and warnings, signals, and help in sections.

What the commands print. Nothing here is read as markup, so names from the data stay text.
"""

import re
import signal
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NoReturn

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mvca_dask._core.errors import ClusterError, FitWarning, InputError

FAILED, BAD_INPUT = 1, 2
# A shell reports a process that a signal ended as this plus the signal's number.
SIGNALLED = 128


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds the program as Ctrl-C does."""


class Program(click.Group):
    """The top command, which turns what a user can mend into one message and an exit status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _plain_warnings(), _unwinding_on_sigterm():
                return super().invoke(ctx)
        except InputError as error:
            _leave(f"Error: {error}", BAD_INPUT)
        except BrokenPipeError:
            raise  # click leaves quietly
        except (ClusterError, OSError) as error:
            _leave(f"Error: {error}", FAILED)
        except Terminated:
            _leave("Terminated.", SIGNALLED + signal.SIGTERM)
        except KeyboardInterrupt:
            _leave("Interrupted.", SIGNALLED + signal.SIGINT)


class Flag(click.Option):
    """An option that the help lists under a heading."""

    def __init__(self, *names: str, section: str, **settings: Any) -> None:
        if not settings.get("required"):  # Any default, even None, would satisfy it.
            settings.setdefault("default", None)  # Or a switch that is left out would mean False.
        super().__init__(names, callback=_refuse_empty, **settings)
        self.section = section


class Command(click.Command):
    """A command whose help keeps its flags in sections."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [flag for flag in self.get_params(ctx) if isinstance(flag, click.Option)]
        for title, flags in groupby(options, lambda flag: getattr(flag, "section", "Help")):
            if records := [record for flag in flags if (record := flag.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(records)


def printable(text: object) -> str:
    """Spell out control characters, by which a name in the data could command the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def _refuse_empty(_: click.Context, flag: click.Parameter, value: Any) -> Any:
    """An unset shell variable must not pass for a flag that was left out."""
    if "" in (value if isinstance(value, tuple) else [value]):
        raise InputError(f"{flag.opts[-1]} is empty.")
    return value


def _leave(message: str, status: int) -> NoReturn:
    click.echo(printable(message), err=True)
    raise click.exceptions.Exit(status)


@contextmanager
def _plain_warnings() -> Iterator[None]:
    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        click.echo(printable(f"Warning: {message}"), err=True)

    with warnings.catch_warnings(action="always", category=FitWarning):
        warnings.showwarning = show
        yield


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    def terminate(*_: Any) -> None:
        raise Terminated

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def say(text: object) -> None:
    click.echo(printable(text))


def show_facts(facts: Mapping[str, Any]) -> None:
    table = Table.grid(padding=(0, 2), pad_edge=True)
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(_cell(name), _cell(value))
    Console().print(table)


def show_table(columns: Mapping[str, Iterable[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="dim")
    rows = list(zip(*columns.values(), strict=True))
    for title, first in zip(columns, rows[0], strict=True):
        justify: Any = "right" if re.fullmatch(r"[-+\d.,e%]+|nan", str(first)) else "left"
        table.add_column(_cell(title), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    Console().print(table)


def show_fit(model: Any, matrix: Any, seconds: float) -> None:
    n_rows, n_columns = matrix.shape
    say(f"{type(model).__name__} of {n_rows:,} rows × {n_columns:,} columns in {seconds:.1f} s")
    show_model(model)


def show_model(model: Any) -> None:
    from mvca_dask._estimators import display  # Here, so that `convert` loads no scikit-learn.

    show_facts({word: text for word, text in display.facts(model).items() if word != "columns"})
    columns, n_more = display.per_component(model, display.MOST_ROWS)
    if columns:
        show_table(columns)
    if n_more:
        say(f" and {n_more} more")


def show_nearest(distances: Any, rows: Any, names: Any) -> None:
    clusters = [cluster for cluster, own in enumerate(rows) for _ in own]
    named = {} if names is None else {"name": names[rows.ravel()]}
    show_table(
        {"cluster": clusters, "row": rows.flat, **named, "distance": distances.ravel().tolist()}
    )


def _cell(value: Any) -> Text:
    if isinstance(value, float):
        return Text(f"{value:.6g}")
    return Text(printable(value).replace("\n", r"\n"))
