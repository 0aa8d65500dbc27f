"""TEMPORARY."""

from mvca_dask._matrix.matrix import labelled_like, model_of, note_model

__all__ = ["labelled_like", "model_of", "note_model"]
