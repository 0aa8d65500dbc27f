"""Matrix products inside a kernel, for tiles that are already in the CPU's cache.

BLAS repacks both factors at every call, which for a tile and a few centres costs as much as the
product. Here nothing is repacked. Each entry is summed in one order, wherever its row lies in a
tile, so results do not depend on how the rows were cut.

Factors of type int32 stand for pairs of int16 along the sum, which x86 multiplies at twice the rate
of float32. Their product is converted to the result's type.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from mvca_dask._core.block import Array
from mvca_dask._kernels.compiled import inlined

#: The side of the squares that are transposed. Widths are multiples of it.
SQUARE = 8
_FEATURES = binding.get_host_cpu_features()
FAST_PAIRS = bool(_FEATURES.get("avx2"))
#: Two registers. Four rows of sums this wide keep the multipliers busy.
STRIP_BYTES = 128 if _FEATURES.get("avx512f") else 64
STRIP_ROWS = 4
_FLAGS = ("contract",)


@inlined
def multiply(a: Array, b: Array, c: Array, keep: bool) -> None:
    """Set c to a·b, or add that to it. All are in C order, and the shapes are not checked."""
    width = STRIP_BYTES // a.itemsize
    wide = c.shape[1] - c.shape[1] % width
    for row in range(0, len(c), STRIP_ROWS):
        for column in range(0, wide, width):
            _wide_strip(a, b, c, row, column, keep)
        for column in range(wide, c.shape[1], SQUARE):
            _narrow_strip(a, b, c, row, column, keep)


@inlined
def transpose(a: Array, out: Array) -> None:
    for row in range(0, a.shape[0], SQUARE):
        for column in range(0, a.shape[1], SQUARE):
            _transpose_square(a, out, row, column)


def padded(size: int, multiple: int = SQUARE) -> int:
    return size + -size % multiple


def _address(builder: Any, array: Any, row: Any, column: Any, count: int = 0) -> Any:
    """Return a pointer to an entry, or to a vector of `count` entries."""
    offset = builder.add(builder.mul(row, builder.extract_value(array.shape, 1)), column)
    entry = builder.gep(array.data, [offset])
    vector = ir.VectorType(entry.type.pointee, count)
    return builder.bitcast(entry, vector.as_pointer()) if count else entry


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(picks))(picks))


def _arrays(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    pairs = zip(signature.args, arguments, strict=True)
    return [
        context.make_array(kind)(context, builder, value)
        for kind, value in pairs
        if isinstance(kind, types.Array)
    ]


def _add_product(builder: Any, total: Any, number: Any, vector: Any) -> Any:
    count = vector.type.count
    one = builder.insert_element(vector.type(None), number, ir.IntType(32)(0))
    factors = _shuffle(builder, one, one, [0] * count), vector
    if not isinstance(number.type, ir.IntType):
        return builder.fadd(total, builder.fmul(*factors, flags=_FLAGS), flags=_FLAGS)
    # LLVM knows this pattern as one instruction, pmaddwd.
    narrow, wide = (ir.VectorType(ir.IntType(bits), 2 * count) for bits in (16, 32))
    terms = builder.mul(*(builder.sext(builder.bitcast(f, narrow), wide) for f in factors))
    halves = (_shuffle(builder, terms, terms, list(range(i, 2 * count, 2))) for i in (0, 1))
    return builder.add(total, builder.add(*halves))


def _strip(count_for: Callable[[int], int]) -> Callable[..., None]:
    """Return an intrinsic that makes four rows of a product, `count_for(itemsize)` entries wide."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (a, b, c), (row, column, keep) = (
            _arrays(context, builder, signature, arguments),
            arguments[3:],
        )
        count, index = count_for(signature.args[0].dtype.bitwidth // 8), row.type
        # Past the last row, that row is made again.
        last = builder.sub(builder.extract_value(c.shape, 0), index(1))
        rows = [builder.add(row, index(step)) for step in range(STRIP_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]

        kind = ir.VectorType(a.data.type.pointee, count)
        entry, loop, end = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        term, sums = builder.phi(index), [builder.phi(kind) for _ in rows]
        vector = builder.load(_address(builder, b, term, column, count), align=1)
        totals = [
            _add_product(builder, total, builder.load(_address(builder, a, row, term)), vector)
            for row, total in zip(rows, sums, strict=True)
        ]
        following = builder.add(term, index(1))
        for phi, later in zip([term, *sums], [following, *totals], strict=True):
            phi.add_incoming(phi.type(None), entry)
            phi.add_incoming(later, loop)
        n_terms = builder.extract_value(a.shape, 1)
        builder.cbranch(builder.icmp_signed("<", following, n_terms), loop, end)

        builder.position_at_end(end)
        places = [_address(builder, c, row, column, count) for row in rows]
        held = [builder.load(place, align=1) for place in places]
        for total, before, place in zip(totals, held, places, strict=True):
            real = total if kind == before.type else builder.sitofp(total, before.type)
            builder.store(builder.select(keep, builder.fadd(before, real), real), place, align=1)
        return context.get_dummy_value()

    def typed(_: Any, a: Any, b: Any, c: Any, row: Any, column: Any, keep: Any) -> Any:
        fits = (
            a.dtype == b.dtype in (c.dtype, types.int32) and a.layout == b.layout == c.layout == "C"
        )
        return (types.none(a, b, c, types.intp, types.intp, types.boolean), emit) if fits else None

    return intrinsic(typed)


def _square(_: Any, a: Any, out: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, out = _arrays(context, builder, signature, arguments)
        row, column = arguments[2:]
        steps = [row.type(step) for step in range(SQUARE)]
        vectors = [
            builder.load(_address(builder, a, builder.add(row, step), column, SQUARE), align=1)
            for step in steps
        ]
        # Each round swaps one bit of the row's number with that bit of the column's.
        for bit in (4, 2, 1):
            low = [i + SQUARE - bit if i & bit else i for i in range(SQUARE)]
            high = [i + bit for i in low]
            vectors = [
                _shuffle(builder, vectors[i & ~bit], vectors[i | bit], high if i & bit else low)
                for i in range(SQUARE)
            ]
        for step, vector in zip(steps, vectors, strict=True):
            builder.store(
                vector, _address(builder, out, builder.add(column, step), row, SQUARE), align=1
            )
        return context.get_dummy_value()

    return types.none(a, out, types.intp, types.intp), emit


_wide_strip = _strip(lambda itemsize: STRIP_BYTES // itemsize)
_narrow_strip = _strip(lambda _: SQUARE)
_transpose_square: Callable[..., None] = intrinsic(_square)
