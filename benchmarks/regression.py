"""Time our own fits under this checkout and another, in alternation.

python -m benchmarks.regression OTHER_CHECKOUT

Each checkout has a process of its own, and each figure is its least time. A fit that seems over 5%
slower gets more rounds on both sides, since one slow run is more often the machine's doing. The
matrices are simulated, but for MNIST and Samson.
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

from benchmarks import racing, simulated, tables
from benchmarks.data import Data, parser_for, some_rows
from benchmarks.simulated import K

MOST = 1.05
MOST_ROUNDS = 15
HEADER = ("Work", "The other, s", "This, s", "Ratio", "Rounds", "Aim")


@dataclass(frozen=True)
class Work:
    """A fit, described so that a process can make it with whichever package it imports."""

    estimator: str
    k: int
    #: The name of a matrix or store that `rows_of` knows.
    rows: str
    parameters: dict[str, Any] = field(default_factory=dict)
    #: How many textbook steps to take from a given start, in place of the default fit.
    steps: int | None = None
    column_weights: bool = False


def rows_of(data: Data, name: str) -> Any:
    def mixtures(n_rows: int, n_columns: int, dtype: type = np.float32) -> Any:
        shape = data.rows(n_rows), n_columns
        return data.simulated(name, lambda: simulated.mixtures(*shape).astype(dtype))

    side = data.rows(2000)
    return {
        "mixtures": lambda: mixtures(1_000_000, 128),
        "float64": lambda: mixtures(1_000_000, 128, np.float64),
        "10,000,000×8": lambda: mixtures(10_000_000, 8),
        "100,000×2,000": lambda: mixtures(100_000, side),
        "sparse 1,000,000×100,000": data.topics,
        "sparse 200,000×2,000": lambda: data.simulated(
            name, lambda: simulated.cells(data.rows(200_000), side)
        ),
        "stored": lambda: data.mixture_store(1_000_000, simulated.CHUNK_ROWS),
        "10× the budget": lambda: data.mixture_store(5_000_000, 16_384),
    }.get(name, lambda: data.real(name))()


def catalogue() -> Iterator[tuple[str, Work]]:
    for rows in ("mixtures", "stored"):
        yield "MVCA", Work("MVCA", K, rows)
        yield "PCA", Work("PCA", K, rows)
        yield "30 Lloyd steps", Work("KMeans", K, rows, steps=30)
    yield "30 Lloyd steps, k=128", Work("KMeans", 128, "mixtures", steps=30)
    yield "Default k-means", Work("KMeans", K, "mixtures")
    yield "k-means, tol=1e-9", Work("KMeans", K, "mixtures", {"tol": 1e-9})
    for m in (2, 1.3):
        yield f"10 FCM steps, m={m}", Work("FuzzyCMeans", K, "mixtures", {"m": m}, 10)
    yield "Default NMF", Work("NMF", K, "mixtures")
    yield "20 mu steps", Work("NMF", K, "mixtures", {"solver": "mu"}, 20)
    yield "NMF with column weights", Work("NMF", K, "mixtures", steps=5, column_weights=True)
    for estimator in ("MVCA", "KMeans", "NMF"):
        yield f"Default {estimator}", Work(estimator, K, "10× the budget")
    yield "Default FCM", Work("FuzzyCMeans", K, "10× the budget", {"m": 1.3})
    shapes = {
        "float64": (K, 30),
        "10,000,000×8": (4, 30),
        "100,000×2,000": (K, 30),
        "sparse 1,000,000×100,000": (K, 15),
        "MNIST": (10, 30),
        "Samson": (3, 12),
    }
    for rows, (k, steps) in shapes.items():
        yield "PCA", Work("PCA", k, rows)
        yield f"{steps} Lloyd steps", Work("KMeans", k, rows, steps=steps)
        if "sparse" not in rows:
            yield "10 FCM steps", Work("FuzzyCMeans", k, rows, {"m": 1.3}, 10)
        yield "Default NMF", Work("NMF", k, rows)
    yield "PCA, k=50", Work("PCA", 50, "sparse 200,000×2,000")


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
    start = some_rows(rows_of(data, "mixtures") if work.rows == "stored" else X, work.k)
    if work.estimator != "NMF":
        return partial(model.set_params(init=start).fit, X)
    model.set_params(init="custom")
    if work.column_weights:
        return partial(model.fit, X, H=start, feature_weight=np.linspace(0.5, 2, X.shape[1]))
    rng = np.random.default_rng(0)
    W, H = rng.random((len(X), work.k), X.dtype), rng.random(start.shape, X.dtype)
    return partial(model.fit_transform, X, W=W, H=H)


def seconds_of(data: Data, work: Work) -> float:
    fit = fit_of(data, work)
    memory = max(256e6 * data.scale, 64e6) if work.rows == "10× the budget" else None
    time.sleep(racing.PAUSE_SECONDS * min(data.scale, 0.25))
    with dask.config.set({"mvca.memory": memory}):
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
    aim = tables.aim(f"at most {MOST}", ratio <= MOST)
    return [*(f"{seconds:.3g}" for seconds in least), f"{ratio:.2f}", n_rounds, aim]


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
            for name, work in catalogue()
        }
        tables.measure_rows(entries, HEADER, options, "regression.md")


if __name__ == "__main__":
    main()
