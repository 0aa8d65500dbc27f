"""How many reads a fit of fashion's store needs in a budget of 64 MB, and what they achieve.

python -m benchmarks.passes -o docs/benchmarks

Nothing here is timed. The converged objective is that of the same fit with a tolerance of 1e-6, in
memory.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import zarr
from sklearn.base import clone

import mvca_dask as md
from benchmarks import quality, racing, tables
from benchmarks.data import Data, parser_for

BUDGET = {"mvca.memory": "64MB"}
# Fits that a budget cannot hold side by side take turns, and share nothing.
SHARED_BUDGET = {"mvca.memory": "160MB"}
FUZZINESS = 1.3
HEADER = ("Work", "Passes", "Objective", "Over the converged", "Aim")


def shuffled(X: Any) -> Any:
    return np.random.default_rng(0).permutation(len(X))


def sorted_by_brightness(X: Any) -> Any:
    return np.argsort(X.sum(axis=1), kind="stable")


def objective(model: Any, X: Any) -> float:
    if isinstance(model, md.KMeans):
        return quality.inertia(X, model.cluster_centers_)
    if isinstance(model, md.FuzzyCMeans):
        return quality.fuzzy_objective(X, model.cluster_centers_, FUZZINESS)
    return quality.squared_error(X, model.transform(X), model.components_)


def fitted(model: Any, X: Any, **changes: Any) -> Any:
    fit = clone(model).set_params(**changes)
    return racing.timed(lambda seed: fit.set_params(random_state=seed).fit(X), 0).result


@cache
def converged(data: Data, model: Any) -> float:
    X = data.real("fashion")
    return objective(fitted(model, X, tol=1e-6), X)


def measure(
    data: Data, model: Any, order: Callable[[Any], Any], most: int | None, **changes: Any
) -> list[object]:
    """With `changes` the aim is an objective, and without them it is `most` passes."""
    with dask.config.set(BUDGET):
        found = fitted(model, data.store("fashion", order), **changes)
    reached = objective(found, data.real("fashion"))
    excess = reached / converged(data, model) - 1
    if changes:
        aim = tables.aim("within 1%", excess <= 0.01)
    else:
        aim = tables.aim(f"at most {most} passes", found.n_passes_ <= most) if most else ""
    return [found.n_passes_, f"{reached:.6g}", f"{excess:+.2%}", aim]


def shared_reads(data: Data, models: list[Any]) -> list[object]:
    X, store = data.real("fashion"), data.store("fashion", shuffled)
    models = [clone(model).set_params(random_state=0) for model in models]
    with dask.config.set(SHARED_BUDGET):
        alone = [reads(store, lambda rows, one=one: [clone(one).fit(rows)]) for one in models]
        count, together = reads(store, partial(md.fit_many, models))
    counts = [count for count, _ in alone]
    change = max(
        abs(objective(shared, X) / objective(single, X) - 1)
        for shared, (_, (single,)) in zip(together[1:], alone[1:], strict=True)
    )
    said = f"{count:g}; alone {', '.join(f'{one:g}' for one in counts)}"
    aim = tables.aim(f"at most {max(counts) + 1:g} passes", count <= max(counts) + 1)
    return [said, f"within {change:.1g} of each alone", "", aim]


def reads(store: Path, fit: Callable[[Any], Any]) -> tuple[float, Any]:
    """Count the rows that a fit takes from a store, in passes, with no help from the fit."""
    array, taken = zarr.open_array(store), []

    def counted(block: Any) -> Any:
        taken.append(len(block))
        return block

    rows = da.from_zarr(array)
    result = fit(rows.map_blocks(counted, meta=np.empty((0, 0), array.dtype)))
    return round(sum(taken) / array.shape[0], 1), result


def main(arguments: list[str] | None = None) -> None:
    options = parser_for(__doc__).parse_args(arguments)
    data = Data(options.matrices, options.scale)
    kmeans, nmf = md.KMeans(data.clusters(100)), md.NMF(16)
    methods = {
        "KMeans(100)": (kmeans, 8),
        "FuzzyCMeans(16, m=1.3)": (md.FuzzyCMeans(16, m=FUZZINESS), None),
        "NMF(16)": (nmf, 4),
    }
    entries = {}
    for name, (model, most) in methods.items():
        for order in (shuffled, sorted_by_brightness):
            row = partial(measure, data, model, order, most)
            rows = order.__name__.replace("_", " ")
            entries[f"{name}, max_passes=3, {rows}"] = partial(row, max_passes=3)
            entries[f"{name}, default, {rows}"] = row
    entries["fit_many of PCA(50), KMeans(100) and NMF(16), in 160 MB"] = partial(
        shared_reads, data, [md.PCA(50), kmeans, nmf]
    )
    tables.measure_rows(entries, HEADER, options, "passes.md")


if __name__ == "__main__":
    main()
