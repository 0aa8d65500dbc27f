"""numba and BLAS: the building blocks of the methods' inner loops."""
