"""A lazy matrix that remembers the shape and labels of its source."""

import html
from dataclasses import replace
from numbers import Integral, Real
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from mvca_dask._core.block import Array, resolution_of, standard_divisors
from mvca_dask._core.errors import InputError
from mvca_dask._core.source import Source
from mvca_dask._engine.dataset import MAIN, Dataset, Rule
from mvca_dask._engine.mapping import map_rows
from mvca_dask._matrix import statistics
from mvca_dask._matrix.axes import Axes, unflatten, unflatten_lazily
from mvca_dask._matrix.matching import check_aligned, chosen_places
from mvca_dask._matrix.origin import File, Origin, open_variable
from mvca_dask._matrix.recipe import Recipe, blood_by_frame
from mvca_dask._matrix.steps import Choice, Preparation, Scaling, Standardizing, Step, followed_by
from mvca_dask._sources.stack import picked_rows

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_NAMES_SHOWN = 6


class Matrix:
    """A source seen as rows and columns, which are read only when they are needed.

    :func:`open_matrix` makes one, and every estimator takes one. Each step returns a new matrix.
    A step that learns reads the rows at once, and a model repeats it on new data unchanged.

    ``M[rows, columns]`` chooses by slice, position, flag or name, and reads nothing.
    """

    def __init__(self, source: Source, samples: Axes, recipe: Recipe, origin: Origin) -> None:
        self._samples = samples
        self._recipe = recipe
        self._origin = origin
        columns, kinds = recipe.raw.keep, set(map(type, recipe.steps))
        self._dataset = Dataset(
            source,
            keep=samples.keep,
            columns=None if columns is None else np.flatnonzero(columns),
            prepare=Preparation(recipe.steps) if recipe.steps else None,
            address=origin.address,
            n_prepared=recipe.features.n_kept if Choice in kinds else None,
            fills=source.sparse and Standardizing in kinds,
        )
        # What a pass has shown, so that the next step need not make another.
        self._column_stats: statistics.ColumnStats | None = None
        self._row_stats: dict[str, Array] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns, without those that are left out."""
        return self._dataset.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision in which rows are used: float32 or float64."""
        return self._dataset.dtype

    @property
    def feature_names(self) -> Array | None:
        """The name of each column, or None if the source gives none."""
        return self._recipe.features.names

    @property
    def row_names(self) -> Array | None:
        """The name of each row, or None if the source gives none."""
        return self._samples.names

    @property
    def frame_times(self) -> Array | None:
        """When each column's frame starts, in seconds, if a BIDS sidecar says."""
        return self._recipe.features.labels("frame_start")

    @property
    def frame_durations(self) -> Array | None:
        """How long each column's frame lasts, in seconds, if a BIDS sidecar says."""
        return self._recipe.features.labels("frame_duration")

    @property
    def affine(self) -> Array | None:
        """The 4×4 map from an image's voxels to space, or None if the source is no image."""
        geometry = self._origin.geometry
        return None if geometry is None else np.array(geometry["affine"])

    @property
    def parts(self) -> "pd.DataFrame":
        """Each ``source`` of the rows, and the rows at which it has its ``start`` and ``stop``."""
        import pandas as pd

        files = files_of(self)
        edges = np.cumsum([0, *(file.samples.n_kept for file in files)])
        names = [file.name for file in files]
        return pd.DataFrame({"source": names, "start": edges[:-1], "stop": edges[1:]})

    def sampled_blood(self, path: Any) -> Array:
        """Return the mean of a BIDS file's whole-blood samples in each frame, or else NaN.

        If the sidecars of the scan and of the file both declare `Units`, it is in the matrix's.
        """
        return blood_by_frame(path, self._recipe, self._origin.description)

    def __getitem__(self, key: Any) -> "Matrix":
        rows, *columns = key if isinstance(key, tuple) and key else (key,)
        if len(columns) > 1:
            raise InputError("A Matrix has two axes: choose with M[rows, columns].")
        matrix = self
        if (places := _places(rows, self._samples, "rows")) is not None:
            matrix = matrix._with_rows(places)
        if (
            columns
            and (places := _places(columns[0], self._recipe.features, "columns")) is not None
        ):
            matrix = matrix._with_columns(places)
        return matrix

    # Otherwise NumPy and Python would walk through the rows, one matrix each.
    __iter__ = None

    def normalize(self, norm: str, total: float | str = 1.0) -> "Matrix":
        """Scale each row's "l1" or "l2" norm to `total`. "median" is that of the rows not zero."""
        if norm not in ("l1", "l2"):
            raise InputError(f"norm must be 'l1' or 'l2', not {norm!r}.")
        if total == "median":
            norms = self._rows()[norm]
            total = float(np.median(norms[norms > 0])) if norms.any() else 1.0
        if not isinstance(total, Real):
            raise InputError(f"total must be a positive number or 'median', not {total!r}.")
        return self._then(Scaling(normalize=norm, row_total=float(total)))

    def log1p(self) -> "Matrix":
        """Take log(1 + x) of every value."""
        return self._then(Scaling(log1p=True))

    def tfidf(self) -> "Matrix":
        """Weigh counts as scikit-learn's ``TfidfTransformer()`` does."""
        rarity = np.log((1 + self.shape[0]) / (1 + self._columns().nonzero)) + 1
        return self._then(Scaling(rarity, "l2"))

    def highly_variable(self, n_top: int) -> "Matrix":
        """Keep the logged columns that scanpy's ``highly_variable_genes(flavor="seurat")`` does."""
        if not isinstance(n_top, Integral) or n_top < 1:
            raise InputError(f"n_top must be a whole number of at least 1, not {n_top!r}.")
        self._column_stats, unlogged = statistics.column_stats(self._dataset, unlogged=True)
        return self._with_columns(statistics.most_variable(unlogged, int(n_top)))

    def standardize(self, max_value: float | None = None) -> "Matrix":
        """Give each column mean 0 and variance 1, and clip to ±`max_value`, as scanpy's ``scale``.

        A column that is constant but for rounding stays constant.
        Sparse rows stay sparse for PCA. For other methods each block is made dense as it is read.
        """
        if max_value is not None and not (isinstance(max_value, Real) and 0 < max_value < np.inf):
            raise InputError(f"max_value must be a positive number, not {max_value!r}.")
        stats = self._columns()
        deviation = standard_divisors(stats.mean, stats.var, resolution(self))
        return self._then(Standardizing(stats.mean, deviation, max_value and float(max_value)))

    def column_stats(self) -> "pd.DataFrame":
        """Return each column's ``count``, ``nonzero``, ``mean``, ``var``, ``min`` and ``max``.

        NaN is left out, and the variance's divisor is the count less 1.
        """
        import pandas as pd

        return pd.DataFrame(self._columns().table(), self.feature_names)

    def row_stats(self) -> "pd.DataFrame":
        """Return each row's ``nonzero``, ``sum``, and ``l1`` and ``l2`` norms, all in memory."""
        import pandas as pd

        return pd.DataFrame(self._rows())

    def to_dask(self) -> da.Array:
        """Return the prepared values, lazily. Sparse rows come as SciPy's CSR arrays."""
        dataset = replace(self._dataset, rules={MAIN: Rule(missing=True)})
        sparse = self._dataset.sparse
        return map_rows(dataset, attrgetter("rows"), self.shape[1], self.dtype, sparse=sparse)

    def _columns(self) -> statistics.ColumnStats:
        if self._column_stats is None or self._dataset.in_memory:  # Then it may have changed.
            (self._column_stats,) = statistics.column_stats(self._dataset)
        return self._column_stats

    def _rows(self) -> dict[str, Array]:
        if self._row_stats is None or self._dataset.in_memory:
            self._row_stats = statistics.row_stats(self._dataset)
        return self._row_stats

    def _then(self, step: Step) -> "Matrix":
        return revised(self, steps=followed_by(self._recipe.steps, step), by_name=True)

    def _with_columns(self, places: Array) -> "Matrix":
        if len(np.unique(places)) < len(places):
            raise InputError("A column can be chosen only once.")
        if self._recipe.steps or (np.diff(places) < 0).any():
            matrix = self._then(Choice(places))
        else:
            matrix = revised(self, raw=self._recipe.raw.chosen(places), by_name=True)
        matrix._column_stats = self._column_stats and self._column_stats[places]
        return matrix

    def _with_rows(self, places: Array) -> "Matrix":
        samples = self._samples
        if (np.diff(places) > 0).all():
            matrix = revised(self, samples.chosen(places))
        else:
            index = places if samples.keep is None else np.flatnonzero(samples.keep)[places]
            source = picked_rows(self._dataset.source, index)
            origin = Origin(self._origin.description, self._origin.locations)
            matrix = Matrix(source, samples.taken(index), self._recipe, origin)
        matrix._row_stats = self._row_stats and {n: v[places] for n, v in self._row_stats.items()}
        return matrix

    def unflatten(self, rows: Any) -> "xr.DataArray":
        """Fold per-row results back into the source's shape.

        Parameters
        ----------
        rows : array of shape (n_rows,) or (n_rows, k)
            Scores, labels or memberships. A dask array stays lazy.

        Returns
        -------
        xarray.DataArray
            It has the source's row axes and their coordinates, then ``component``. Rows that
            were left out hold NaN, or -1 in an array of integers.
        """
        lazy = isinstance(rows, da.Array)
        rows = rows if lazy else np.asarray(rows)
        if rows.ndim not in (1, 2) or rows.shape[0] != self.shape[0]:
            raise InputError(
                f"unflatten needs a result for each of the {self.shape[0]} rows, "
                f"not an array of shape {rows.shape}."
            )
        folded = unflatten_lazily(rows, self._samples) if lazy else unflatten(rows, self._samples)
        return labelled(folded, self._samples, after=("component",) * (rows.ndim - 1))

    def unflatten_features(self, components: Any) -> "xr.DataArray":
        """Fold components or centres back into the source's shape.

        Parameters
        ----------
        components : array of shape (n_columns,) or (k, n_columns)

        Returns
        -------
        xarray.DataArray
            It has ``component``, then the source's feature axes and their coordinates. Columns
            that were left out hold NaN.
        """
        values = np.asarray(components)
        if values.ndim not in (1, 2) or values.shape[-1] != self.shape[1]:
            raise InputError(
                f"unflatten_features needs a value for each of the {self.shape[1]} columns, "
                f"not an array of shape {values.shape}."
            )
        features = self._recipe.features
        folded = unflatten(values, features, values.ndim - 1)
        return labelled(folded, features, before=("component",) * (values.ndim - 1))

    def __repr__(self) -> str:
        title, facts = self._summary()
        return "\n".join([title, *(f"  {name + ':':8} {text}" for name, text in facts.items())])

    def _repr_html_(self) -> str:
        title, facts = self._summary()
        cell = ' style="text-align: left"'
        rows = "".join(
            f"<tr><th{cell}>{name}</th><td{cell}>{html.escape(text)}</td></tr>"
            for name, text in facts.items()
        )
        return f"<div><strong>{html.escape(title)}</strong><table>{rows}</table></div>"

    def _summary(self) -> tuple[str, dict[str, str]]:
        """Return a title and some facts, none of which takes a read."""
        n_rows, n_columns = self.shape
        kind = f"sparse {self.dtype}" if self._dataset.source.sparse else self.dtype
        facts = {
            "source": self._origin.description,
            "rows": _axes_text(self._samples),
            "columns": _axes_text(self._recipe.features),
        }
        if (names := self.feature_names) is not None:
            shown = [repr(str(name)[:40]) for name in names[:_NAMES_SHOWN]]
            facts["names"] = ", ".join(shown + ["..."] * (len(names) > _NAMES_SHOWN))
        if self._recipe.steps:
            facts["steps"] = self._recipe.words
        return f"Matrix of {n_rows:,} × {n_columns:,} {kind}", facts


