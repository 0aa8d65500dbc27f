"""Plots of how a fit went: its spectrum, its convergence, and a sweep of k."""

from typing import TYPE_CHECKING, Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._estimators import parameters
from mvca_dask.plot import _canvas as canvas
from mvca_dask.plot._canvas import BLUE, GREY, ORANGE, RED

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: A spectrum shows at least so many eigenvalues, and numbers at most so many chosen ones.
FEWEST_RANKS, MOST_NUMBERED = 20, 12
#: Its logarithmic axis ends at this fraction of the smallest chosen value.
DEPTH = 1e-3
_CRITERIA = {
    "within_variance": "within-cluster variance",
    "xie_beni": "Xie–Beni index",
    "held_out_error": "error on held-out entries",
    "retained": "share retained",
}


def spectrum(model: Any, *, n_ranks: int | None = None, ax: "Axes | None" = None) -> "Axes":
    """Draw the eigenvalues beside the values by which the axes were chosen.

    For MVCA and kernel ECA both are relative to their largest, on a logarithmic scale, and each
    chosen axis bears its component's number. For PCA it draws each component's share of the
    variance, and their running total. `n_ranks` is how many eigenvalues to draw: by default,
    enough to pass every chosen one.
    """
    values = canvas.fitted(model, "spectrum_", "explained_variance_ratio_", need="spectrum")
    if n_ranks is not None:
        parameters.count("n_ranks", n_ranks)
    ax = canvas.one_axes(ax)
    if values.ndim == 1:
        shares = values[:n_ranks]
        every = np.arange(len(shares))
        ax.bar(every, shares, width=0.7, color=ORANGE, label="each component")
        ax.plot(every, np.cumsum(shares), ".-", color=BLUE, label="running total")
        ax.set(xlabel="component", ylabel="share of the variance", ylim=(0, 1.03))
    else:
        ranks = model.eigenvalue_ranks_
        name = "entropy value" if hasattr(model, "entropy_values_") else "mean vector value"
        relative = values / np.where(values.max(axis=0) > 0, values.max(axis=0), 1)
        count = n_ranks or max(FEWEST_RANKS, int(1.25 * ranks.max()))
        _draw_choice(ax, relative[:count], ranks, name)
    canvas.whole_ticks(ax.xaxis)
    # A tight legend is no wider than a panel of half a page.
    tight: dict[str, Any] = {"handlelength": 1.2, "handletextpad": 0.4, "columnspacing": 1}
    above: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}
    ax.legend(ncols=3, frameon=False, fontsize="small", **above, **tight)
    return ax


def convergence(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a fitted KMeans, FuzzyCMeans or NMF's objective after each iteration on all rows."""
    history = canvas.fitted(model, "history_", need="history of an objective")
    ax = _draw_curve(ax, np.arange(1, len(history) + 1), history)
    ending = "Converged" if model.converged_ else "Stopped without converging"
    iterations = "1 iteration" if len(history) == 1 else f"{len(history):,} iterations"
    ax.set(title=f"{ending} after {iterations}", xlabel="iteration over all the rows")
    ax.set_ylabel("inertia" if hasattr(model, "inertia_") else "objective")
    return ax


def sweep(result: Any, ax: "Axes | None" = None) -> "Axes":
    """Draw a SweepResult's criterion against k, with the best k marked if there is one."""
    if not hasattr(result, "criterion"):
        raise InputError(f"This plot takes what sweep returns, not a {type(result).__name__}.")
    values = result.table[result.criterion]
    ax = _draw_curve(ax, values.index, values.to_numpy())
    if (best := result.best_k) is None:
        ax.set_title("No k stands out")
    else:
        ax.plot(best, values[best], "o", c=RED, ms=13, mfc="none", mew=2, label=f"best k = {best}")
        ax.legend(borderpad=0.7)  # The frame keeps the legend's ring from looking like data.
    what = "clusters" if result.criterion in ("within_variance", "xie_beni") else "components"
    ax.set(xlabel=f"number of {what}, k", ylabel=_CRITERIA[result.criterion])
    return ax


def _draw_curve(ax: "Axes | None", x: Array, y: Array) -> "Axes":
    """Draw y against whole numbers, on a logarithmic scale if it spans a factor of 100."""
    ax = canvas.one_axes(ax)
    ax.plot(x, y, color=BLUE, marker="o" if len(y) <= 50 else "", markersize=4)
    finite = y[np.isfinite(y)]
    if finite.size and finite.max() > 100 * finite.min() > 0:
        ax.set_yscale("log")
    else:
        ax.ticklabel_format(axis="y", useOffset=False)
    canvas.whole_ticks(ax.xaxis)
    return ax


def _draw_choice(ax: "Axes", relative: Array, ranks: Array, name: str) -> None:
    """Draw column 0 of `relative` as a line and column 1 as bars. `ranks` count from 1."""
    eigenvalues, values = relative.T
    every = np.arange(1, len(relative) + 1)
    kept = np.isin(every, ranks)
    least = min(values[kept].min(initial=1), eigenvalues[kept].min(initial=1))
    floor = max(DEPTH * least, relative[relative > 0].min(initial=1) / 3, 1e-16)
    ax.plot(every, eigenvalues, ".-", color=BLUE, label="eigenvalue")
    for drawn, colour, label in ((~kept, GREY, name), (kept, ORANGE, "chosen")):
        ax.bar(every[drawn], values[drawn], width=0.7, color=colour, label=label)
    for component, rank in enumerate(ranks[:MOST_NUMBERED]):
        if rank <= len(values):
            foot = ax.get_xaxis_transform()
            ax.text(rank, 0.02, str(component), transform=foot, ha="center", fontsize="small")
    ax.set_ylim(floor, 2)
    ax.set(yscale="log", xlabel="rank of the eigenvalue", ylabel="relative to the largest")
    ax.set_xlim(0.3, len(every) + 0.7)
