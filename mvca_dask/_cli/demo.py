"""A tour of the five methods that needs no download."""

import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import mvca_dask as md
from mvca_dask._cli import flags
from mvca_dask._cli.program import Command
from mvca_dask._core.errors import InputError

_OUTPUT = flags.output_flag(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="A new or empty folder for the results. By default, a new temporary one.",
)


@click.command(cls=Command, params=[_OUTPUT])
def demo(output: Path | None) -> None:
    """Run five methods on handwritten digits, on a local cluster."""
    from mvca_dask._cli.program import say, show_fit
    from mvca_dask._sources.location import Location

    folder = output or Path(tempfile.mkdtemp(prefix="mvca-dask-demo-"))
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty. Give the demo a new folder.")
    store = folder / "digits.zarr"
    with Location.of(store).explaining("write"):
        digits = _write_digits(store)
    say(f"Wrote scikit-learn's {len(digits):,} handwritten digits to {store}")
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
                error = md.metrics.clustering_error(digits, md.load(result).labels_)
                say(f"  Its clusters agree with the true digits on {1 - error:.0%} of the images.")
    say(f"\nThe results are in {folder}")
    if find_spec("matplotlib") and find_spec("jinja2"):
        from mvca_dask._report import write_report

        write_report(folder / "mvca.zarr", folder / "report.html")
        say(f"Open the report: {(folder / 'report.html').absolute().as_uri()}")
    else:
        say('For a report, install the plot extra (in a clone: pip install ".[plot]"), then run')
        say(f"  mvca-dask report {folder / 'mvca.zarr'} -o report.html")


def _write_digits(store: Path) -> Any:
    """Write the images, and return the digit that each shows."""
    import zarr
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = digits.images.astype("float32")
    zarr.create_array(store, data=images, chunks=(256, 8, 8), dimension_names=("image", "y", "x"))
    return digits.target
