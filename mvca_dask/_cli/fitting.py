"""The commands that fit a model, apply or update a saved one, and compare values of k.

They import `job`, and with it the library, only when they run, so that --help is instant.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click

import mvca_dask as md
from mvca_dask._cli import flags, methods
from mvca_dask._cli.methods import METHODS, MethodCommand
from mvca_dask._cli.program import Command, Flag, say, show_fit, show_nearest, show_table
from mvca_dask._core.errors import InputError

_MODEL_ONLY = flags.output_flag(
    "--model-only", is_flag=True, help="Leave the rows' results out of -o."
)
#: One input is passed on as a path, and several as a tuple.
INPUTS = click.Argument(
    ["input"],
    nargs=-1,
    required=True,
    callback=lambda _, __, paths: paths if paths[1:] else paths[0],
)
_APPLYING = (*flags.READING, *flags.CHOOSING, flags.ABSENT, flags.MIN_NONZERO, *flags.RUNNING)
#: What each of a sweep's criteria is called.
_CRITERIA = {
    "retained": "the axes that stand above noise",
    "within_variance": "the elbow of the within-cluster variance",
    "xie_beni": "the Xie-Beni index",
    "held_out_error": "the error on held-out entries",
}
_KS = Flag(
    "-k",
    "--ks",
    section="Model",
    type=flags.integers,
    metavar="LIST",
    required=True,
    help="The values of k to compare, such as 2-10 or 4,8,16.",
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
        from mvca_dask._cli.job import CommandRun

        with CommandRun(method, options) as run:
            model = run.estimator()
            matrix = run.open()
            rescaling, started = run.rescaling(matrix), time.perf_counter()
            run.fit(model, matrix)
            show_fit(model, matrix, time.perf_counter() - started)
            run.save(run.rescaled(model, rescaling), matrix)

    return Command(
        method.command,
        callback=fit,
        help=f"{method.help}\n\nINPUT is a store, a file or a URL whose rows are samples, or a "
        "folder, glob or list of them. A flag that is left out takes the default of "
        f"mvca_dask.{method.estimator}.",
        params=[
            INPUTS,
            *(method.size, *method.parameters, *method.fit_parameters),
            _output("Where the model and the rows' results go."),
            *flags.SAVING,
            *([flags.DISTANCES] if "labels" in method.rows else []),
            *([methods.BLOOD] if method.factorises else []),
            _MODEL_ONLY,
            *flags.OPENING,
            *flags.STEPS,
            flags.AFTER,
            *flags.RUNNING,
        ],
    )


@contextmanager
def _loaded(options: Mapping[str, Any], *, fits: bool = False) -> Iterator[tuple[Any, Any, Any]]:
    """Yield the run, the last step of the saved model, and the input as that step takes it."""
    from mvca_dask._cli.job import CommandRun
    from mvca_dask._estimators.loading import steps_of

    *earlier, (name, model) = steps_of(
        md.load(options["model"], storage_options=options["storage_options"])
    )
    (method,) = (method for method in METHODS if method.estimator == type(model).__name__)
    if not method.factorises and any(map(options.get, ("blood", "rescale", "entry_weight"))):
        raise InputError(
            f"--blood, --rescale and --entry-weight are for NMF, not {method.estimator}."
        )
    with CommandRun(method, options, earlier, name) as run:
        yield run, model, run.open(model, fits=fits)


@click.command(
    cls=Command,
    params=[
        *(click.Argument(["model"]), INPUTS, methods.ENTRY_WEIGHT),
        _output("Where the rows' results go, with a copy of the model."),
        *(*flags.SAVING, flags.DISTANCES, methods.RESCALE, methods.BLOOD, *_APPLYING),
    ],
)
def apply(**options: Any) -> None:
    """Score or label rows with a saved model or pipeline.

    The columns of INPUT are chosen and prepared as they were for the fit of MODEL.
    """
    _require_an_output(options)
    with _loaded(options) as (run, model, matrix):
        run.save(run.rescaled(model, run.rescaling(matrix)), matrix)


@click.command(
    cls=Command,
    params=[
        *(click.Argument(["model"]), INPUTS, methods.SAMPLE_WEIGHT),
        _output("Where the new model and the new rows' results go."),
        *(*flags.SAVING, flags.DISTANCES, _MODEL_ONLY, *_APPLYING),
    ],
)
def update(**options: Any) -> None:
    """Add new rows to a saved model, without reading the old ones.

    Of a pipeline, only the last step changes. The fit's --min-nonzero applies to the new rows.
    """
    _require_an_output(options)
    with _loaded(options, fits=True) as (run, model, matrix):
        if not hasattr(model, "partial_fit"):
            raise InputError(f"{type(model).__name__} cannot take more rows. Fit them all anew.")
        started = time.perf_counter()
        model.partial_fit(matrix, **run.located(["sample_weight"]))
        show_fit(model, matrix, time.perf_counter() - started)
        run.save(model, matrix)


@click.command(
    cls=Command,
    params=[
        *(click.Argument(["model"]), INPUTS),
        flags.output_flag("-n", type=int, default=5, help="How many rows for each centre."),
        *_APPLYING,
    ],
)
def nearest(**options: Any) -> None:
    """List the rows that are nearest to each centre of a saved model."""
    no_outputs = dict.fromkeys(("output", "overwrite", "exports", "export_components"))
    with _loaded(options | no_outputs) as (run, model, matrix):
        if not hasattr(model, "nearest"):
            raise InputError(f"{type(model).__name__} has no centres.")
        distances, rows = model.nearest(matrix, options["n"])
        show_nearest(distances, rows, run.source.row_names)


@click.group()
def sweep() -> None:
    """Compare values of k, and recommend one if the data supports it.

    \b
    mvca-dask sweep kmeans scan.zarr -k 2-10 -o best.zarr
    """


def _sweep_command(method: MethodCommand) -> click.Command:
    def compare(**options: Any) -> None:
        from mvca_dask._cli.job import CommandRun

        with CommandRun(method, options) as run:
            estimator = run.estimator()
            matrix = run.open()
            found = md.sweep(estimator, matrix, options["ks"], **run.fit_parameters(matrix))
            columns = {str(name).replace("_", " "): values for name, values in found.table.items()}
            show_table({"k": found.table.index, **columns})
            if found.best_k is None:
                say("No k is recommended, and nothing is written.")
            else:
                say(f"Recommended: k = {found.best_k}, by {_CRITERIA[str(found.criterion)]}")
            if found.best_estimator is not None:
                run.save(found.best_estimator, matrix)

    return Command(
        method.command,
        callback=compare,
        help=f"Compare values of k for {method.estimator}.",
        params=[
            INPUTS,
            _KS,
            *(flag for flag in method.parameters if flag is not methods.CHECKPOINT),
            *method.fit_parameters,
            _output("Save the recommended model and its rows' results."),
            *(*flags.SAVING, *flags.OPENING, *flags.STEPS, flags.AFTER, *flags.RUNNING),
        ],
    )


for _method in METHODS:
    if _method.sweeps:
        sweep.add_command(_sweep_command(_method))
