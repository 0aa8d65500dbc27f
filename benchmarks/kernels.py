"""Each method's work on one block and one core, as a share of what the core can do.

python -m benchmarks.kernels -o docs/benchmarks
"""

import argparse
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import simulated, tables
from benchmarks.simulated import K
from mvca_dask._core.block import Block
from mvca_dask._engine.checks import Rule, checked
from mvca_dask._methods.cluster.fcm import FuzzyMethod
from mvca_dask._methods.cluster.kmeans import KMeansMethod
from mvca_dask._methods.nmf.alternating import Alternating
from mvca_dask._methods.nmf.objective import Objective
from mvca_dask._methods.spectral.moments import full_moments

D = 128
FLOAT32 = np.dtype(np.float32)


def kernels(X: Any) -> dict[str, tuple[int, Callable[[], Any]]]:
    """Return each kernel with the multiply-adds that its matrix products need for a row."""
    block = Block(X)
    many = X[:128].astype(np.float64)
    few = {"centres": many[:K]}
    H = np.random.default_rng(0).gamma(0.6, size=(K, D)) + 0.05
    nmf = Alternating(Objective(False, None, (0, 0), (0, 0), False, False, FLOAT32), K)
    W, stepped = np.ones((2, len(X), K), np.float32)
    lloyd = KMeansMethod(K, "random")
    return {
        "Checking the values": (0, lambda: checked(X, "X", Rule(), lambda *place: place)),
        "XᵀX, one triangle": (D * (D + 1) // 2, lambda: full_moments(K, block)),
        "Lloyd step, no bounds yet": (K * D, lambda: lloyd.summarise(few, block)),
        "The same, k=128": (128 * D, lambda: lloyd.summarise({"centres": many}, block)),
        **{
            f"FCM step, m={m}": (
                2 * K * D,
                lambda m=m: FuzzyMethod(K, "random", FLOAT32, m).summarise(few, block),
            )
            for m in (2, 1.3)
        },
        "NMF step, W solved exactly": (2 * K * (D + K), lambda: nmf.sweep_rows(H, block, None)),
        "NMF mu step": (2 * K * (D + K), lambda: nmf.sweep_rows(H, block, None, W, stepped)),
    }


def best(work: Callable[[], Any]) -> float:
    return min(timeit.repeat(work, number=1, repeat=5))


def main(arguments: list[str] | None = None) -> list[list[str]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, help="the folder for kernels.md")
    parser.add_argument("--rows", type=int, default=500_000)
    options = parser.parse_args(arguments)
    X, square = simulated.mixtures(options.rows), np.ones((1024, 1024), np.float32)
    rows = []
    with threadpool_limits(1):
        rate = 1024**3 / best(lambda: square @ square)
        bandwidth = X.nbytes / min(best(X.max), best(lambda: np.vdot(X, X)))
        for name, (products, work) in kernels(X).items():
            each = best(work) / len(X)
            shares = f"{products / each / rate:.0%}", f"{4 * D / each / bandwidth:.0%}"
            rows.append([name, f"{each * 1e9:.0f}", shares[0] if products else "", shares[1]])
    header = [
        "Kernel",
        "ns a row",
        f"Of the GEMM rate, {2 * rate / 1e9:.0f} GFLOP/s",
        f"Of the bandwidth, {bandwidth / 1e9:.0f} GB/s",
    ]
    tables.publish(tables.markdown(header, rows), options.output, "kernels.md")
    return rows


if __name__ == "__main__":
    main()
