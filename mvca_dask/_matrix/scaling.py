"""The steps that scale a block's values as it is read."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows, view_rows
from mvca_dask._core.errors import InputError
from mvca_dask._kernels.tiles import runs, with_values
from mvca_dask._sources.stack import with_columns

_TILE_VALUES = 2**16


@dataclass(frozen=True, eq=False)
class Scaling:
    """Multiply the columns, bring rows to one length, take log(1 + x): in that order."""

    #: (d,) a factor for each kept column.
    feature_scale: Array | None = None
    normalize: str | None = None
    row_total: float = 1.0
    log1p: bool = False

    def __post_init__(self) -> None:
        if self.normalize not in (None, "l1", "l2"):
            raise InputError(f"normalize must be 'l1' or 'l2', not {self.normalize!r}.")
        if not 0 < self.row_total < np.inf:
            raise InputError(f"row_total must be a positive number, not {self.row_total!r}.")
        if self.feature_scale is not None and not np.isfinite(self.feature_scale).all():
            column = np.flatnonzero(~np.isfinite(self.feature_scale))[0]
            raise InputError(f"feature_scale is not finite for column {column}.")

    @property
    def changes_values(self) -> bool:
        return bool(self.words)

    @property
    def words(self) -> list[str]:
        """What is done, in words."""
        done = {
            "scale the columns": self.feature_scale is not None,
            f"normalize {self.normalize} to {self.row_total:g}": self.normalize is not None,
            "log(1 + x)": self.log1p,
        }
        return [step for step, wanted in done.items() if wanted]

    def __call__(self, rows: Rows) -> Rows:
        """Return scaled float rows. NaN and infinity stay in their places, to be reported."""
        with np.errstate(all="ignore"):
            return self._sparse(rows) if sp.issparse(rows) else self._dense(rows)

    def of_columns(self, rows: Rows, columns: Array) -> Rows:
        """Return some columns of the scaled rows. The others count only towards the norms."""
        if not sp.issparse(rows) or self.feature_scale is not None:
            return with_columns(self(rows), columns)
        with np.errstate(all="ignore"):
            return self._sparse(with_columns(rows, columns), rows)

    def _dense(self, rows: Array) -> Array:
        result = np.empty(rows.shape, rows.dtype)
        step = max(1, _TILE_VALUES // max(1, rows.shape[1]))
        for start in range(0, len(rows), step):
            tile = rows[start : start + step].astype(np.float64)
            if self.feature_scale is not None:
                tile *= self.feature_scale
            if self.normalize is not None:
                tile *= self._row_factors(self._sizes(tile).sum(axis=1))[:, None]
            result[start : start + step] = np.log1p(tile, out=tile) if self.log1p else tile
        return result

    def _sparse(self, rows: Rows, whole: Rows | None = None) -> Rows:
        data, ones = np.empty_like(rows.data), np.ones((rows if whole is None else whole).shape[1])
        for place in runs((rows if whole is None else whole).indptr, _TILE_VALUES):
            tile = view_rows(rows, place)
            values = tile.data.astype(np.float64)
            if self.feature_scale is not None:
                values *= self.feature_scale[tile.indices]
            if self.normalize is not None:
                full = tile if whole is None else view_rows(whole, place)
                full.data = self._sizes(values if whole is None else full.data.astype(np.float64))
                totals = full @ ones
                values *= self._row_factors(totals).repeat(np.diff(tile.indptr))
            entries = slice(rows.indptr[place.start], rows.indptr[place.stop])
            data[entries] = np.log1p(values, out=values) if self.log1p else values
        return with_values(rows, data)

    def _sizes(self, values: Array) -> Array:
        sizes = np.abs(values) if self.normalize == "l1" else np.square(values)
        return sizes if np.isfinite(sizes.sum()) else np.where(np.isfinite(values), sizes, 0.0)

    def _row_factors(self, totals: Array) -> Array:
        lengths = totals if self.normalize == "l1" else np.sqrt(totals)
        return np.where(lengths > 0, self.row_total / lengths, 1.0)
