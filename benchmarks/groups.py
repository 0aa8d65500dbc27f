"""What statistics by group, markers and regression cost beside plain column statistics.

python -m benchmarks.groups -o docs/benchmarks

The cells are the simulated atlas of benchmarks.atlas, with all its genes. Labels and scores are
random. Each time is the better of two.
"""

import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

import mvca_dask as md
from benchmarks import atlas, blas, tables
from benchmarks.data import Data, parser_for

HEADER = ("Work", "Seconds", "column_stats(), s", "Ratio")
ROUNDS, N_SCORES = 2, 12


@cache
def seconds(folder: Path, logged: bool, work: Callable[[md.Matrix], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        # A matrix keeps its statistics, so each round opens another.
        cells = md.open_matrix(folder, join="inner", log1p=logged)
        start = time.perf_counter()
        work(cells)
        times.append(time.perf_counter() - start)
    return min(times)


def measure(
    data: Data, n_cells: int, logged: bool, work: Callable[[md.Matrix], object]
) -> list[object]:
    folder = atlas.folder_of(data, n_cells)
    plain, own = (seconds(folder, logged, one) for one in (md.Matrix.column_stats, work))
    return [f"{own:.1f}", f"{plain:.1f}", f"{own / plain:.2f}"]


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cells", type=int, default=500_000)
    options = parser.parse_args(arguments)
    rng, n_cells = np.random.default_rng(0), options.cells
    row, rows = partial(measure, Data(options.matrices, options.scale), n_cells), {}
    for n_groups in (10, 100, 1000):
        work = partial(md.Matrix.column_stats, by=rng.integers(n_groups, size=n_cells))
        rows[f"column_stats(by=), {n_groups:,} groups"] = partial(row, False, work)
    markers = partial(md.Matrix.markers, by=rng.integers(20, size=n_cells))
    rows["markers of logs, 20 groups"] = partial(row, True, markers)
    regress = partial(md.Matrix.regress, scores=rng.random((n_cells, N_SCORES), np.float32))
    rows[f"regress, {N_SCORES} scores"] = partial(row, False, regress)
    tables.measure_rows(rows, HEADER, options, "groups.md")


if __name__ == "__main__":
    blas.restart_unpinned()
    main()
