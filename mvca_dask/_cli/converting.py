"""The command that rewrites any input as zarr."""

from typing import Any

import click

from mvca_dask._cli import flags
from mvca_dask._cli.program import Command

_OUTPUT = flags.output_flag("-o", "--output", metavar="OUT.zarr", required=True, help="The store.")
_READING = (*flags.READING, flags.FEATURES)


@click.command(
    cls=Command,
    params=[
        click.Argument(["input"]),
        *(_OUTPUT, flags.OVERWRITE, *_READING, flags.MEMORY, flags.PROGRESS),
    ],
)
def convert(**options: Any) -> None:
    """Rewrite a file as a zarr store that can be read by rows.

    Values are copied unchanged, and sparse stays sparse.
    """
    from mvca_dask._cli.job import configured
    from mvca_dask._cli.summary import say
    from mvca_dask._engine.progress import showing
    from mvca_dask._sources.location import Location
    from mvca_dask._storage import convert as conversion

    with configured(options), showing("convert", "writing the store"):
        conversion.convert(
            options["input"],
            options["output"],
            overwrite=options["overwrite"],
            **flags.given(_READING, options),
        )
    say(f"Wrote {Location.of(options['output'])}")
