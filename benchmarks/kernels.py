"""Each method's pass on one core, as a share of what the core can do. The rows are simulated.

python -m benchmarks.kernels -o docs/benchmarks

A figure is the time of a short fit in memory, over its passes. It includes checking the values.
"""

import argparse
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
from threadpoolctl import threadpool_limits

import mvca_dask as md
from benchmarks import blas, simulated, tables
from benchmarks.simulated import K

D = 128


def fits(X: Any) -> dict[str, tuple[int, Callable[[], Any]]]:
    """Return each fit with the multiply-adds that a pass's matrix products need for a row."""
    H = np.random.default_rng(0).gamma(0.6, size=(K, D)) + 0.05
    W = np.ones((len(X), K), np.float32)

    def steps(kind: type, k: int, count: int, **options: Any) -> Callable[..., Any]:
        return partial(kind(k, tol=0, max_iter=count, **options).fit, X)

    least_squares, mu = (steps(md.NMF, K, 5, init="custom", solver=s) for s in ("auto", "mu"))
    return {
        "XᵀX, one triangle": (D * (D + 1) // 2, partial(md.MVCA(K, solver="tall").fit, X)),
        # Later steps skip most distances, and so say nothing of the kernel.
        "Lloyd's first step": (K * D, steps(md.KMeans, K, 1, init=X[:K])),
        "The same, k=128": (128 * D, steps(md.KMeans, 128, 1, init=X[:128])),
        **{
            f"FCM step, m={m}": (2 * K * D, steps(md.FuzzyCMeans, K, 5, init=X[:K], m=m))
            for m in (2, 1.3)
        },
        "NMF step, W solved exactly": (2 * K * (D + K), partial(least_squares, H=H)),
        "NMF mu step": (2 * K * (D + K), partial(mu, W=W, H=H)),
    }


def best(work: Callable[[], Any]) -> float:
    return min(timeit.repeat(work, number=1, repeat=3))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="the folder for kernels.md")
    parser.add_argument("--rows", type=int, default=500_000)
    options = parser.parse_args(arguments)
    X, square = simulated.mixtures(options.rows), np.ones((1024, 1024), np.float32)
    rows = []
    with (
        threadpool_limits(1),
        dask.config.set({"num_workers": 1, "mvca.progress": False}),
        warnings.catch_warnings(action="ignore", category=md.FitWarning),
    ):
        rate = 1024**3 / best(lambda: square @ square)
        bandwidth = X.nbytes / min(best(X.max), best(lambda: np.vdot(X, X)))
        for name, (products, fit) in fits(X).items():
            n_passes = fit().n_passes_
            each = best(fit) / n_passes / len(X)
            shares = products / each / rate, 4 * D / each / bandwidth
            rows.append([name, f"{each * 1e9:.0f}", *(f"{share:.0%}" for share in shares)])
    header = [
        "Pass",
        "ns a row",
        f"Of the GEMM rate, {2 * rate / 1e9:.0f} GFLOP/s",
        f"Of the bandwidth, {bandwidth / 1e9:.0f} GB/s",
    ]
    text = f"{tables.markdown(header, rows)}\n{tables.machine()}\n"
    tables.publish(text, options.output, "kernels.md")


if __name__ == "__main__":
    blas.restart_unpinned()
    main()
