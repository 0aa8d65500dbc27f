"""The steps that prepare a block's values as it is read. Each holds what it has learnt.

The steps that scale a block's values as it is read.
"""

from dataclasses import dataclass, fields, replace
from typing import TypeAlias

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows, view_rows
from mvca_dask._core.errors import InputError
from mvca_dask._kernels.tiles import runs, tile_rows, tiles, with_values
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


@dataclass(frozen=True, eq=False)
class Choice:
    #: The places of distinct columns.
    columns: Array

    @property
    def words(self) -> list[str]:
        return [f"keep {len(self.columns):,} columns"]

    def __call__(self, rows: Rows) -> Rows:
        return with_columns(rows, self.columns)


@dataclass(frozen=True, eq=False)
class Standardizing:
    mean: Array
    deviation: Array
    max_value: float | None = None

    @property
    def words(self) -> list[str]:
        return ["standardize" + (f" within ±{self.max_value:g}" if self.max_value else "")]

    @property
    def offset(self) -> Array:
        """What a zero becomes."""
        return self._scores(np.zeros(len(self.mean)), slice(None))

    def __call__(self, rows: Rows) -> Array:
        result = np.empty(rows.shape, rows.dtype)
        for place in tiles(len(result), tile_rows(8 * len(self.mean), 1)):
            tile = rows[place].toarray() if sp.issparse(rows) else rows[place]
            result[place] = self._scores(tile, slice(None))
        return result

    def less_offset(self, rows: Rows) -> Rows:
        """Return sparse rows that lack only the `offset`."""
        values, offset = np.empty_like(rows.data), self.offset
        for place in tiles(rows.nnz, 2**15):
            columns = rows.indices[place]
            values[place] = self._scores(rows.data[place], columns) - offset[columns]
        return with_values(rows, values)

    def _scores(self, values: Array, columns: Array | slice) -> Array:
        scores = (values - self.mean[columns]) / self.deviation[columns]
        return np.asarray(
            scores.clip(-self.max_value, self.max_value) if self.max_value else scores
        )


Step: TypeAlias = Scaling | Choice | Standardizing
#: Their names in a result.
KINDS: dict[str, type[Step]] = {"scale": Scaling, "choose": Choice, "standardize": Standardizing}


@dataclass(frozen=True)
class Preparation:
    """Steps, in order."""

    steps: tuple[Step, ...]
    #: Whether sparse rows stay so, for want of the last step's offset.
    unshifted: bool = False

    def __call__(self, rows: Rows) -> Rows:
        waiting = list(self.steps)
        while waiting:
            step = waiting.pop(0)
            if isinstance(step, Standardizing) and self.unshifted and not waiting:
                rows = step.less_offset(rows)
            elif isinstance(step, Scaling) and waiting and isinstance(choice := waiting[0], Choice):
                rows = step.of_columns(rows, choice.columns)
                del waiting[0]
            else:
                rows = step(rows)
        return rows


def followed_by(steps: tuple[Step, ...], step: Step) -> tuple[Step, ...]:
    """Add a step. It joins the last where one of their kind can do both."""
    last = steps[-1] if steps else None
    if isinstance(last, Choice) and isinstance(step, Choice):
        return (*steps[:-1], Choice(last.columns[step.columns]))
    if isinstance(last, Scaling) and isinstance(step, Scaling):
        in_order = step.feature_scale is None and not (last.normalize and step.normalize)
        if in_order and not last.log1p:
            rows = step if step.normalize else last
            return (*steps[:-1], replace(rows, feature_scale=last.feature_scale, log1p=step.log1p))
    return (*steps, step)


def differences(first: tuple[Step, ...], second: tuple[Step, ...]) -> list[str]:
    """Name what differs between two lists of steps."""
    first, second = first or (Scaling(),), second or (Scaling(),)
    if [*map(type, first)] != [*map(type, second)]:
        return ["their steps"]
    return [
        field.name
        for one, other in zip(first, second, strict=True)
        for field in fields(one)
        if not same(getattr(one, field.name), getattr(other, field.name))
    ]


def same(first: object, second: object) -> bool:
    """Allow for rounding, since what a step learns depends on the order of its sums."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.shape == second.shape and np.allclose(first, second, 1e-10, 0)
    return (
        not isinstance(first, np.ndarray) and not isinstance(second, np.ndarray) and first == second
    )
