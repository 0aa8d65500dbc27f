"""What `mvca-dask info` prints about a source or a saved result."""

import math
from collections.abc import Mapping
from typing import Any

from dask.utils import format_bytes

import mvca_dask as md
from mvca_dask._cli import flags
from mvca_dask._cli.program import say, show_facts, show_model, show_table
from mvca_dask._core.errors import BudgetError
from mvca_dask._core.passes import Needs
from mvca_dask._engine.plan import make_plan
from mvca_dask._formats import describe
from mvca_dask._matrix.matching import listed
from mvca_dask._matrix.matrix import Matrix
from mvca_dask._matrix.opening import remote_folder, sources_in
from mvca_dask._sources.location import Location
from mvca_dask._sources.variable import Catalog, shape_text
from mvca_dask._storage.group import KIND, read_root
from mvca_dask._storage.result_reader import read_result


def describe_input(options: Mapping[str, Any]) -> None:
    """Describe a saved result, a stack of sources, or the arrays in one source."""
    location = Location.of(options["input"], options["storage_options"])
    opening = flags.given(flags.OPENING, options)
    with location.explaining("read"):
        root = read_root(location)
    if root and root["attributes"][KIND] == "result" and not options["variable"]:
        _describe_result(location)
        return
    found = sources_in(location, None)
    if not (found.sources or location.local):
        found = remote_folder(location, None)
    for name, reason in found.reasons.items():
        say(f"Passed over {name}: {reason}")
    if found.sources:
        matrix = md.open_matrix(options["input"], **opening)
        say(f"{location} is a stack of {len(found.sources):,} sources")
        show_table(matrix.parts.head(12).to_dict("list"))
        _describe_plan(matrix)
        return
    reading = flags.given(flags.READING, {**options, "strict": None})
    names = reading.pop("variable", None)
    variables: Catalog = {}
    for variable in names if isinstance(names, tuple) else [names]:
        catalog, chosen = describe(options["input"], variable=variable, **reading)
        variables.update(catalog)
    say(location)
    _list_variables(variables)
    if chosen is None:
        say("Choose one with --variable to see how it would be read.")
        return
    try:
        _describe_plan(md.open_matrix(options["input"], **opening))
    except BudgetError as error:
        say(f"It does not fit. {error}")


def _list_variables(catalog: Catalog) -> None:
    rows, any_absent = [], False
    for name, variable in catalog.items():
        if variable.chunks is None:
            chunks = "read whole" if variable.needs_loading() else "none"
        else:
            chunks = shape_text(variable.chunks)
        if n_absent := len(variable.absent_chunks()):
            chunks, any_absent = f"{chunks}, {n_absent:,} absent", True
        size = math.prod(variable.shape) * variable.dtype.itemsize
        if variable.n_entries is not None:
            size = variable.n_entries * (variable.dtype.itemsize + 4) + 4 * variable.shape[0]
        shape = ("about " if variable.estimated else "") + shape_text(variable.shape)
        dtype = f"sparse {variable.dtype}" if variable.sparse else str(variable.dtype)
        rows.append((name, ", ".join(variable.dims), shape, dtype, chunks, format_bytes(size)))
    titles = ("variable", "axes", "shape", "type", "chunks", "size")
    columns = dict(zip(titles, zip(*rows, strict=True), strict=True))
    show_table({title: cells for title, cells in columns.items() if any(cells)})
    if any_absent:
        say("An absent chunk is read as the fill value only if a stored row is all fill too.")


def _describe_plan(matrix: Matrix) -> None:
    """List the annotations, and how the memory would be divided between blocks and the cache."""
    for side, axes in (("rows", matrix._samples), ("columns", matrix._recipe.features)):
        if names := [n for n in (*axes.annotations, *axes.coordinates) if n not in axes.dims]:
            say(f"Annotations of the {side}: {listed(names, 100)}")
    plan = make_plan(matrix._dataset, Needs())
    n_rows, n_columns = matrix.shape
    reads = "the matrix fits" if plan.fits_cache else "the rest is read again in every pass"
    say("On this machine's threads, before a method takes its share:")
    size, block_size = format_bytes(plan.matrix_bytes), format_bytes(plan.block_bytes)
    facts = {
        "matrix": f"{n_rows:,} rows × {n_columns:,} columns of {matrix.dtype}, {size}",
        "blocks": f"{plan.n_blocks:,} of {plan.block_rows:,} rows, {block_size}",
        "memory": format_bytes(plan.budget),
        "cache": f"{format_bytes(plan.cache_bytes)}; {reads}",
    }
    show_facts(facts)


def _describe_result(location: Location) -> None:
    # These load scikit-learn, which describing a source does not need.
    from mvca_dask._estimators.loading import estimator_of
    from mvca_dask._report import data_facts, shown_parameters

    result = read_result(location.url, dict(location.storage_options) or None)
    held = f"a pipeline: {', then '.join(result.names)}" if result.names else "a model"
    say(f"{location} holds {held}")
    show_facts({"written by": f"mvca-dask {result.package_version}", **data_facts(result)})
    for step in (*result.earlier, result):
        model = estimator_of(step)
        say(f"{step.method}({', '.join(f'{k}={v}' for k, v in shown_parameters(step).items())})")
        show_model(model)
        for warning in model.warnings_:
            say(f"Warning: {warning}")
