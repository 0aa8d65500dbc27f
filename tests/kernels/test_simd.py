import numpy as np
import pytest
from numba import njit
from numpy.testing import assert_allclose

from mvca_dask._kernels.simd import loader, power, store

load = loader(16)


@njit
def raise_rows(values, exponent):
    for row in range(len(values)):
        store(values, row, 0, power(load(values, row, 0), exponent))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("exponent", [0.01, 1 / 0.3, 1000.0, -0.3, -9.0])
def test_power_is_numpys(dtype, exponent):
    limits = np.finfo(dtype)
    bases = np.geomspace(4 * limits.tiny, 1, 3200) if exponent > 0 else np.linspace(1, 900, 3200)
    values = np.append(bases, [0 if exponent > 0 else 1] * 16).astype(dtype).reshape(-1, 16)
    expected = values.astype(float) ** float(np.array(exponent, dtype))
    raise_rows(values, exponent)
    # The rounding of p·log x is a share of the result that grows with its logarithm.
    assert_allclose(values, expected, rtol=3 * limits.eps * limits.maxexp, atol=2 * limits.tiny)
    assert_allclose(values, expected, rtol=0, atol=3 * limits.eps)
