"""The command that turns a result into a page."""

from typing import Any

import click

from mvca_dask._cli import flags
from mvca_dask._cli.program import Command

_OUTPUT = flags.output_flag("-o", "--output", metavar="FILE.html", required=True, help="The page.")


@click.command(
    cls=Command,
    params=[click.Argument(["result"]), _OUTPUT, flags.OVERWRITE, flags.STORAGE_OPTIONS],
)
def report(result: str, output: str, **options: Any) -> None:
    """Write one self-contained page about a saved result."""
    from mvca_dask._cli.summary import say
    from mvca_dask._report import write_report
    from mvca_dask._sources.location import Location

    write_report(result, output, **options)
    say(f"Wrote {Location.of(output)}")
