"""The commands that fit no model: statistics of groups, markers, maps and top features."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import click

import mvca_dask as md
from mvca_dask._cli import flags
from mvca_dask._cli.methods import NO_METHOD
from mvca_dask._cli.program import Command, Flag, say, show_table
from mvca_dask._core.errors import InputError

_TABLE = flags.output_flag(
    "-o", "--output", "table", metavar="FILE.csv", help="Write the table, instead of showing it."
)
_MAPS = flags.output_flag(
    *("-o", "--output", "export_components"),
    metavar="FILE",
    required=True,
    help="Where they go: .csv, .parquet, .nc, .nii, .tif or .img.",
)
_N = flags.output_flag("-n", type=int, default=10, help="How many columns for each.")
_CONTRAST = flags.output_flag(
    "--contrast", is_flag=True, default=False, help="Rank by the excess over the other components."
)
_rows = partial(Flag, section="Rows")
_by = partial(_rows, "--by", metavar="NAME|RESULT", help="An annotation, or a result's labels.")
_SCORES = _rows("--scores", metavar="RESULT", required=True, help="Its shares, or else its scores.")
_PREPARING = (flags.OVERWRITE, *flags.OPENING, *flags.STEPS, *flags.RUNNING)


def _compute(
    options: Mapping[str, Any],
    saved: str | None,
    names: tuple[str, ...],
    function: Callable[..., Any],
) -> tuple[Any, Any]:
    """Return the input, and ``function(input, values)`` for a saved result's values, or None."""
    import numpy as np

    from mvca_dask._cli.job import CommandRun
    from mvca_dask._storage.result_reader import read_result

    with CommandRun(NO_METHOD, options) as run:
        if saved is None:
            return (matrix := run.open()), function(matrix, None)
        result = read_result(saved, options["storage_options"])
        name = next((name for name in names if name in result.rows), None)
        if name is None or result.samples is None:
            raise InputError(f"That result holds no {' or '.join(names)} of its rows.")
        matrix, values = run.open(rows=result.samples), result.rows[name]
        if len(values) > matrix.shape[0]:  # The flags have left out more rows.
            kept = np.asarray(matrix._samples.keep)
            values = values[kept if result.samples.keep is None else kept[result.samples.keep]]
        return matrix, function(matrix, values)


def _grouped(options: Mapping[str, Any], function: Callable[..., Any]) -> None:
    _check_table(options)
    by = options["by"]
    saved = by if by and ("://" in by or os.path.isdir(by)) else None
    matrix, table = _compute(
        options, saved, ("labels",), lambda rows, labels: function(rows, labels if saved else by)
    )
    _give(table, matrix.feature_annotations, options)


def _check_table(options: Mapping[str, Any]) -> None:
    from mvca_dask._sources.location import Location
    from mvca_dask._storage.folder import check_file

    if path := options["table"]:
        if not (path.lower().endswith((".csv", ".tsv")) and Location.of(path).local):
            raise InputError("-o must be a file on a disk, whose name ends in .csv or .tsv.")
        given = options.get("input", ())
        inputs = map(Location.of, [given] if isinstance(given, str) else given)
        check_file(Location.of(path).path, overwrite=options["overwrite"], inputs=list(inputs))


def _give(table: Any, annotations: Any, options: Mapping[str, Any]) -> None:
    """Show or write a table, with the annotations of its features, such as their symbols."""
    from mvca_dask._storage.exports import export_table

    if annotations.index.is_unique:
        table = table.join(annotations, on="feature", rsuffix=" of the source")
    if options["table"]:
        export_table(table, options["table"], overwrite=options["overwrite"])
        say(f"Wrote {options['table']}")
    else:
        show_table({str(name): values.tolist() for name, values in table.items()})


@click.command(cls=Command, params=[flags.INPUTS, _by(), _TABLE, *_PREPARING])
def stats(**options: Any) -> None:
    """List each column's count, mean, variance and range, over all rows or by group."""

    def table(matrix: Any, by: Any) -> Any:
        found, labels = matrix.column_stats(by), matrix.feature_annotations.index
        found = found.reset_index("group") if by is not None else found
        found.insert(by is not None, "feature", [*labels] * (len(found) // len(labels)))
        return found.reset_index(drop=True)

    _grouped(options, table)


@click.command(cls=Command, params=[flags.INPUTS, _by(required=True), _N, _TABLE, *_PREPARING])
def markers(**options: Any) -> None:
    """List the columns that most set each group of rows apart."""
    _grouped(options, lambda matrix, by: matrix.markers(by, options["n"]))


def _maps_command(name: str, summary: str) -> click.Command:
    def write(**options: Any) -> None:
        from mvca_dask._storage.exports import export_rows

        names, method = ("shares", "scores", "memberships"), getattr(md.Matrix, name)
        matrix, maps = _compute(options, options["scores"], names, method)
        path, overwrite = options["export_components"], options["overwrite"]
        for file in export_rows({"components": maps.T}, matrix, path, overwrite=overwrite):
            say(f"Wrote {file}")

    params = [flags.INPUTS, _SCORES, _MAPS, *_PREPARING]
    return Command(name, callback=write, help=summary, params=params)


@click.command(
    cls=Command,
    params=[
        click.Argument(["model"]),
        _N,
        _CONTRAST,
        _TABLE,
        flags.OVERWRITE,
        flags.STORAGE_OPTIONS,
    ],
)
def top(**options: Any) -> None:
    """List the largest columns of each component or centre of a saved model."""
    from mvca_dask._estimators.loading import steps_of

    _check_table(options)
    _, model = steps_of(md.load(options["model"], storage_options=options["storage_options"]))[-1]
    _give(
        model.top_features(options["n"], options["contrast"]), model.feature_annotations_, options
    )


COMMANDS = (
    top,
    stats,
    markers,
    _maps_command("regress", "Write each column's coefficients on a result's scores."),
    _maps_command("correlate", "Write each column's correlation with each of a result's scores."),
)
