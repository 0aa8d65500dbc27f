"""The commands. They import the library only when they run, so that --help is instant."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import mvca_dask as md
from mvca_dask._cli import findings, flags, methods
from mvca_dask._cli.methods import METHODS, MethodCommand
from mvca_dask._cli.program import Command, Flag, say, say_written, show_table, showing_fit
from mvca_dask._core.errors import InputError

_output = partial(flags.output_flag, "-o", "--output", metavar="OUT.zarr")
_STORE = _output(required=True, help="The zarr store to write.")
_PAGE = _output(metavar="FILE.html", required=True, help="The page to write.")
_FOLDER = _output(
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="A new or empty folder for the results. By default, a new temporary one.",
)
_INPUT = click.Argument(["input"])
_READING = (*flags.READING, flags.FEATURES)
_MODEL_ONLY = flags.output_flag(
    "--model-only", is_flag=True, help="Leave the rows' results out of -o."
)
_N_NEAREST = flags.output_flag("-n", type=int, default=5, help="How many rows for each centre.")
_APPLYING = (*flags.READING, *flags.CHOOSING, flags.ABSENT, *flags.FILTERS, *flags.RUNNING)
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


def _require_an_output(options: Mapping[str, Any]) -> None:
    if not (options["output"] or options["exports"] or options["export_components"]):
        raise InputError("Say where the results go, with -o or --export.")
    if options.get("model_only") and not options["output"]:
        raise InputError("--model-only has no effect without -o.")


def _fit_command(method: MethodCommand) -> click.Command:
    def fit(**options: Any) -> None:
        _require_an_output(options)
        from mvca_dask._cli.job import CommandRun

        with CommandRun(method, options) as run:
            model = run.estimator()
            matrix = run.open()
            rescaling = run.rescaling(matrix)
            with showing_fit(model, matrix):
                run.fit(model, matrix)
            run.save(run.rescaled(model, rescaling), matrix)

    return Command(
        method.command,
        callback=fit,
        help=f"{methods.SUMMARIES[method.command]}\n\nINPUT is a store, a file or a URL whose "
        "rows are samples, or a folder, glob or list of them. A flag that is left out takes the "
        f"default of mvca_dask.{method.estimator}.",
        params=[
            flags.INPUTS,
            *(method.size, *method.parameters, *method.fit_parameters),
            _output(help="Where the model and the rows' results go."),
            *flags.SAVING,
            *([flags.DISTANCES] if "labels" in method.rows else []),
            *([flags.SHARES, methods.BLOOD] if method.factorises else []),
            *(_MODEL_ONLY, *flags.PREPARING, flags.AFTER, *flags.RUNNING),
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
        *(flags.MODEL, flags.INPUTS, methods.ENTRY_WEIGHT),
        _output(help="Where the rows' results go, with a copy of the model."),
        *(*flags.SAVING, flags.DISTANCES, flags.SHARES, methods.RESCALE, methods.BLOOD),
        *_APPLYING,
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
        *(flags.MODEL, flags.INPUTS, methods.SAMPLE_WEIGHT),
        _output(help="Where the new model and the new rows' results go."),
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
        with showing_fit(model, matrix):
            model.partial_fit(matrix, **run.located(["sample_weight"]))
        run.save(model, matrix)


@click.command(cls=Command, params=[flags.MODEL, flags.INPUTS, _N_NEAREST, *_APPLYING])
def nearest(**options: Any) -> None:
    """List the rows that are nearest to each centre of a saved model."""
    with _loaded(options) as (run, model, matrix):
        if not hasattr(model, "nearest"):
            raise InputError(f"{type(model).__name__} has no centres.")
        distances, rows = model.nearest(matrix, options["n"])
        table = {"cluster": [k for k, own in enumerate(rows) for _ in own], "row": rows.flat}
        if (names := run.source.row_names) is not None:
            table["name"] = names[rows.ravel()]
        show_table({**table, "distance": distances.ravel().tolist()})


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
            flags.INPUTS,
            _KS,
            *(flag for flag in method.parameters if flag is not methods.CHECKPOINT),
            *method.fit_parameters,
            _output(help="Save the recommended model and its rows' results."),
            *(*flags.SAVING, *flags.PREPARING, flags.AFTER, *flags.RUNNING),
        ],
    )


@click.command(cls=Command, params=[_INPUT, *flags.OPENING, flags.MEMORY])
def info(**options: Any) -> None:
    """Describe a source and how it would be read, or a saved result.

    With --variable, an array inside a result is described as a source.
    """
    from mvca_dask._cli.describing import describe_input

    with flags.configured(options):
        describe_input(options)


@click.command(
    cls=Command, params=[_INPUT, _STORE, flags.OVERWRITE, *_READING, flags.MEMORY, flags.PROGRESS]
)
def convert(input: str, output: str, overwrite: bool, **options: Any) -> None:
    """Rewrite a file as a zarr store that can be read by rows.

    Values are copied unchanged, and sparse stays sparse.
    """
    from mvca_dask._engine.progress import showing
    from mvca_dask._storage import convert as conversion

    if isinstance(options["variable"], tuple):
        raise InputError("A converted store holds one array. Convert each --variable by itself.")
    with flags.configured(options), showing("convert", "writing the store"):
        conversion.convert(input, output, overwrite=overwrite, **flags.given(_READING, options))
    say_written(output)


@click.command(
    cls=Command, params=[click.Argument(["result"]), _PAGE, flags.OVERWRITE, flags.STORAGE_OPTIONS]
)
def report(result: str, output: str, **options: Any) -> None:
    """Write one self-contained page about a saved result."""
    from mvca_dask._report import write_report

    write_report(result, output, **options)
    say_written(output)


@click.command(cls=Command, params=[_FOLDER])
def demo(output: Path | None) -> None:
    """Run five methods on handwritten digits, on a local cluster."""
    import zarr
    from sklearn.datasets import load_digits

    from mvca_dask._report import write_report
    from mvca_dask._sources.location import Location

    folder = output or Path(tempfile.mkdtemp(prefix="mvca-dask-demo-"))
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Give the demo a new folder.")
    store, digits = folder / "digits.zarr", load_digits()
    images = digits.images.astype("float32")
    with Location.of(store).explaining("write"):
        dims = ("image", "y", "x")
        zarr.create_array(store, data=images, chunks=(256, 8, 8), dimension_names=dims)
    say(f"Wrote scikit-learn's {len(images):,} handwritten digits to {store}")
    models: dict[str, Any] = {
        "mvca": md.MVCA(n_components=5),
        "pca": md.PCA(n_components=5),
        "nmf": md.NMF(n_components=10, random_state=0),
        "kmeans": md.KMeans(n_clusters=10, random_state=0),
        # In 64 dimensions the usual m = 2 draws every centre onto the mean.
        "fcm": md.FuzzyCMeans(n_clusters=10, m=1.2, random_state=0),
    }
    with md.start_cluster(workers=2, threads=1):
        say("Started two workers that listen on this machine alone.")
        matrix = md.open_matrix(store, features=("y", "x"))
        for name, model in models.items():
            say("")
            with showing_fit(model, matrix):
                model.fit(matrix)
            result = folder / f"{name}.zarr"
            model.save(result, matrix)
            if hasattr(model, "cluster_centers_"):
                error = md.metrics.clustering_error(digits.target, md.load(result).labels_)
                say(f"  Its clusters agree with the true digits on {1 - error:.0%} of the images.")
    say(f"\nThe results are in {folder}")
    if find_spec("matplotlib") and find_spec("jinja2"):
        write_report(folder / "mvca.zarr", folder / "report.html")
        say(f"Open the report: {(folder / 'report.html').absolute().as_uri()}")
    else:
        say('For a report, install the plot extra (in a clone: pip install ".[plot]"), then run')
        say(f"  mvca-dask report {folder / 'mvca.zarr'} -o report.html")


sweep = click.Group(
    "sweep",
    [_sweep_command(method) for method in METHODS if method.sweeps],
    help="Compare values of k, and recommend one if the data supports it.",
    epilog="Example: mvca-dask sweep kmeans scan.zarr -k 2-10 -o best.zarr",
)
COMMANDS = (
    *map(_fit_command, METHODS),
    *(apply, update, nearest, sweep, *findings.COMMANDS, convert, info, report, demo),
)
