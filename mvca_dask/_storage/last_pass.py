"""Per-row results that a fit's last pass leaves in scratch files, so that saving needs no read."""

import uuid
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from mvca_dask._core.block import Array, Block, State
from mvca_dask._core.passes import Needs, Reduction, Solver
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.mapping import PerRow, map_rows


@dataclass(frozen=True)
class RowResults:
    """How to find a model's named results for the rows of a block."""

    function: Callable[[Block], dict[str, Array]]
    #: Each result's type and number of columns, which is None for a vector.
    kinds: Mapping[str, tuple[DTypeLike, int | None]]


class LastPass:
    """The files are only a cache. A task that lacks them, as on another machine, reads X again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._model: State | None = None
        #: Lazy arrays that read the files. It is empty until a pass has written them.
        self.rows: dict[str, PerRow] = {}

    def finish(self, model: State, arrange: Callable[[PerRow], PerRow] | None) -> None:
        """Keep the results only if they are the final model's, in that model's order and scale."""
        if model is not self._model:  # The last pass tried a model that turned out worse.
            self.rows = {}
        elif arrange is not None:
            self.rows = {name: arrange(rows) for name, rows in self.rows.items()}

    def record(
        self,
        dataset: Dataset,
        needs: Needs,
        results_of: Callable[[State], RowResults | None],
        model: State,
    ) -> Solver[None]:
        """Write a model's results in one pass, which the fit shares with its own last one."""
        if (results := results_of(model)) is None:
            return
        self._model, needs = model, replace(needs, driver=0, summary=0, peak=0)
        stops = yield Reduction(partial(_write, self._folder, results.function))
        self.rows = {
            name: map_rows(
                dataset,
                partial(_one_of, results.function, name),
                width,
                dtype,
                needs=needs,
                recall=partial(_recall, self._folder, name, stops),
            )
            for name, (dtype, width) in results.kinds.items()
        }


def _write(folder: Path, function: Callable[[Block], dict[str, Array]], block: Block) -> list[int]:
    # A full disk, or a worker that lacks the folder, costs another read and not the fit.
    if folder.is_dir():
        with suppress(OSError):
            for name, values in function(block).items():
                unfinished = folder / f"{uuid.uuid4().hex}.npy"
                np.save(unfinished, values)
                unfinished.replace(folder / f"{name}-{block.start}-{block.stop}.npy")
    return [block.stop]


def _recall(folder: Path, name: str, stops: Sequence[int], start: int, stop: int) -> Array | None:
    """Return the results of rows start:stop, given where each block ended. None if any is lost."""
    parts = []
    for index in range(bisect_right(stops, start), bisect_right(stops, stop - 1) + 1):
        first = stops[index - 1] if index else 0
        try:
            values = np.load(folder / f"{name}-{first}-{stops[index]}.npy", mmap_mode="r")
        except OSError:
            return None
        parts.append(values[max(start - first, 0) : stop - first])
    return np.concatenate(parts)


def _one_of(function: Callable[[Block], dict[str, Array]], name: str, block: Block) -> Array:
    return function(block)[name]
