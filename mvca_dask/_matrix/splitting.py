"""TEMPORARY."""

from mvca_dask._matrix.opening import Features, feature_axes, split_axes

__all__ = ["Features", "feature_axes", "split_axes"]
