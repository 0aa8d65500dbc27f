"""What every command shares: plain errors and warnings, signals, and help in sections."""

import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NoReturn

import click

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
