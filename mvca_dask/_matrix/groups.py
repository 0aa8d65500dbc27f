"""Labels and scores for a matrix's rows, checked to belong to those rows."""

from collections.abc import Iterable, Iterator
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
from mvca_dask._matrix.origin import chosen_differently, open_variable, rows_of
from mvca_dask._sources.masks import Scattered
from mvca_dask._sources.variable import Variable, unnamed_dims

# The name of the groups' numbers among a block's sides, and how many labels are read at once.
_BY, _LABELS_AT_ONCE = "by", 2**18
# Without a limit, measurements passed as labels by mistake would fill memory with a group each.
_MOST_GROUPS = 2**20


def along_rows(values: Any, samples: Axes, name: str, noted: Axes | None = None) -> Dataset:
    """Open one or more numbers for each kept row, or for each of the source's rows.

    `noted` are the rows that they were computed for, if that is known.
    """
    variable = open_variable(values)[0]
    every = list(range(len(variable.shape)))
    # The rows of a transposed matrix are its "dim_1", which says nothing of a plain array's axes.
    is_plain = variable.dims == unnamed_dims(len(every))
    for axes in (samples, samples.kept()):
        sought = replace(axes, dims=("",)) if is_plain else axes
        if rows := axes_over(variable, sought, every[: len(axes.shape)], every[:1]):
            break
    else:
        raise _other_rows(name, variable.shape, samples)
    if noted is not samples:
        given = Axes.of(variable, rows) if noted is None else noted.kept()
        if noted and axes.size == samples.n_kept and chosen_differently(noted, samples):
            raise InputError(
                f"{name} was computed for another choice or order of the source's rows. Compute "
                "it from this matrix."
            )
        check_aligned(axes, given, name, strict=True)
    source = variable.source(rows, [axis for axis in every if axis not in rows], name)
    if axes is not samples and samples.keep is not None:
        source = Scattered(source, samples.keep)
    return Dataset(source, samples.keep)


def _other_rows(name: str, shape: tuple[int, ...], samples: Axes) -> InputError:
    return InputError(f"{name} has the shape {shape}, but the matrix has {samples.n_kept:,} rows.")


def label_array(labels: Any) -> Any:
    """Return labels in any container as a NumPy array, or as a dask array of known shape."""
    if hasattr(labels, "dims"):
        labels = labels.data
    if hasattr(labels, "to_dask_array"):
        labels = labels.to_dask_array(lengths=True)
    if isinstance(labels, da.Array):
        return labels.copy().compute_chunk_sizes() if np.isnan(labels.size) else labels
    if hasattr(labels, "chunks") and hasattr(labels, "shape"):
        return da.from_array(labels, labels.chunks or _LABELS_AT_ONCE, name=False)
    # NumPy would turn 1 beside "1" into the same text, and NaN beside text into "nan".
    return np.asanyarray(labels, object if isinstance(labels, list | tuple) else None)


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

        if hasattr(labels, "to_dask_array"):  # The index of a dask series must be checked too.
            labels = labels.compute()
        labels = labels.squeeze("columns") if isinstance(labels, pd.DataFrame) else labels
        values = labels if isinstance(labels, Variable) else label_array(labels)
        if np.prod(values.shape) not in (samples.n_kept, samples.size):
            raise _other_rows(_BY, values.shape, samples)
        numbers, distinct = _numbered(_in_pieces(values))
        given: Any = numbers.reshape(values.shape)
        # Keep any index or coordinates, to be checked against the rows'.
        if isinstance(labels, pd.Series):
            given = pd.Series(given, labels.index)
        elif hasattr(labels, "coords"):
            given = type(labels)(given, labels.coords, labels.dims)
        side = along_rows(given, samples, _BY, rows_of(labels))
        if side.shape[1] > 1:
            raise _other_rows(_BY, values.shape, samples)
        return cls(distinct, side)

    def __len__(self) -> int:
        return len(self.labels) + 1

    def beside(self, dataset: Dataset) -> Dataset:
        return replace(dataset, aligned={_BY: self.numbers})


def group_numbers(block: Block) -> Array | None:
    """Return the group of each of a block's rows, if `Groups.beside` gave them any."""
    return block.sides[_BY][:, 0].astype(np.intp) if block.sides else None


def _in_pieces(labels: Array | da.Array | Variable) -> Iterator[tuple[Array, Array]]:
    """Yield some labels at a time, with flags for those that are masked."""
    places = tiles(int(np.prod(labels.shape)), _LABELS_AT_ONCE)
    if isinstance(labels, Variable):
        for place in places:
            yield (piece := labels.read((place,))), np.ma.getmaskarray(piece)
        return
    flat: Any = labels.reshape(-1)
    library: Any = da if isinstance(flat, da.Array) else np
    stream = RowStream({"labels": flat, "masked": library.ma.getmaskarray(flat)})
    for place in places:
        taken = stream.take(place.stop - place.start)
        yield taken["labels"], taken["masked"]


def _numbered(pieces: Iterable[tuple[Array, Array]]) -> tuple[Array, Any]:
    """Return each label's rank among the distinct ones, and those. Missing labels rank last."""
    import pandas as pd

    # Labels are numbered from 1 as they appear. pandas codes a missing one as −1, which picks 0.
    seen: dict[Any, int] = {}
    parts = []
    for piece, masked in pieces:
        codes = np.full(len(piece), -1)
        try:
            codes[~masked], found = pd.factorize(piece[~masked])
        except TypeError as error:
            raise InputError(f"by holds values that cannot be labels: {error}") from error
        numbers = [*(seen.setdefault(label, len(seen) + 1) for label in pd.Index(found)), 0]
        if len(seen) > _MOST_GROUPS:
            raise InputError(f"by has over {_MOST_GROUPS:,} labels. Are they measurements?")
        parts.append(np.array(numbers, np.min_scalar_type(len(seen)))[codes])
    ranks, distinct = pd.Index(list(seen)).factorize(sort=True)
    ranks = np.append(len(seen), ranks).astype(np.min_scalar_type(len(seen)))
    return np.concatenate([ranks[part] for part in parts]), distinct
