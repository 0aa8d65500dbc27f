"""The steps that scale a block's values as it is read."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows
from mvca_dask._core.errors import InputError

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
        return bool(self.steps)

    @property
    def steps(self) -> list[str]:
        """What is done, in words."""
        done = {
            "feature_scale": self.feature_scale is not None,
            f"normalize {self.normalize} to {self.row_total:g}": self.normalize is not None,
            "log1p": self.log1p,
        }
        return [step for step, wanted in done.items() if wanted]

    def __call__(self, rows: Rows) -> Rows:
        """Return scaled float rows. NaN and infinity stay in their places, to be reported."""
        with np.errstate(all="ignore"):
            return self._sparse(rows) if sp.issparse(rows) else self._dense(rows)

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

    def _sparse(self, rows: Rows) -> Rows:
        data = np.empty_like(rows.data)
        step = max(1, _TILE_VALUES * rows.shape[0] // max(1, rows.nnz))
        for start in range(0, rows.shape[0], step):
            offsets = rows.indptr[start : start + step + 1]
            entries = slice(offsets[0], offsets[-1])
            tile = rows.data[entries].astype(np.float64)
            if self.feature_scale is not None:
                tile *= self.feature_scale[rows.indices[entries]]
            if self.normalize is not None:
                row = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
                tile *= self._row_factors(np.bincount(row, self._sizes(tile)))[row]
            data[entries] = np.log1p(tile, out=tile) if self.log1p else tile
        return sp.csr_array((data, rows.indices, rows.indptr), shape=rows.shape)

    def _sizes(self, values: Array) -> Array:
        sizes = np.abs(values) if self.normalize == "l1" else np.square(values)
        return np.where(np.isfinite(values), sizes, 0.0)

    def _row_factors(self, totals: Array) -> Array:
        lengths = totals if self.normalize == "l1" else np.sqrt(totals)
        return np.where(lengths > 0, self.row_total / lengths, 1.0)
