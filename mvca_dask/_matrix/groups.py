"""Labels and scores for a matrix's rows, checked to belong to those rows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np

from mvca_dask._core.block import Array, Block
from mvca_dask._core.errors import InputError
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.mapping import RowStream
from mvca_dask._kernels.tiles import tiles
from mvca_dask._matrix.axes import Axes
from mvca_dask._matrix.matching import axes_over, check_aligned
from mvca_dask._matrix.origin import open_variable, rows_of
from mvca_dask._sources.masks import Scattered
from mvca_dask._sources.variable import Variable, read_box

# The name of the groups' numbers among a block's sides, and how many labels are read at once.
_BY, _LABELS_AT_ONCE = "by", 2**18


def along_rows(values: Any, samples: Axes, name: str, noted: Axes | None = None) -> Dataset:
    """Open one or more numbers for each kept row, or for each of the source's rows.

    `noted` are the rows that they were computed for, if that is known.
    """
    variable, kept = open_variable(values)[0], samples.kept()
    every = list(range(len(variable.shape)))
    for axes in (kept, samples):
        if rows := axes_over(variable, axes, every[: len(axes.shape)], every[:1]):
            break
    else:
        raise InputError(
            f"{name} has the shape {variable.shape}, but the matrix has {samples.n_kept:,} rows."
        )
    if axes is kept and noted and noted.size == samples.size and not noted.keeps_same(samples):
        raise InputError(f"{name} was computed for another choice of the source's rows.")
    if noted is not samples:
        given = Axes.of(variable, rows) if noted is None else noted.kept()
        check_aligned(axes, given, name, strict=True)
    source = variable.source(rows, [axis for axis in every if axis not in rows], name)
    if axes is kept and samples.keep is not None:
        source = Scattered(source, samples.keep)
    return Dataset(source, samples.keep)


@dataclass(frozen=True)
class Groups:
    """A division of the rows. Those without a label make one more group, which is the last."""

    #: The distinct labels, sorted, as a pandas index.
    labels: Any
    #: Each row's group, as its number.
    numbers: Dataset

    @classmethod
    def of(cls, labels: Any, samples: Axes) -> "Groups":
        """Number an array of labels of any type. Only those numbers are held for every row."""
        import pandas as pd

        is_series, has_dims = isinstance(labels, pd.Series), hasattr(labels, "coords")
        values = labels.data if has_dims else labels
        if not isinstance(values, da.Array | Variable):
            # NumPy would turn NaN beside text into "nan".
            values = np.asarray(values, object if isinstance(values, list | tuple) else None)
        if np.prod(values.shape) not in (samples.n_kept, samples.size) or not values.shape:
            raise InputError(
                f"by must be the name of an annotation, or a label for each of the "
                f"{samples.n_kept:,} rows, but it has the shape {values.shape}."
            )
        numbers, distinct = _numbered(_in_pieces(values))
        given: Any = numbers.reshape(values.shape)
        if is_series or has_dims:  # Keep their own labels, to be checked against the rows'.
            given = pd.Series(given, labels.index) if is_series else labels.copy(data=given)
        return cls(distinct, along_rows(given, samples, _BY, rows_of(labels)))

    def __len__(self) -> int:
        return len(self.labels) + 1

    def beside(self, dataset: Dataset) -> Dataset:
        return replace(dataset, aligned={_BY: self.numbers})


def numbers_in(block: Block) -> Array:
    """Return the group of each of a block's rows. Without `Groups.beside`, all are in group 0."""
    return block.sides[_BY][:, 0].astype(np.intp) if block.sides else np.zeros(len(block), np.intp)


def _in_pieces(labels: Array | da.Array | Variable) -> Iterable[Array]:
    places = tiles(int(np.prod(labels.shape)), _LABELS_AT_ONCE)
    if isinstance(labels, Variable):
        return (read_box(labels, (place,)) for place in places)
    stream = RowStream({_BY: labels.ravel()})
    return (stream.take(place.stop - place.start)[_BY] for place in places)


def _numbered(pieces: Iterable[Array]) -> tuple[Array, Any]:
    """Return each label's rank among the distinct ones, and those. Missing labels rank last."""
    import pandas as pd

    # Labels are numbered from 1 as they appear. pandas codes a missing one as −1, which picks 0.
    seen: dict[Any, int] = {}
    parts = []
    for piece in pieces:
        codes, found = pd.factorize(piece)
        numbers = [*(seen.setdefault(label, len(seen) + 1) for label in pd.Index(found)), 0]
        parts.append(np.array(numbers, np.min_scalar_type(len(seen)))[codes])
    ranks, distinct = pd.Index(list(seen)).factorize(sort=True)
    ranks = np.append(len(seen), ranks).astype(np.min_scalar_type(len(seen)))
    return ranks[np.concatenate(parts)], distinct
