"""Whole jobs, beside the cost of only reading their input."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import dask
import numcodecs
import numpy as np
import pandas as pd
import zarr
from dask.system import CPU_COUNT

import mvca_dask as md
from benchmarks.racing import Fit, Race, Timed
from mvca_dask._cli import main


def fit_beside_decoding(store: Path, model: Any, most: float, memory: int | None = None) -> Race:
    def ours(seed: int) -> Any:
        with dask.config.set({"mvca.memory": memory}):
            if model.set_params(random_state=seed).fit(store).warnings_:
                raise RuntimeError(model.warnings_[0])
        return model

    return _beside_decoding(ours, store, most, note=_passes)


def command_beside_decoding(
    store: Path, command: list[object], most: float, *, new_process: bool
) -> Race:
    """The command fits, and writes the model and every row's result."""

    def ours(seed: int) -> Any:
        with tempfile.TemporaryDirectory(dir=store.parent) as folder:
            output = Path(folder, "out.zarr")
            words = [*map(str, [*command, store, "--seed", seed, "-o", output]), "--no-progress"]
            start = time.perf_counter()
            if new_process:
                subprocess.check_output([sys.executable, "-m", "mvca_dask", *words])
            else:
                with redirect_stdout(StringIO()):
                    main(words, standalone_mode=False)
            return Timed(time.perf_counter() - start, md.load(output))

    return _beside_decoding(ours, store, most, note=_passes)


def tenfold(model: Any, store: Path, tenth: Path, memory: int) -> Race:
    """Race a fit against ten fits of a tenth of the rows."""

    def fit(paths: list[Path], seed: int) -> None:
        with dask.config.set({"mvca.memory": memory}):
            for path in paths:
                model.set_params(random_state=seed).fit(path)

    peers = {"10 fits of a tenth": lambda seed: fit(10 * [tenth], seed)}
    return Race(lambda seed: fit([store], seed), peers, None, 1 / 1.1, rounds=2)


def table(path: Path) -> Race:
    """Opening a table parses all of it."""
    peers = {"pandas.read_csv": lambda _: pd.read_csv(path, index_col=0)}
    return Race(lambda _: md.open_matrix(path), peers, None, 1 / 1.5)


def write_table(X: Any, path: Path) -> None:
    frame = pd.DataFrame(X).add_prefix("column").add_prefix("row", axis="index")
    frame.to_csv(path, index_label="name", float_format="%.7g")


def _passes(model: Any) -> str:
    return f"{model.n_passes_} {'pass' if model.n_passes_ == 1 else 'passes'}"


def _beside_decoding(ours: Fit, store: Path, most: float, note: Callable[[Any], str]) -> Race:
    """The peer is the fastest way that we know to decode a store and do nothing."""
    array = zarr.open_array(store)

    def decode(first: int) -> None:
        buffer = np.empty(array.chunks, array.dtype)
        for index in range(first, array.nchunks, CPU_COUNT):
            numcodecs.Zstd().decode((store / "c" / str(index) / "0").read_bytes(), buffer)

    def peer(_: int) -> None:
        with ThreadPoolExecutor(CPU_COUNT) as pool:
            list(pool.map(decode, range(CPU_COUNT)))

    return Race(ours, {"a bare decode": peer}, None, 1 / most, note=note)
