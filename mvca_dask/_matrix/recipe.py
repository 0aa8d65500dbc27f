"""How a matrix's columns are chosen and prepared, which a model repeats on new data.

A `Recipe` holds a sequence of steps, which are applied to each block as it is read. To add a step,
write a `Step` or a `ValueStep`, list it in `_SAVED_STEPS`, and give `Matrix` a method for it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile, zip_longest
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from mvca_dask._core.block import Array, Rows, view_rows
from mvca_dask._core.errors import InputError
from mvca_dask._kernels.columns import residual_tiles
from mvca_dask._kernels.tiles import runs, tile_rows, tiles, with_values
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matching import check_columns
from mvca_dask._matrix.statistics import row_sums, stored_values
from mvca_dask._matrix.units import value_factors
from mvca_dask._sources.masks import Mask
from mvca_dask._sources.stack import with_columns

LOGGED = "is logged already, as its uns['log1p'] says"
CHOOSE_LAYER = (
    "Name the raw values with `variable` (--variable), such as 'layers/counts' or 'raw/X', in "
    "open_matrix or annotate. 'X' takes X as it is."
)
# A tile of this many float64 values, 512 kB, stays in the CPU's cache from one step to the next.
_TILE_VALUES = 2**16


class Step(ABC):
    """One operation on dense or CSR rows. Its fields are saved, and its `str` is for reports."""

    #: Its name in a saved result.
    kind: ClassVar[str]
    #: Whether it makes sparse rows dense.
    fills: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, rows: Rows) -> Rows:
        """Return new rows of the same precision. NaN and infinity stay in their places."""

    def to_record(self) -> dict[str, Any]:
        """Return it as scalars and arrays, which `steps_from_records` reads."""
        return {"kind": self.kind, **vars(self)}

    def matches(self, other: "Step | None") -> bool:
        """Compare two steps. What they learnt may differ by rounding, from the order of a sum."""
        return type(self) is type(other) and all(
            mine.shape == theirs.shape and np.allclose(mine, theirs, rtol=1e-10, atol=0)
            if isinstance(mine, np.ndarray)
            else mine == theirs
            for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)
        )


class ValueStep(Step):
    """A step that leaves zeros as they are, and so can change the stored values in place."""

    kind = "scale"

    @abstractmethod
    def change(self, tile: Rows, full_rows: Rows) -> None:
        """Change a float64 tile in place. `full_rows` has any columns that the tile lacks too."""

    def __call__(self, rows: Rows) -> Rows:
        return _changed([self], rows, rows)


@dataclass(frozen=True, eq=False)
class ScaleColumns(ValueStep):
    #: (d,) a factor for each column.
    feature_scale: Array

    def __post_init__(self) -> None:
        if len(bad := np.flatnonzero(~np.isfinite(self.feature_scale))):
            raise InputError(f"feature_scale is not finite for column {bad[0]}.")

    def change(self, tile: Rows, full_rows: Rows) -> None:
        values = stored_values(tile)
        values *= self.feature_scale[tile.indices] if sp.issparse(tile) else self.feature_scale

    def __str__(self) -> str:
        return "scale the columns"


@dataclass(frozen=True, eq=False)
class Normalize(ValueStep):
    """Scale each row so that the norm of its finite values is `row_total`."""

    #: The norm, "l1" or "l2".
    normalize: str
    row_total: float = 1.0

    def __post_init__(self) -> None:
        if self.normalize not in ("l1", "l2"):
            raise InputError(f"normalize must be given 'l1' or 'l2', not {self.normalize!r}.")
        if not 0 < self.row_total < np.inf:
            raise InputError(f"A row's total must be a positive number, not {self.row_total!r}.")

    def change(self, tile: Rows, full_rows: Rows) -> None:
        norms = self._norms(full_rows)
        factors = np.where(norms > 0, self.row_total / norms, 1.0)
        values = stored_values(tile)
        values *= factors.repeat(np.diff(tile.indptr)) if sp.issparse(tile) else factors[:, None]

    def _norms(self, rows: Rows) -> Array:
        values = stored_values(rows)
        terms = (np.abs if self.normalize == "l1" else np.square)(values, dtype=np.float64)
        if not np.isfinite(totals := row_sums(rows, terms)).all():
            totals = row_sums(rows, np.where(np.isfinite(values), terms, 0.0))
        return totals if self.normalize == "l1" else np.sqrt(totals)

    def __str__(self) -> str:
        return f"normalize {self.normalize} to {self.row_total:g}"


class Log1p(ValueStep):
    def change(self, tile: Rows, full_rows: Rows) -> None:
        np.log1p(stored_values(tile), out=stored_values(tile))

    def to_record(self) -> dict[str, Any]:
        return {"kind": self.kind, "log1p": True}

    def __str__(self) -> str:
        return "log(1 + x)"


@dataclass(frozen=True, eq=False)
class Clip(ValueStep):
    kind = "clip"
    max_value: float

    def change(self, tile: Rows, full_rows: Rows) -> None:
        np.minimum(stored_values(tile), self.max_value, out=stored_values(tile))

    def __str__(self) -> str:
        return f"clip at {self.max_value:g}"


@dataclass(frozen=True, eq=False)
class PearsonResiduals(Step):
    """How far each count is from its row's total times its column's share, in deviations."""

    kind = "pearson"
    fills = True
    shares: Array
    #: The negative binomial's dispersion, and the largest residual.
    theta: float
    limit: float

    def __call__(self, rows: Rows) -> Rows:
        if not (stored_values(rows) >= 0).all():
            raise InputError("Pearson residuals are of counts, but some are negative or missing.")
        result = np.empty(rows.shape, rows.dtype)
        for place, tile in residual_tiles(rows, self.shares, self.theta, self.limit):
            result[place] = tile
        return result

    def __str__(self) -> str:
        return f"Pearson residuals with theta={self.theta:g}"


@dataclass(frozen=True, eq=False)
class ChooseColumns(Step):
    kind = "choose"
    #: The positions of distinct columns, in their new order.
    columns: Array

    def __call__(self, rows: Rows) -> Rows:
        return with_columns(rows, self.columns)

    def __str__(self) -> str:
        return f"keep {len(self.columns):,} columns"


@dataclass(frozen=True, eq=False)
class Standardize(Step):
    """Replace x by (x − mean) / deviation, clipped to ±`max_value`."""

    kind = "standardize"
    fills = True
    mean: Array
    deviation: Array
    max_value: float | None = None

    def __call__(self, rows: Rows) -> Rows:
        result = np.empty(rows.shape, rows.dtype)
        for place in tiles(len(result), tile_rows(8 * len(self.mean), 1)):
            result[place] = self.scores(rows[place].toarray() if sp.issparse(rows) else rows[place])
        return result

    def scores(self, values: Array | float, columns: Array | slice = slice(None)) -> Array:
        scores: Array = (values - self.mean[columns]) / self.deviation[columns]
        return scores.clip(-self.max_value, self.max_value) if self.max_value else scores

    def __str__(self) -> str:
        return f"standardize within ±{self.max_value:g}" if self.max_value else "standardize"


class SparseStandardize(Standardize):
    """Standardize CSR rows and subtract the score of 0, so that zeros stay zeros. Never saved."""

    fills = False

    def __call__(self, rows: Rows) -> Rows:
        values, offset = np.empty_like(rows.data), self.scores(0.0)
        for place in tiles(rows.nnz, _TILE_VALUES // 2):
            columns = rows.indices[place]
            values[place] = self.scores(rows.data[place], columns) - offset[columns]
        return with_values(rows, values)


_SAVED_STEPS = {step.kind: step for step in (Clip, PearsonResiduals, ChooseColumns, Standardize)}


def steps_from_records(records: Iterable[Mapping[str, Any]]) -> tuple[Step, ...]:
    """Undo `Step.to_record`. A record of the kind "scale" may hold up to three steps."""
    steps: list[Step] = []
    for record in records:
        fields = dict(record)
        if (kind := fields.pop("kind")) != "scale":
            steps.append(_SAVED_STEPS[kind](**fields))
        if fields.get("feature_scale") is not None:
            steps.append(ScaleColumns(fields["feature_scale"]))
        if fields.get("normalize") is not None:
            steps.append(Normalize(fields["normalize"], fields["row_total"]))
        if fields.get("log1p"):
            steps.append(Log1p())
    return tuple(steps)


@dataclass(frozen=True)
class Preparation:
    """Applies steps to a block. Consecutive value steps share one copy of it.

    They are also rounded only once. A checkpoint knows its data by the bits of the result.
    """

    steps: tuple[Step, ...]

    def __call__(self, rows: Rows) -> Rows:
        waiting: list[ValueStep] = []
        for step in self.steps:
            if isinstance(step, ValueStep):
                waiting.append(step)
                continue
            if isinstance(step, ChooseColumns) and sp.issparse(rows) and _can_wait(waiting):
                # Single-cell data keeps a tenth of its genes, so the rest need no logarithm.
                rows = _changed(waiting, step(rows), rows)
            else:
                rows = _changed(waiting, rows, rows)
                rows = step(rows)
            waiting = []
        return _changed(waiting, rows, rows)


def _can_wait(steps: Sequence[ValueStep]) -> bool:
    """Return whether steps may run after a choice of columns, given the rows from before it."""
    others = steps[1:] if steps and isinstance(steps[0], Normalize) else steps
    return all(isinstance(step, Log1p) for step in others)


def _changed(steps: Sequence[ValueStep], rows: Rows, full_rows: Rows) -> Rows:
    """Return a copy of the rows after the steps, which run in float64 on one tile at a time."""
    if not steps:
        return rows
    sparse = sp.issparse(rows)
    if sparse:
        result = with_values(rows, np.empty_like(rows.data))
        places = runs(full_rows.indptr, _TILE_VALUES)
    else:
        result = np.empty(rows.shape, rows.dtype)
        places = tiles(len(rows), max(1, _TILE_VALUES // max(1, rows.shape[1])))
    for place in places:
        if sparse:
            tile = view_rows(rows, place)
            tile.data = tile.data.astype(np.float64)
            target = result.data[rows.indptr[place.start] : rows.indptr[place.stop]]
        else:
            tile, target = rows[place].astype(np.float64), result[place]
        full_tile = tile if full_rows is rows else view_rows(full_rows, place)
        with np.errstate(all="ignore"):
            for step in steps:
                step.change(tile, full_tile)
            target[:] = stored_values(tile)
    return result


def check_bases(owners: Mapping[float | None, str]) -> None:
    """Refuse logarithms of different bases, given what has each. None is an unknown base."""
    if len({f"{base:g}" for base in owners if base}) > 1:
        each = " and ".join(f"{base:g} for {name}" for base, name in owners.items() if base)
        raise InputError(f"The bases of the logarithms differ: {each}. {CHOOSE_LAYER}")


@dataclass(frozen=True)
class History:
    """What had been done to a fit's data, which later commands must neither forget nor repeat."""

    #: Whether an AnnData's X was logged. None for another source, or a variable that was named.
    logged: bool | None = None
    #: The digest of the model whose scores the values were.
    scores_of: str | None = None
    #: How many rows the source had, if some were left out by more than `min_nonzero`.
    rows_before: int | None = None
    #: The fewest nonzero values that a row needed, if the command line chose the rows so.
    min_nonzero: int | None = None
    #: The base of the logarithms, and the units of the values, where the source declared them.
    #: Variables that are side by side have a line of `units` each.
    log_base: float | None = None
    units: str | None = None
    #: Whether each column was a file of its own.
    file_per_frame: bool = False
    #: The revision of the rules by which files were read. A saved recipe that has none used 1.
    reading: int = 2


