"""How the program talks to the terminal: errors, warnings, signals, help and printed tables.

Nothing printed is read as markup, so names from the data stay text.
"""

import io
import re
import signal
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NoReturn

import click

from mvca_dask._core.errors import ClusterError, FitWarning, InputError

# Exit statuses. By the shell's convention, a signal gives SIGNALLED plus its number.
FAILED, BAD_INPUT = 1, 2
SIGNALLED = 128


class Terminated(KeyboardInterrupt):
    """SIGTERM, which unwinds the program as Ctrl-C does."""


class Program(click.Group):
    """The top command. It reports expected errors as a message and a status, with no traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # In the order they were added; click would sort them.

    def invoke(self, ctx: click.Context) -> Any:
        def terminate(*_: Any) -> None:
            raise Terminated

        # A batch job's locale, or a Windows pipe, may lack the letters of a name in the data.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        previous_handler = signal.signal(signal.SIGTERM, terminate)
        try:
            with warnings.catch_warnings(action="always", category=FitWarning):
                warnings.showwarning = lambda text, *_, **__: say(f"Warning: {text}", err=True)
                return super().invoke(ctx)
        except InputError as error:
            _leave(f"Error: {error}", BAD_INPUT)
        except BrokenPipeError:
            raise  # As after `| head`. click exits without a message.
        except (ClusterError, OSError) as error:
            _leave(f"Error: {error}", FAILED)
        except Terminated:
            _leave("Terminated.", SIGNALLED + signal.SIGTERM)
        except KeyboardInterrupt:
            _leave("Interrupted.", SIGNALLED + signal.SIGINT)
        finally:
            signal.signal(signal.SIGTERM, previous_handler)


class Flag(click.Option):
    """An option that the help lists under a heading."""

    def __init__(self, *names: str, section: str, **settings: Any) -> None:
        settings.setdefault("callback", refuse_empty)
        # A flag that is left out is None, even an on/off switch, so the library's default applies.
        # A required flag gets no default, since click would accept that in place of a value.
        if not settings.get("required"):
            settings.setdefault("default", None)
        super().__init__(names, **settings)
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
    """Escape control characters, so that a name in the data cannot control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def refuse_empty(_: click.Context, flag: click.Parameter, value: Any) -> Any:
    """Refuse an empty value, as from an unset shell variable, rather than ignore the flag."""
    if "" in (value if isinstance(value, tuple) else [value]):
        raise InputError(f"{flag.opts[-1]} is empty.")
    return value


def _leave(message: str, status: int) -> NoReturn:
    say(message, err=True)
    raise click.exceptions.Exit(status)


def say(text: object, *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def say_written(path: str) -> None:
    from mvca_dask._sources.location import Location

    say(f"Wrote {Location.of(path)}")


def show_facts(facts: Mapping[str, Any]) -> None:
    """Print each name beside its value."""
    from rich.table import Column, Table

    columns = Column(style="dim", no_wrap=True), Column(overflow="fold")
    _print(Table.grid(*columns, padding=(0, 2), pad_edge=True), facts.items())


def show_table(columns: Mapping[str, Iterable[Any]]) -> None:
    """Print columns under their titles, with numbers aligned on the right."""
    from rich.box import SIMPLE_HEAD
    from rich.table import Table

    table = Table(box=SIMPLE_HEAD, show_edge=False, header_style="dim")
    rows = list(zip(*columns.values(), strict=True))
    for title, first in zip(columns, rows[0], strict=True):
        justify: Any = "right" if re.fullmatch(r"[-+\d.,e%]+|nan", str(first)) else "left"
        table.add_column(printable(title), justify=justify, overflow="fold")
    _print(table, rows)


@contextmanager
def showing_fit(model: Any, matrix: Any) -> Iterator[None]:
    """Time the fit that is made inside, and then print what it found."""
    started = time.perf_counter()
    yield
    seconds = time.perf_counter() - started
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


def _print(table: Any, rows: Iterable[Iterable[Any]]) -> None:
    from rich.console import Console

    for row in rows:
        cells = (f"{value:.6g}" if isinstance(value, float) else printable(value) for value in row)
        table.add_row(*(cell.replace("\n", r"\n") for cell in cells))
    Console(markup=False, emoji=False).print(table)
