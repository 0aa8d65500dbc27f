"""The steps that prepare a block's values as it is read. Each holds what it has learnt."""

from dataclasses import dataclass, fields, replace
from typing import TypeAlias

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows
from mvca_dask._kernels.tiles import tile_rows, tiles, with_values
from mvca_dask._matrix.scaling import Scaling
from mvca_dask._sources.stack import with_columns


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