# Matrix is public, so what only the package needs of one is reached through these.


def resolution(matrix: Matrix) -> float:
    """Return the relative rounding of its values."""
    return resolution_of(matrix.dtype, matrix._dataset.source.dtype)


def files_of(matrix: Matrix) -> list[File]:
    """Return the sources of the rows, each with the mask that its rows have now."""
    origin, keep = matrix._origin, matrix._samples.keep
    if not origin.files:
        name = str(origin.locations[0]) if origin.address else origin.description
        return [File(name, matrix._samples, origin.geometry)]
    if keep is None:
        return list(origin.files)
    masks = np.split(keep, np.cumsum([file.samples.size for file in origin.files]))
    pairs = zip(origin.files, masks, strict=False)
    return [replace(file, samples=replace(file.samples, keep=mask)) for file, mask in pairs]


def unshifted(matrix: Matrix) -> tuple[Dataset, Array | float]:
    """Return the rows less an offset, and that offset. Standardized rows then stay sparse."""
    selection, steps = matrix._dataset, matrix._recipe.steps
    filling = [step for step in steps if isinstance(step, Standardizing)]
    if not selection.fills or filling != [steps[-1]]:
        return selection, 0.0
    return replace(selection, prepare=Preparation(steps, True), fills=False), filling[0].offset


