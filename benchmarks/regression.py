"""Time our own fits under this checkout and another, in alternation.

python -m benchmarks.regression OTHER_CHECKOUT

Each checkout has a process of its own, and each figure is its least time. A fit that seems over 10%
slower gets more rounds on both sides, since one slow run is more often the machine's doing. The
matrices are in memory, and real unless their names say otherwise.
"""

import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np

from benchmarks import blas, racing, simulated, tables
from benchmarks.data import Data, parser_for, some_rows

MOST = 1.1
MOST_ROUNDS = 15
# Kinds of matrix that none of the real ones is.
SIMULATED = {
    "simulated float64": (1_000_000, 128, np.float64),
    "simulated 10,000,000×8": (10_000_000, 8, np.float32),
}
HEADER = ("Work", "The other, s", "This, s", "Ratio", "Rounds")


@dataclass(frozen=True)
class Work:
    """A fit, described so that a process can make it with whichever package it imports."""

    estimator: str
    k: int
    #: The name of a matrix that `rows_of` knows.
    rows: str
    parameters: dict[str, Any] = field(default_factory=dict)
    #: How many textbook steps to take from a given start, in place of the default fit.
    steps: int | None = None


def rows_of(data: Data, name: str) -> Any:
    if name not in SIMULATED:
        return data.real(name)
    n_rows, n_columns, dtype = SIMULATED[name]
    return data.simulated(
        name, lambda: simulated.mixtures(data.rows(n_rows), n_columns).astype(dtype)
    )


def catalogue(data: Data) -> Iterator[tuple[str, Work]]:
    """Yield fits that take about a second or more."""
    yield "MVCA(10)", Work("MVCA", 10, "gcide")
    yield "PCA(50)", Work("PCA", 50, "gcide")
    yield "KMeans(20)", Work("KMeans", 20, "gcide")
    yield "Cosine KMeans(20)", Work("KMeans", 20, "gcide", {"metric": "cosine"})
    for rows in ("gcide", "pbmc_facs"):
        yield "NMF(20)", Work("NMF", 20, rows)
        yield "KL NMF(20)", Work("NMF", 20, rows, {"beta_loss": "kullback-leibler"})
    yield "KMeans(1024)", Work("KMeans", data.clusters(1024), "minilm")
    yield "10 Lloyd steps, k=128", Work("KMeans", data.clusters(128), "minilm", steps=10)
    yield "10 FCM steps, k=16, m=1.02", Work("FuzzyCMeans", 16, "minilm", {"m": 1.02}, 10)
    yield "KMeans(100)", Work("KMeans", data.clusters(100), "fashion")
    yield "NMF(20)", Work("NMF", 20, "fashion")
    yield "20 mu steps, k=16", Work("NMF", 16, "fashion", {"solver": "mu"}, 20)
    for rows, k in zip(SIMULATED, (16, 4), strict=True):
        yield f"30 Lloyd steps, k={k}", Work("KMeans", k, rows, steps=30)
        yield f"NMF({k})", Work("NMF", k, rows)


def enter_checkout(checkout: Path) -> None:
    sys.path.insert(0, str(checkout))
    import mvca_dask

    if Path(mvca_dask.__file__).parents[1] != checkout:
        raise RuntimeError(f"The package came from {mvca_dask.__file__}, not from {checkout}.")
    dask.config.set({"mvca.progress": False})


def fit_of(data: Data, work: Work) -> Callable[[], object]:
    import mvca_dask as md

    X = rows_of(data, work.rows)
    model = getattr(md, work.estimator)(work.k, random_state=0, **work.parameters)
    if work.steps is None:
        return partial(model.fit, X)
    model.set_params(tol=0, max_iter=work.steps)
    start = some_rows(X, work.k)
    if work.estimator != "NMF":
        return partial(model.set_params(init=start).fit, X)
    model.set_params(init="custom")
    rng = np.random.default_rng(0)
    W, H = rng.random((len(X), work.k), X.dtype), rng.random(start.shape, X.dtype)
    return partial(model.fit_transform, X, W=W, H=H)


def seconds_of(data: Data, work: Work) -> float:
    fit = fit_of(data, work)
    time.sleep(racing.PAUSE_SECONDS * min(data.scale, 0.25))
    return racing.timed(lambda _: fit(), 0).seconds


def compare(sides: list[Executor], data: Data, work: Work, allowed: float) -> list[object]:
    """Take rounds for `allowed` seconds, and for up to four times that while this side is slow."""
    # A small fit loads the kernels.
    small = Data(data.folder, min(data.scale, 0.03))
    for side in sides:
        side.submit(seconds_of, small, work).result()
    least, spent = [np.inf, np.inf], 0.0
    for n_rounds in range(1, MOST_ROUNDS + 1):
        for index in (0, 1) if n_rounds % 2 else (1, 0):
            seconds = sides[index].submit(seconds_of, data, work).result()
            least[index], spent = min(least[index], seconds), spent + seconds
        ratio = least[1] / least[0]
        if spent >= allowed * (1 if ratio <= MOST else 4):
            break
    said = f"{ratio:.2f}" if ratio <= MOST else f"**{ratio:.2f}**"
    return [*(f"{seconds:.3g}" for seconds in least), said, n_rounds]


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--seconds", type=float, default=4, help="the time for each fit's rounds")
    options = parser.parse_args(arguments)
    if not (options.other / "mvca_dask").is_dir():
        parser.error(f"{options.other} holds no mvca_dask")
    data, spawn = Data(options.matrices, options.scale), multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        sides = [
            stack.enter_context(ProcessPoolExecutor(1, spawn, enter_checkout, (path.resolve(),)))
            for path in (options.other, Path(__file__).parents[1])
        ]
        entries = {
            f"{name}, {work.rows}": partial(compare, sides, data, work, options.seconds)
            for name, work in catalogue(data)
        }
        tables.measure_rows(entries, HEADER, options, "regression.md")


if __name__ == "__main__":
    blas.restart_unpinned()
    main()
