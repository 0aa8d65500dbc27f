"""The command line. Its modules import the library inside commands, so that help is instant."""

import click

from mvca_dask._cli.commands import COMMANDS
from mvca_dask._cli.program import Program
from mvca_dask._version import __version__

__all__ = ["main"]


@click.group("mvca-dask", cls=Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="mvca-dask")
def main() -> None:
    """Decompose and cluster matrices larger than memory. Rows are samples.

    \b
    mvca-dask demo
    mvca-dask mvca counts.zarr -k 3 -o model.zarr
    mvca-dask report model.zarr -o report.html
    """


for command in COMMANDS:
    main.add_command(command)
