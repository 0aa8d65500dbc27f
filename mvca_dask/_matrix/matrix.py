"""A lazy matrix that remembers the shape and labels of its source."""

import html
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._core.source import Selection, Source
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.origin import Origin
from mvca_dask._matrix.recipe import Recipe
from mvca_dask._matrix.unflattening import unflatten, unflatten_lazily

if TYPE_CHECKING:
    import xarray as xr

_NAMES_SHOWN = 6


class Matrix:
    """A source seen as rows and columns, which are read only when they are needed.

    :func:`open_matrix` makes one, and every estimator takes one.
    """

    def __init__(self, source: Source, samples: Axes, recipe: Recipe, origin: Origin) -> None:
        self._samples = samples
        self._recipe = recipe
        self._origin = origin
        columns = recipe.features.keep
        self._selection = Selection(
            source,
            keep=samples.keep,
            columns=None if columns is None else np.flatnonzero(columns),
            prepare=recipe.scaling if recipe.scaling.changes_values else None,
            address=origin.address,
        )

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns, without those that are left out."""
        return self._selection.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The precision in which rows are used: float32 or float64."""
        return self._selection.dtype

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
        kind = f"sparse {self.dtype}" if self._selection.source.sparse else self.dtype
        facts = {
            "source": self._origin.description,
            "rows": _axes_text(self._samples),
            "columns": _axes_text(self._recipe.features),
        }
        if (names := self.feature_names) is not None:
            shown = [repr(str(name)[:40]) for name in names[:_NAMES_SHOWN]]
            facts["names"] = ", ".join(shown + ["..."] * (len(names) > _NAMES_SHOWN))
        if steps := self._recipe.scaling.steps:
            facts["steps"] = ", then ".join(steps)
        return f"Matrix of {n_rows:,} × {n_columns:,} {kind}", facts


# Matrix is public, so what only the package needs of one is reached through these.


def selection_of(matrix: Matrix) -> Selection:
    return matrix._selection


def samples_of(matrix: Matrix) -> Axes:
    return matrix._samples


def recipe_of(matrix: Matrix) -> Recipe:
    return matrix._recipe


def origin_of(matrix: Matrix) -> Origin:
    return matrix._origin


def revised(matrix: Matrix, samples: Axes | None = None, **changes: Any) -> Matrix:
    """Return the same source with other rows, or with changes to its recipe."""
    recipe = replace(matrix._recipe, **changes)
    return Matrix(matrix._selection.source, samples or matrix._samples, recipe, matrix._origin)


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
