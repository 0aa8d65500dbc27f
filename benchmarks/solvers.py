"""Whether solver="auto" chooses well, for MVCA and PCA on real counts and their transposes.

python -m benchmarks.solvers -o docs/benchmarks

Each other solver runs in a child process, and is stopped once it has taken as long as "auto" did.
"""

from functools import partial
from typing import Any

import dask

import mvca_dask as md
from benchmarks import racing, tables
from benchmarks.data import Data, parser_for
from benchmarks.racing import Fit

SOLVERS = ("tall", "wide", "krylov")
MOST = 1.5
HEADER = ("Work", "auto chose", *(f"{solver}, s" for solver in SOLVERS), "Over the best", "Aim")


def prepared(kind: type, k: int, X: Any, solver: str) -> Fit:
    """Return the fit, with its kernels loaded."""

    def fit(rows: Any, seed: int) -> Any:
        with dask.config.set({"mvca.progress": False}):
            return kind(k, solver=solver, random_state=seed).fit(rows)

    racing.timed(partial(fit, X[:200, :200]), 0)
    return partial(fit, X)


def measure(data: Data, kind: type, k: int, matrix: str, transposed: bool) -> list[str]:
    X = data.real(matrix).T.tocsr() if transposed else data.real(matrix)
    fit = prepared(kind, k, X, "auto")
    auto = min((racing.timed(fit, 0) for _ in range(2)), key=lambda done: done.seconds)
    chosen, best = auto.result.solver_, auto.seconds
    said = {chosen: f"{auto.seconds:.2f}"}
    for solver in set(SOLVERS) - {chosen}:
        try:
            seconds = racing.within(auto.seconds, partial(prepared, kind, k, X, solver))
        except md.BudgetError:
            said[solver] = "over the budget"
        else:
            said[solver] = f"over {auto.seconds:.2f}" if seconds is None else f"{seconds:.2f}"
            best = min(best, seconds or best)
    ratio = auto.seconds / best
    verdict = tables.aim(f"at most {MOST}×", ratio <= MOST)
    return [chosen, *(said[solver] for solver in SOLVERS), f"{ratio:.2f}×", verdict]


def main(arguments: list[str] | None = None) -> None:
    options = parser_for(__doc__).parse_args(arguments)
    data = Data(options.matrices, options.scale)
    entries = {
        f"{kind.__name__}({k}), {matrix}{suffix}": partial(measure, data, kind, k, matrix, turned)
        for matrix in ("gcide", "pbmc_facs", "Reuters")
        for suffix, turned in (("", False), (" transposed", True))
        for kind, k in ((md.MVCA, 10), (md.PCA, 50))
    }
    tables.measure_rows(entries, HEADER, options, "solvers.md")


if __name__ == "__main__":
    main()
