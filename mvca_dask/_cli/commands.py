"""What `info` prints.

The command that says what a source or a saved result holds.

The command that rewrites any input as zarr.

The command that turns a result into a page.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import click
import numpy as np
from dask.utils import format_bytes

import mvca_dask as md
from mvca_dask._cli import flags
from mvca_dask._cli.program import Command, say, show_facts, show_model, show_table
from mvca_dask._core.errors import BudgetError
from mvca_dask._core.passes import Needs
from mvca_dask._engine.plan import make_plan
from mvca_dask._formats.describe import VariableInfo, describe
from mvca_dask._matrix.stacking import sources_in
from mvca_dask._sources.location import Location, retrying
from mvca_dask._sources.variable import shape_text
from mvca_dask._storage.group import KIND, read_root
from mvca_dask._storage.results import Result, read_result

MOST_SOURCES = 12


def describe_input(options: Mapping[str, Any]) -> None:
    location = Location.of(options["input"], options["storage_options"])
    with location.explaining("read"):
        root = retrying(lambda: read_root(location), str(location), location.scrub)
    if root and root["attributes"][KIND] == "result" and not options["variable"]:
        _describe_result(location)
        return
    if sources_in(location, None) is not None:
        matrix = md.open_matrix(options["input"], **flags.given(flags.OPENING, options))
        parts = matrix.parts
        say(f"{location} is a stack of {len(parts):,} sources")
        show_table(parts.head(MOST_SOURCES).to_dict("list"))
        _describe_plan(matrix)
        return
    reading = flags.given(flags.READING, options)
    reading.pop("strict", None)
    variables = describe(options["input"], **reading)
    say(location)
    _list_variables(variables)
    if not any(variable.chosen for variable in variables):
        say("Choose one with --variable to see how it would be read.")
        return
    try:
        _describe_plan(md.open_matrix(options["input"], **flags.given(flags.OPENING, options)))
    except BudgetError as error:
        say(f"It does not fit. {error}")


def _list_variables(variables: list[VariableInfo]) -> None:
    def chunks(variable: VariableInfo) -> str:
        if variable.chunks is None:
            return "none" if variable.lazy else "read whole"
        absent = f", {variable.absent_chunks:,} absent" if variable.absent_chunks else ""
        return shape_text(variable.chunks) + absent

    columns = {
        "variable": [v.name for v in variables],
        "axes": [", ".join(v.dims) for v in variables],
        "shape": ["about " * v.estimated + shape_text(v.shape) for v in variables],
        "type": [f"{'sparse ' * (v.n_entries is not None)}{v.dtype}" for v in variables],
        "chunks": [chunks(v) for v in variables],
        "size": [format_bytes(v.nbytes) for v in variables],
    }
    show_table({title: cells for title, cells in columns.items() if any(cells)})
    if any(variable.absent_chunks for variable in variables):
        say("An absent chunk is read as the fill value only if a stored row is all fill too.")


def _describe_plan(matrix: Any) -> None:
    plan = make_plan(matrix._dataset, Needs())
    n_rows, n_columns = matrix.shape
    reads = "the matrix fits" if plan.fits_cache else "the rest is read again in every pass"
    say("On this machine's threads, before a method takes its share:")
    show_facts(
        {
            "matrix": f"{n_rows:,} rows × {n_columns:,} columns of {matrix.dtype}, "
            + format_bytes(plan.matrix_bytes),
            "blocks": f"{plan.n_blocks:,} of {plan.block_rows:,} rows, "
            + format_bytes(plan.block_bytes),
            "memory": format_bytes(plan.budget),
            "cache": f"{format_bytes(plan.cache_bytes)}; {reads}",
        }
    )


def _describe_result(location: Location) -> None:
    result = read_result(location.url, dict(location.storage_options) or None)
    if result.names:
        say(f"{location} holds a pipeline: {', then '.join(result.names)}")
    for name, step in zip(result.names or [location], (*result.earlier, result), strict=True):
        _describe_model(name, replace(step, package_version=result.package_version))


def _describe_model(name: object, result: Result) -> None:
    from mvca_dask._estimators.loading import estimator_of

    model = estimator_of(result)
    parameters = {
        name: f"an array of {shape_text(value.shape)}" if isinstance(value, np.ndarray) else value
        for name, value in result.parameters.items()
        if value is not None
    }
    rows = [f"{name} ({shape_text(values.shape)})" for name, values in result.rows.items()]
    say(f"{name} holds a fitted {result.method}")
    show_facts(
        {
            "written by": f"mvca-dask {result.package_version}",
            **({"source": result.origin.description} if result.origin else {}),
            **({"prepared": result.recipe.words} if result.recipe.steps else {}),
            "parameters": ", ".join(f"{name}={value}" for name, value in parameters.items()),
            "for the rows": ", ".join(rows) or "nothing",
        }
    )
    show_model(model)
    for warning in model.warnings_:
        say(f"Warning: {warning}")


@click.command(cls=Command, params=[click.Argument(["input"]), *flags.OPENING, flags.MEMORY])
def info(**options: Any) -> None:
    """Describe a source and how it would be read, or a saved result.

    With --variable, an array inside a result is described as a source.
    """
    from mvca_dask._cli.commands import describe_input
    from mvca_dask._cli.job import configured

    with configured(options):
        describe_input(options)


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
    from mvca_dask._cli.program import say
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


_PAGE = flags.output_flag("-o", "--output", metavar="FILE.html", required=True, help="The page.")


@click.command(
    cls=Command,
    params=[click.Argument(["result"]), _PAGE, flags.OVERWRITE, flags.STORAGE_OPTIONS],
)
def report(result: str, output: str, **options: Any) -> None:
    """Write one self-contained page about a saved result."""
    from mvca_dask._cli.program import say
    from mvca_dask._report import write_report
    from mvca_dask._sources.location import Location

    write_report(result, output, **options)
    say(f"Wrote {Location.of(output)}")
