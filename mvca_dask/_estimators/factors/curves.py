"""Comparing components with an outside curve, such as sampled blood."""

from typing import Any

import numpy as np

from mvca_dask._core.block import Array
from mvca_dask._core.errors import InputError
from mvca_dask._matrix.aligned import match_columns
from mvca_dask._matrix.axes import Axes

# On the simulated PET phantom, Unmixing's blood is 2 to 4% off its samples, and NMF's 9 to 19%. In
# a real scan's regions and a real DCE series, which have no pure blood, it is over 40% off.
MOST_MISFIT = 0.25
# Misfits that differ by less than the noise of samples drawn by hand cannot be told apart.
LEAST_LEAD = 0.03


def over_columns(curve: Any, features: Axes) -> Array:
    """Return a curve's values for the columns that were fitted."""
    values = np.asarray(match_columns(curve, features, "The curve"), dtype=np.float64)
    if features.keep is not None and values.shape == (features.size,):
        values = values[features.keep]
    if values.shape != (features.n_kept,) or np.isinf(values).any():
        raise InputError(
            f"The curve must be {features.n_kept} finite values, NaN where not sampled; it has "
            f"the shape {values.shape}."
        )
    return values


def compare(H: Array, curve: Array) -> tuple[Array, Array]:
    """Return each component's best factor f ≥ 0, and ‖f·h − curve‖/‖curve‖ over the samples."""
    sampled = ~np.isnan(curve)
    H, curve = H[:, sampled], curve[sampled]
    if not curve.any():
        raise InputError("The curve has no sample other than zero, so it gives no scale.")
    squares = np.vecdot(H, H)
    factors = np.maximum(H @ curve, 0) / np.where(squares > 0, squares, 1)
    return factors, np.linalg.norm(factors[:, None] * H - curve, axis=1) / np.linalg.norm(curve)


def closest(misfits: Array, curve: Array) -> int:
    """Return the component that is the curve, or refuse if the samples single out none."""
    best, *others = np.argsort(misfits, kind="stable").tolist()
    samples = f"the curve's samples ({np.isfinite(curve).sum()} of {len(curve)} columns)"
    by_number = "To scale one anyway, give its number to rescale, or to --rescale."
    if misfits[best] > MOST_MISFIT:
        raise InputError(
            f"No component is this curve: the closest, {best}, is {misfits[best]:.0%} off "
            f"{samples}, where {MOST_MISFIT:.0%} is the limit. Fit rows that are nearly pure in "
            "it, as a large vessel's voxels are in blood, or hold the curve as a component with "
            f"NMF's fixed_components. {by_number}"
        )
    if others and misfits[others[0]] < misfits[best] + LEAST_LEAD:
        raise InputError(
            f"Components {best} and {others[0]} are about as close to {samples}: "
            f"{misfits[best]:.1%} and {misfits[others[0]]:.1%} off. Give samples where they "
            f"differ, as at blood's early peak. {by_number}"
        )
    return int(best)
