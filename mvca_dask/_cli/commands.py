"""The commands that need no choice of method: `info`, `convert`, `report` and `demo`."""

import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import mvca_dask as md
from mvca_dask._cli import flags
from mvca_dask._cli.program import Command, say, show_fit
from mvca_dask._core.errors import InputError

_output = partial(flags.output_flag, "-o", "--output")
_STORE = _output(metavar="OUT.zarr", required=True, help="The zarr store to write.")
_PAGE = _output(metavar="FILE.html", required=True, help="The page to write.")
_FOLDER = _output(
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="A new or empty folder for the results. By default, a new temporary one.",
)
_INPUT = click.Argument(["input"])
_READING = (*flags.READING, flags.FEATURES)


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
    from mvca_dask._sources.location import Location
    from mvca_dask._storage import convert as conversion

    with flags.configured(options), showing("convert", "writing the store"):
        conversion.convert(input, output, overwrite=overwrite, **flags.given(_READING, options))
    say(f"Wrote {Location.of(output)}")


@click.command(
    cls=Command, params=[click.Argument(["result"]), _PAGE, flags.OVERWRITE, flags.STORAGE_OPTIONS]
)
def report(result: str, output: str, **options: Any) -> None:
    """Write one self-contained page about a saved result."""
    from mvca_dask._report import write_report
    from mvca_dask._sources.location import Location

    write_report(result, output, **options)
    say(f"Wrote {Location.of(output)}")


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
            started = time.perf_counter()
            model.fit(matrix)
            say("")
            show_fit(model, matrix, time.perf_counter() - started)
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
