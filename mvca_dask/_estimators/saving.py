"""TEMPORARY."""

from mvca_dask._estimators.parameters import checkpoint_of

__all__ = ["checkpoint_of"]