@dataclass(frozen=True, eq=False)
class Recipe:
    """All that turns a raw source into the columns of a fit."""

    #: The source's axes that became columns, their labels, and which places are read.
    raw: Axes
    #: Where those axes were in the source, counted from its end: -1 is the last.
    positions: tuple[int, ...] = (-1,)
    steps: tuple[Step, ...] = ()
    #: The variable that was read, which is looked for first in a source of several. A tuple names
    #: variables that were set side by side.
    variable: str | tuple[str, ...] | None = None
    #: The columns of a table that were left out by name.
    dropped: tuple[str, ...] = ()
    #: Whether new data may have the named columns in any order, and others besides.
    by_name: bool = False
    history: History = History()
    #: `raw.keep` as the source itself declared it. It is not saved.
    usual: Mask | None = None
    #: The fitted model whose scores the values are. It is saved only as a step of a pipeline.
    producer: Any = None
    #: Whether the first step is a user's `feature_scale` whose factors differ. It is not saved.
    scaled_unevenly: bool = False

    def __post_init__(self) -> None:
        if self.history.logged and self.has(Log1p):
            raise InputError(f"X {LOGGED}, and would be logged twice. {CHOOSE_LAYER}")

    @cached_property
    def features(self) -> Axes:
        """The columns that the steps leave."""
        axes = self.raw
        for step in self.steps:
            axes = axes.chosen(step.columns) if isinstance(step, ChooseColumns) else axes
        return axes

    @property
    def n_filled(self) -> int:
        """The number of columns at the first step that makes sparse rows dense, or at the end."""
        before = takewhile(lambda step: not step.fills, self.steps)
        widths = (len(step.columns) for step in before if isinstance(step, ChooseColumns))
        return min(widths, default=self.raw.n_kept)

    @property
    def words(self) -> str:
        return ", then ".join(map(str, self.steps))

    def has(self, kind: type[Step]) -> bool:
        return any(isinstance(step, kind) for step in self.steps)

    @property
    def takes_counts(self) -> bool:
        """Whether a step is for counts, and would be wrong on their logarithms."""
        return self.has(Log1p) or self.has(PearsonResiduals)

    def noting(self, **facts: Any) -> "Recipe":
        return replace(self, history=replace(self.history, **facts))

    def check_keeps_scale(self, scaling: str) -> None:
        """Refuse to divide the columns by their spreads if that would undo `feature_scale`."""
        if self.scaled_unevenly and all(isinstance(s, ChooseColumns) for s in self.steps[1:]):
            raise InputError(
                f"{scaling} would cancel the factors of feature_scale, so leave that out. To weigh "
                "the columns, give fit the squares of the factors as feature_weight "
                "(--feature-weight)."
            )

    def check_prepared(self, other: "Recipe", owner: str) -> None:
        check_columns(self.raw, other.raw, owner)
        pairs = zip_longest(self.steps, other.steps)
        unlike = [f"the step '{a or b}'" for a, b in pairs if not (a and a.matches(b))]
        if not self.raw.keeps_same(other.raw):
            unlike = ["the columns that are kept"]
        if {*value_factors(other.history.units, self.history.units, "this Matrix", owner)} != {1}:
            unlike = [f"their units, {other.history.units!r} and {self.history.units!r}"]
        if unlike:
            raise InputError(
                f"This Matrix was not prepared like the one that {owner} was fitted to: they "
                f"differ in {unlike[0]}. Open it in the same way, or pass the raw source, which "
                "is then prepared for you."
            )
