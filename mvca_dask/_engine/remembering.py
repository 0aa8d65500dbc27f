"""Per-row results that a fit's last pass leaves in scratch files, so that saving needs no read."""

import shutil
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from mvca_dask._core.block import Array, Block
from mvca_dask._core.passes import Needs, Reduction, Solver
from mvca_dask._core.settings import temporary_directory
from mvca_dask._engine.cache import new_token, scratch_root
from mvca_dask._engine.dataset import Dataset
from mvca_dask._engine.mapping import PerRow, map_rows


@dataclass(frozen=True)
class RowResults:
    """A model's results for a block's rows, and each one's type and width, if it has columns."""

    function: Callable[[Block], dict[str, Array]]
    kinds: Mapping[str, tuple[DTypeLike, int | None]]


class Remembered(closing["Remembered"]):
    """The files are a cache: a task that does not find them, as on another machine, reads X."""

    def __init__(self) -> None:
        super().__init__(self)
        self._folder: Path | None = None
        #: Lazy, and empty unless a pass has left them.
        self.rows: dict[str, PerRow] = {}

    def close(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def write(self, dataset: Dataset, needs: Needs, results: RowResults) -> Solver[None]:
        self._folder = scratch_root(temporary_directory()) / f"mvca-{new_token()}"
        self._folder.mkdir(mode=0o700)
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
    if folder.is_dir():
        with suppress(OSError):  # A full disk costs a read, and not the fit.
            for name, values in function(block).items():
                unfinished = folder / f"{new_token()}.npy"
                np.save(unfinished, values)
                unfinished.replace(folder / f"{name}-{block.start}-{block.stop}.npy")
    return [block.stop]


def _recall(folder: Path, name: str, stops: Sequence[int], start: int, stop: int) -> Array | None:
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
