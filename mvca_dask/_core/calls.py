"""Work between passes, such as fitting a sample, which a cluster's workers do for the driver.

A function and its arguments must pickle, and it gives its effects only by what it returns. That
includes the state of a random generator. It may use `solve_on` and `map_threads`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from mvca_dask._core.process import workspace

T = TypeVar("T")


def map_workers(function: Callable[[Any], T], items: Sequence[Any]) -> Iterable[T]:
    """Give ``function(item)`` for each item, in order. Each worker takes a share of the items.

    Bind what is large to the function, which is sent once. With no cluster, or on a worker, the
    calls are made in turn as their results are taken.
    """
    run_calls = workspace.get().run_calls
    return map(function, items) if run_calls is None else run_calls(function, items)


def on_worker(function: Callable[..., T], *arguments: Any) -> T:
    """Return ``function(*arguments)``. On a cluster, one worker computes it on all its threads."""
    (result,) = map_workers(lambda _: function(*arguments), [None])
    return result
