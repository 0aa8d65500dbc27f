"""Runs a graph of many outputs a wave at a time, since Dask keeps about 10 kB for each."""

from collections.abc import Callable
from typing import Any

from dask.optimization import cull

from mvca_dask._engine.executors import Graph, current_executor

KEYS_PER_THREAD = 64


def run_in_waves(graph: Graph, keys: list[Any], finished: Callable[[], None]) -> None:
    """Compute the keys for their effects, in about their order, and say when each is done."""
    executor, start = current_executor(), 0
    while start < len(keys):
        wave = keys[start : start + KEYS_PER_THREAD * executor.capacity().threads]
        needed = cull(graph, wave)[0]
        if len(needed) > 2 * len(graph) * len(wave) / len(keys):
            # The waves would repeat shared work, such as the mean that a dask array is centred on.
            wave = keys[start:]
            needed = cull(graph, wave)[0]
        executor.get(needed, wave, finished)
        start += len(wave)
