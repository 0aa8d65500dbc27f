"""The commands that fit a model, and the one that applies it."""

import time
from collections.abc import Mapping
from typing import Any

import click

import mvca_dask as md
from mvca_dask._cli import flags
from mvca_dask._cli.methods import ENTRY_WEIGHT, METHODS, RESCALE, MethodCommand
from mvca_dask._cli.program import Command
from mvca_dask._core.errors import InputError

_MODEL_ONLY = flags.output_flag(
    "--model-only", is_flag=True, help="Leave the rows' results out of -o."
)


def _output(help: str) -> click.Option:
    return flags.output_flag("-o", "--output", metavar="OUT.zarr", help=help)


def _require_an_output(options: Mapping[str, Any]) -> None:
    if not (options["output"] or options["exports"] or options["export_components"]):
        raise InputError("Say where the results go, with -o or --export.")
    if options.get("model_only") and not options["output"]:
        raise InputError("--model-only has no effect without -o.")


def fit_command(method: MethodCommand) -> click.Command:
    def fit(**options: Any) -> None:
        _require_an_output(options)
        from mvca_dask._cli.job import Job
        from mvca_dask._cli.summary import show_fit

        with Job(method, options) as job:
            model = job.estimator()
            matrix = job.open()
            started = time.perf_counter()
            job.fit(model, matrix)
            show_fit(model, matrix, time.perf_counter() - started)
            job.save(model, matrix)

    return Command(
        method.command,
        callback=fit,
        help=f"{method.help}\n\nINPUT is a store, a file or a URL whose rows are samples. A flag "
        f"that is left out takes the default of mvca_dask.{method.estimator}.",
        params=[
            click.Argument(["input"]),
            *(method.size, *method.parameters, *method.fit_parameters),
            _output("Where the model and the rows' results go."),
            *flags.SAVING,
            _MODEL_ONLY,
            *flags.OPENING,
            *flags.RUNNING,
        ],
    )


@click.command(
    cls=Command,
    params=[
        click.Argument(["model"]),
        click.Argument(["input"]),
        ENTRY_WEIGHT,
        _output("Where the rows' results go, with a copy of the model."),
        *flags.SAVING,
        RESCALE,
        *flags.READING,
        *flags.CHOOSING,
        *flags.RUNNING,
    ],
)
def apply(**options: Any) -> None:
    """Score or label rows with a saved model.

    The columns of INPUT are chosen and scaled as they were for the fit of MODEL.
    """
    _require_an_output(options)
    from mvca_dask._cli.job import Job
    from mvca_dask._estimators.base import recipe_fitted_by

    model = md.load(options["model"], storage_options=options["storage_options"])
    (method,) = (method for method in METHODS if method.estimator == type(model).__name__)
    if method.estimator != "NMF" and (options["rescale"] or options["entry_weight"]):
        raise InputError(f"--rescale and --entry-weight are for NMF, not {method.estimator}.")
    with Job(method, options) as job:
        matrix = job.open(recipe_fitted_by(model))
        rescaling = job.rescaling(matrix)
        job.save(model.rescale(*rescaling) if rescaling else model, matrix)
