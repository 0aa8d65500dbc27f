"""What statistics by group, markers and regression cost beside plain column statistics.

python -m benchmarks.groups -o docs/benchmarks

The cells are the simulated atlas of benchmarks.atlas, with all its genes. Labels and scores are
random. Each time is the best of three, taken in turn with those of the plain statistics.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

import mvca_dask as md
from benchmarks import atlas, blas, tables
from benchmarks.data import Data, parser_for

HEADER = ("Work", "Seconds", "column_stats(), s", "Ratio")
ROUNDS, N_SCORES = 3, 12


def measure(
    data: Data, n_cells: int, logged: bool, work: Callable[[md.Matrix], object]
) -> list[object]:
    folder = atlas.folder_of(data, n_cells)

    def seconds(one: Callable[[md.Matrix], object]) -> float:
        # A matrix keeps its statistics, so each run opens another.
        cells = md.open_matrix(folder, join="inner", log1p=logged)
        start = time.perf_counter()
        one(cells)
        return time.perf_counter() - start

    rounds = [(seconds(md.Matrix.column_stats), seconds(work)) for _ in range(ROUNDS)]
    plain, own = np.min(rounds, axis=0)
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
