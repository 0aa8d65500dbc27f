# TEMPORARY
from mvca_dask._kernels.simd import FAST_PAIRS, STRIP_BYTES, multiply, transpose
from mvca_dask._kernels.tiles import WIDTH_MULTIPLE, padded

SQUARE = WIDTH_MULTIPLE
__all__ = ["FAST_PAIRS", "SQUARE", "STRIP_BYTES", "multiply", "padded", "transpose"]
