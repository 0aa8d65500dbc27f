"""What the plots share: axes and panels, colours, legends, and checks of their arguments."""

import math
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Petroff's ten colours that colour-blind readers can tell apart (arXiv:2107.02270).
_PETROFF = "3f90da ffa90e bd1f01 94a4a2 832db6 a96b59 e76300 b9ac70 717581 92dadd"
_TEN = np.array([list(bytes.fromhex(code)) for code in _PETROFF.split()]) / 255
#: (20, 3) those ten, then each of them darker.
PALETTE: Array = np.vstack([_TEN, 0.5 * _TEN])
BLUE, ORANGE, RED, GREY = (tuple(colour) for colour in PALETTE[:4])
LIGHT_GREY = (0.82, 0.82, 0.82)
#: Text properties for names from the data, so that dollar signs are not read as mathematics.
VERBATIM: dict[str, Any] = {"parse_math": False, "usetex": False}
LONGEST_NAME = 32
MOST_PANELS = 10


class Key:
    """A colour and a name for each label. If there are too many, the rarest share a last entry."""

    def __init__(self, counts: Mapping[int, int], names: Sequence[str] | None = None) -> None:
        """`counts` is the number of rows with each label. `names[label]` is its text, if any."""
        if not counts:
            raise InputError("Every row has a missing value, so there is nothing to draw.")
        labels = np.array(sorted(counts), np.int64)
        if len(labels) > len(PALETTE):
            commonest = np.argsort([-counts[label] for label in labels], kind="stable")
            labels = np.sort(labels[commonest[: len(PALETTE) - 1]])
        self.labels = labels
        self.names = [str(label if names is None else names[label]) for label in labels]
        # A cluster keeps its colour from plot to plot, even where another is absent.
        by_number = ((labels >= 0) & (labels < len(PALETTE))).all()
        self.colours = PALETTE[labels] if by_number else PALETTE[: len(labels)]
        if n_others := len(counts) - len(labels):
            self.names.append(f"{n_others:,} others")
            self.colours = np.vstack([self.colours, LIGHT_GREY])

    def entries(self, labels: Array) -> Array:
        """Return each label's index into `names` and `colours`."""
        places = self.labels.searchsorted(labels).clip(max=len(self.labels) - 1)
        return np.where(self.labels[places] == labels, places, len(self.labels))

    def patches(self) -> list[Any]:
        from matplotlib.patches import Patch

        return [Patch(color=tuple(colour)) for colour in self.colours]


def require(library: str) -> None:
    if find_spec(library) is None:
        raise InputError(
            f"Plots and reports need {library}. Install the extra 'plot', as in "
            "pip install '.[plot]'."
        )


def one_axes(ax: "Axes | None", size: tuple[float, float] = (6.4, 4.2)) -> "Axes":
    """Return the axes given, or those of a new figure of this size in inches."""
    if ax is None:
        return _new_figure(size).add_subplot()
    if not hasattr(ax, "plot"):
        raise InputError(f"ax must be one matplotlib Axes, not a {type(ax).__name__}.")
    return ax


def panels(ax: Any, count: int, n_columns: int, size: tuple[float, float]) -> Array:
    """Return `count` axes: those in `ax`, a grid that replaces a single `ax`, or a new figure's.

    `size` is that of one panel of a new figure, in inches.
    """
    n_rows = math.ceil(count / n_columns)
    if ax is None:
        figure = _new_figure((size[0] * n_columns + 0.6, size[1] * n_rows + 0.2))
        grid: Any = figure.add_gridspec(n_rows, n_columns)
    elif np.size(ax) >= count:
        return np.array([one_axes(one) for one in np.ravel(ax)[:count]])
    elif np.ndim(ax) == 0 and one_axes(ax).get_subplotspec() is not None:
        figure, grid = ax.figure, ax.get_subplotspec().subgridspec(n_rows, n_columns)
        ax.remove()
    else:
        raise InputError(f"This plot has {count} panels, but ax holds {np.size(ax)}.")
    return np.array([figure.add_subplot(grid[index]) for index in range(count)])


def even_columns(count: int, most: int) -> int:
    """Return the width of a grid whose rows are as evenly filled as they can be."""
    return math.ceil(count / math.ceil(count / most))


def chosen(which: Iterable[int] | int | None, count: int, default: int = MOST_PANELS) -> list[int]:
    """Check `which` against `count` components, and list it. None means the first `default`."""
    if which is None:
        return list(range(min(count, default)))
    listed: list[Any] = list(which) if isinstance(which, Iterable) else [which]
    if not listed or not all(isinstance(i, Integral) and 0 <= int(i) < count for i in listed):
        raise InputError(f"which must list components from 0 to {count - 1}, not {which!r}.")
    return [int(index) for index in listed]


def fitted(model: Any, *names: str, need: str) -> Any:
    """Return the first of these attributes that the model has. `need` names them in an error."""
    kind = type(model).__name__
    if not hasattr(model, "n_passes_"):
        raise InputError(f"This plot takes a fitted model, which this {kind} is not.")
    for name in names:
        if hasattr(model, name):
            return getattr(model, name)
    raise InputError(f"A {kind} has no {need}.")


def whole_numbers(labels: Array) -> Array:
    if (labels != np.round(labels)).any():
        raise InputError("labels must be whole numbers or text, which name each row's group.")
    return labels.astype(np.int64)


def shown(name: object) -> str:
    """Return a name on one short line, with its control characters spelt out."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name))
    return text if len(text) <= LONGEST_NAME else f"{text[: LONGEST_NAME - 1]}…"


def legend(ax: "Axes", handles: Sequence[Any], names: Sequence[str], **options: Any) -> None:
    """Put a legend beside the axes, where it hides nothing."""
    options = {"bbox_to_anchor": (1, 1), "ncols": math.ceil(len(names) / 11), **options}
    # The names are set afterwards, as matplotlib would drop one that starts with an underscore.
    key = ax.legend(handles, ["name"] * len(names), loc="upper left", frameon=False, **options)
    for text, name in zip(key.get_texts(), names, strict=True):
        text.set(text=shown(name), **VERBATIM)


def whole_ticks(axis: Any) -> None:
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def _new_figure(size: tuple[float, float]) -> "Figure":
    require("matplotlib")
    from matplotlib import pyplot

    return pyplot.figure(figsize=size, layout="constrained")