def _places(key: Any, axes: Axes, side: str) -> Array | None:
    """Return None for all. Flags that have labels must have them in the matrix's order."""
    if key is Ellipsis or (isinstance(key, slice) and key == slice(None)):
        return None
    places = chosen_places(key, axes, side)
    if (hasattr(key, "axes") or hasattr(key, "dims")) and key.dtype.kind == "b":
        check_aligned(axes.kept(), Axes.of(open_variable(key)[0], [0]), f"The choice of {side}")
    return places


def revised(matrix: Matrix, samples: Axes | None = None, **changes: Any) -> Matrix:
    """Return the same source with other rows, or with changes to its recipe."""
    recipe = replace(matrix._recipe, **changes)
    return Matrix(matrix._dataset.source, samples or matrix._samples, recipe, matrix._origin)


def _axes_text(axes: Axes) -> str:
    sizes = " × ".join(f"{dim} ({size:,})" for dim, size in zip(axes.dims, axes.shape, strict=True))
    return sizes if axes.keep is None else f"{sizes}, with {axes.size - axes.n_kept:,} left out"


def labelled(
    values: Any, axes: Axes, *, before: tuple[str, ...] = (), after: tuple[str, ...] = ()
) -> "xr.DataArray":
    """Label folded values with the coordinates of their axes."""
    import xarray as xr

    axes = axes.loaded().renamed(axes.avoiding((*before, *after)))
    encoded = {name: (c.dims, c.values, dict(c.attrs)) for name, c in axes.coordinates.items()}
    coordinates = xr.decode_cf(xr.Dataset(coords=encoded), decode_timedelta=False).coords
    array = xr.DataArray(values, coordinates, (*before, *axes.dims, *after))
    array.name = None  # Otherwise a lazy array is named after its tasks.
    return array
