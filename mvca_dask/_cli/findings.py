"""The commands that fit no model: statistics of groups, markers, maps and top features."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import click

import mvca_dask as md
from mvca_dask._cli import flags
from mvca_dask._cli.methods import NO_METHOD
from mvca_dask._cli.program import Command, Flag, say, show_table
from mvca_dask._core.errors import InputError


def _table_path(text: str) -> str:
    if "://" in text or not text.lower().endswith((".csv", ".tsv")):
        raise ValueError("it must be a file on a disk, whose name ends in .csv or .tsv")
    return text


# Under this name, `CommandRun` checks the output against every input before any work.
_output = partial(flags.output_flag, "-o", "--output", "export_components")
_TABLE = _output(type=_table_path, metavar="FILE.csv", help="Write the table instead.")
_MAPS = _output(metavar="FILE", required=True, help="A .csv, .parquet, .nc, .nii, .tif or .img.")
_N = flags.output_flag("-n", type=click.IntRange(1), default=10, help="How many columns for each.")
_CONTRAST = flags.output_flag("--contrast", is_flag=True, help="Rank by excess over the others.")
_rows = partial(Flag, section="Rows")
_by = partial(_rows, "--by", metavar="NAME|RESULT", help="An annotation, or a result's labels.")
_SCORES = _rows("--scores", metavar="RESULT", required=True, help="Its shares, or else its scores.")
_COMMON = (flags.OVERWRITE, *flags.PREPARING, *flags.RUNNING)


@contextmanager
def _opened(options: Mapping[str, Any], *names: str) -> Iterator[tuple[Any, Any]]:
    """Yield the input, and an annotation's name or the first of `names` that a result holds."""
    import numpy as np

    from mvca_dask._cli.job import CommandRun
    from mvca_dask._matrix.axes import flatten
    from mvca_dask._storage.result_reader import read_result

    given = options.get("scores") or options["by"] or ""
    with CommandRun(NO_METHOD, options) as run:
        if "by" in options and not ("://" in given or os.path.isfile(f"{given}/zarr.json")):
            yield run.open(), options["by"]
            return
        result = read_result(given, options["storage_options"])
        held = [result.rows[name] for name in names if name in result.rows]
        if not held or result.samples is None:
            raise InputError(f"That result holds no {' or '.join(names)} of its rows.")
        matrix, values = run.open(rows=result.samples), held[0]
        if len(values) > matrix.shape[0]:  # The flags have left out more rows.
            values = values[flatten(np.asarray(matrix._samples.keep), result.samples)]
        yield matrix, values


def _give(table: Any, annotations: Any, options: Mapping[str, Any]) -> None:
    """Show or write a table, with the annotations of those features whose names are unique."""
    from mvca_dask._storage.exports import export_table

    path = options["export_components"]
    if not path and annotations.index.dtype.kind == "O":
        # A terminal has room for genes' symbols, but not for all the figures beside them.
        annotations = annotations.select_dtypes(exclude=["number", "bool"])
    annotations = annotations[~annotations.index.duplicated(keep=False)]
    table = table.join(annotations, on="feature", rsuffix=" of the source")
    if path:
        export_table(table, path, overwrite=options["overwrite"])
        say(f"Wrote {path}")
    else:
        show_table({str(name): values.tolist() for name, values in table.items()})


@click.command(cls=Command, params=[flags.INPUTS, _by(), _TABLE, *_COMMON])
def stats(**options: Any) -> None:
    """List each column's count, mean, variance and range, over all rows or by group."""
    with _opened(options, "labels") as (matrix, by):
        table, annotations = matrix.column_stats(by), matrix.feature_annotations
    table = table.reset_index(names="feature" if by is None else ["group", "feature"])
    table["feature"] = list(annotations.index) * (len(table) // len(annotations))
    _give(table, annotations, options)


@click.command(cls=Command, params=[flags.INPUTS, _by(required=True), _N, _TABLE, *_COMMON])
def markers(**options: Any) -> None:
    """List the columns that most set each group of rows apart."""
    with _opened(options, "labels") as (matrix, by):
        _give(matrix.markers(by, options["n"]), matrix.feature_annotations, options)


def _maps_command(name: str, summary: str) -> click.Command:
    def write(**options: Any) -> None:
        from mvca_dask._storage.exports import export_rows

        with _opened(options, "shares", "scores", "memberships") as (matrix, scores):
            maps = getattr(matrix, name)(scores)
        path, overwrite = options["export_components"], options["overwrite"]
        for file in export_rows({"components": maps.T}, matrix, path, overwrite=overwrite):
            say(f"Wrote {file}")

    params = [flags.INPUTS, _SCORES, _MAPS, *_COMMON]
    return Command(name, callback=write, help=summary, params=params)


@click.command(
    cls=Command, params=[flags.MODEL, _N, _CONTRAST, _TABLE, flags.OVERWRITE, flags.STORAGE_OPTIONS]
)
def top(**options: Any) -> None:
    """List the largest columns of each component or centre of a saved model."""
    from mvca_dask._cli.job import CommandRun
    from mvca_dask._estimators.loading import steps_of

    with CommandRun(NO_METHOD, options):
        saved = md.load(options["model"], storage_options=options["storage_options"])
    _, model = steps_of(saved)[-1]
    table = model.top_features(options["n"], bool(options["contrast"]))
    _give(table, model.feature_annotations_, options)


COMMANDS = (
    *(top, stats, markers),
    _maps_command("regress", "Write each column's coefficients on a result's scores."),
    _maps_command("correlate", "Write each column's correlation with each of a result's scores."),
)
