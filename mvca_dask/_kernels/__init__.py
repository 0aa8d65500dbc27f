"""Building blocks of the methods' inner loops. `tiles` and `columns` do not import numba."""
