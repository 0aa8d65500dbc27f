"""BLAS's matrix product, called from inside a kernel.

A kernel can then work through a whole block in tiles small enough for the fastest cache, without
taking the GIL. numba's own `dot` would do too, but takes longer to compile than our kernels do.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import get_cython_function_address, intrinsic


@cache
def routine(dtype: np.dtype[Any]) -> int:
    """Return the address of the routine. As an argument, it stays out of the cached code."""
    name = "sgemm" if dtype == np.float32 else "dgemm"
    return int(get_cython_function_address("scipy.linalg.cython_blas", name))


def _gemm(_: Any, address: Any, a: Any, flip_a: Any, b: Any, flip_b: Any, c: Any, keep: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, a, flip_a, b, flip_b, c, keep = arguments
        a, b, c = (
            context.make_array(signature.args[place])(context, builder, arguments[place])
            for place in (1, 3, 5)
        )

        def side(array: Any, axis: int) -> Any:
            return builder.trunc(builder.extract_value(array.shape, axis), ir.IntType(32))

        def letter(flip: Any) -> Any:
            return builder.select(flip, *(ir.IntType(8)(ord(name)) for name in "TN"))

        def reference(value: Any) -> Any:
            if isinstance(value.type, ir.PointerType):
                return value
            with builder.goto_entry_block():
                slot = builder.alloca(value.type)
            builder.store(value, slot)
            return slot

        # Fortran sees every array transposed, so it is asked for cᵀ = bᵀaᵀ.
        values = (
            letter(flip_b), letter(flip_a),
            side(c, 1), side(c, 0), builder.select(flip_a, side(a, 0), side(a, 1)),
            keep.type(1), b.data, side(b, 1), a.data, side(a, 1), keep, c.data, side(c, 1),
        )  # fmt: skip
        references = [reference(value) for value in values]
        shape = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in references])
        builder.call(builder.inttoptr(address, shape.as_pointer()), references)
        return context.get_dummy_value()

    if not a == b == c == types.Array(c.dtype, 2, "C"):
        return None
    return types.none(types.intp, a, types.boolean, b, types.boolean, c, c.dtype), emit


#: ``gemm(routine, a, flip_a, b, flip_b, c, keep)`` sets c to a·b + keep·c, where a factor that is
#: flipped counts as transposed. The arrays are in C order, and their shapes are not checked.
gemm: Callable[..., None] = intrinsic(_gemm)
