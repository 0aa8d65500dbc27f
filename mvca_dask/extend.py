"""Run a method of your own on the engine, with its readers, budget, cache, progress and cluster."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from numpy.typing import DTypeLike

from mvca_dask._core.block import Array, Block
from mvca_dask._core.passes import Needs, Reduction
from mvca_dask._engine.mapping import per_row
from mvca_dask._engine.session import Session
from mvca_dask._estimators.base import PerRow, numeric, weighted
from mvca_dask._matrix.opening import as_matrix

__all__ = ["Block", "Needs", "Passes", "map_rows", "open_passes"]

Summary = TypeVar("Summary")


class Passes:
    """Passes over one matrix. :func:`open_passes` makes this."""

    def __init__(self, session: Session, shape: tuple[int, int]) -> None:
        self._session = session
        #: The rows and columns of the matrix.
        self.shape = shape
        #: How many passes have been made.
        self.n_passes = 0

    def fold(
        self,
        summarise: Callable[[Block], Summary],
        merge: Callable[[Summary, Summary], Summary] = operator.add,
        *,
        phase: str = "pass",
    ) -> Summary:
        """Summarise every block, and merge the summaries in the order of their rows.

        Both functions must pickle and leave their arguments alone, since a task may run twice.
        `phase` names the pass in the progress display and on Dask's dashboard.
        """
        self.n_passes += 1
        with self._session.working():
            summary: Summary = self._session.run(Reduction(summarise, merge, phase=phase))
        return summary


@contextmanager
def open_passes(
    X: Any, *, sample_weight: Any = None, needs: Needs | None = None, name: str = "mvca"
) -> Iterator[Passes]:
    """Plan passes over X. The blocks that they keep are freed when the ``with`` block ends.

    Parameters
    ----------
    X : matrix
        Whatever :func:`mvca_dask.open_matrix` takes, or its result.
    sample_weight : of shape (n,), optional
        It reaches the method as ``block.counts``.
    needs : Needs, optional
        The method's own memory. Blocks are sized to leave it free.
    name : str
        The method's name, for the progress display.
    """
    dataset = weighted(as_matrix(numeric(X)), sample_weight)
    with Session(dataset, needs or Needs(), name=name) as session:
        yield Passes(session, dataset.shape)


def map_rows(
    X: Any,
    function: Callable[[Block], Array],
    *,
    n_columns: int | None = None,
    dtype: DTypeLike = "float64",
    needs: Needs | None = None,
) -> PerRow:
    """Return a result for each row: NumPy if X is in memory, and otherwise a lazy dask array.

    `function` takes a block of n rows, and returns (n, `n_columns`), or (n,) if that is None.
    """
    dataset = weighted(as_matrix(numeric(X)), None)
    return per_row(dataset, function, n_columns, dtype, needs=needs)
