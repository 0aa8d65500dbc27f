"""Telling a column that varies from one that is constant but for rounding."""

import numpy as np
from numpy.typing import DTypeLike

from mvca_dask._core.block import Array


def resolution_of(*dtypes: DTypeLike) -> float:
    """Return the relative rounding of values that have been held in each of these types."""
    coarse = any(np.dtype(dtype).kind == "f" and np.dtype(dtype).itemsize < 8 for dtype in dtypes)
    return float(np.finfo(np.float32 if coarse else np.float64).eps)


def rounding_of(sizes: Array, resolution: float) -> Array:
    """Return the deviation that some arithmetic can leave in values of these sizes."""
    return np.asarray(max(4 * resolution, 1e-14) * np.abs(sizes))


def standard_divisors(mean: Array, variance: Array, resolution: float) -> Array:
    """Return each column's standard deviation, or 1 if it is constant but for rounding.

    The rounding of a large constant would show beside columns of unit variance. Such a column is
    divided by its size.
    """
    deviation = np.sqrt(variance)
    if_constant = np.where(deviation > 1e-3, np.abs(mean), 1.0)
    return np.where(deviation > rounding_of(mean, resolution), deviation, if_constant)
