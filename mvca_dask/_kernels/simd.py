"""SIMD vectors and small matrix products, for use inside compiled kernels.

A vector is a few floats that a kernel treats as one value, held in the CPU's registers. LLVM
vectorises long loops by itself, but not the short ones over a row's k components. Vectors take
+ − × ÷ with each other and with numbers. The operations are listed at the end of the file.

Each operation is a numba intrinsic: a function that is given the types of its arguments, and
returns a signature and `emit`, which writes the LLVM instructions. Nothing here checks bounds, and
nothing works outside a kernel.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from mvca_dask._core.block import Array
from mvca_dask._kernels.compiled import inlined
from mvca_dask._kernels.tiles import WIDTH_MULTIPLE

_FEATURES = binding.get_host_cpu_features()
#: Whether the CPU multiplies pairs of int16 at twice the rate of float32. See `multiply`.
FAST_PAIRS = bool(_FEATURES.get("avx2"))
#: `multiply` computes a strip of the product at a time: four rows, each two registers wide. That
#: many independent sums keep the CPU's multipliers busy.
STRIP_ROWS = 4
STRIP_BYTES = 128 if _FEATURES.get("avx512f") else 64
_FLAGS = ("contract", "nsz")
_INT32 = ir.IntType(32)


class _Vector(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        # Across a branch, LLVM breaks a vector into single numbers unless its length is a power of
        # two. So a value is an array of parts that have such a length.
        self.part = count & -count
        super().__init__(f"Vector({dtype}, {count})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Vector) -> None:
        part = ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.part)
        parts = ir.ArrayType(part, kind.count // kind.part)
        super().__init__(manager, kind, parts)  # type: ignore[no-untyped-call]


def loader(count: int) -> Callable[..., Any]:
    """Return ``load(array, row, column)``, which gives `count` values of a 2-D array in C order.

    Of a 1-D array it gives array[row], repeated `count` times.
    """

    def load(_: Any, array: Any, row: Any, column: Any) -> Any:
        kind = _Vector(array.dtype, count)

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = _address(context, builder, signature, arguments)
            if array.ndim == 2:
                return _read(context, builder, address, kind)
            value = builder.load(address)
            return cgutils.pack_array(builder, _parts(context, builder, value, array.dtype, kind))

        return (kind(array, types.intp, types.intp), emit) if array.layout == "C" else None

    return intrinsic(load)


def width_of(array: Any) -> tuple[int, ...]:
    """Return an array's width for `load_row`, as a value whose type tells it to the compiler."""
    return (0,) * int(array.shape[1] // WIDTH_MULTIPLE)


def _load_row(_: Any, array: Any, row: Any, width: Any) -> Any:
    kind = _Vector(array.dtype, WIDTH_MULTIPLE * len(width))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = context.make_array(array)(context, builder, arguments[0]).data
        offset = builder.mul(arguments[1], arguments[1].type(kind.count))
        return _read(context, builder, builder.gep(values, [offset]), kind)

    return (kind(array, types.intp, width), emit) if array.layout == "C" else None


def _read(context: Any, builder: Any, address: Any, kind: _Vector) -> Any:
    pointer = builder.bitcast(address, context.get_value_type(kind).as_pointer())
    return builder.load(pointer, align=1)


def _store(_: Any, array: Any, row: Any, column: Any, kind: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, vector = _address(context, builder, signature, arguments), arguments[3]
        builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=1)
        return context.get_dummy_value()

    fits = (array.layout, array.ndim, array.dtype) == ("C", 2, kind.dtype)
    return (types.none(array, types.intp, types.intp, kind), emit) if fits else None


def _total(_: Any, kind: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        add = partial(builder.fadd, flags=_FLAGS)
        vector = reduce(add, cgutils.unpack_tuple(builder, arguments[0]))
        while half := vector.type.count // 2:
            halves = (list(range(first, first + half)) for first in (0, half))
            vector = add(*(_shuffle(builder, vector, vector, picks) for picks in halves))
        return builder.extract_element(vector, _INT32(0))

    return kind.dtype(kind), emit


def _prefetch(_: Any, array: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _prefetch_line(builder, _address(context, builder, signature, arguments), 0)
        return context.get_dummy_value()

    return types.none(array, types.intp, types.intp), emit


def _prefetch_row(_: Any, array: Any, row: Any, width: Any) -> Any:
    count = WIDTH_MULTIPLE * len(width)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.gep(values, [builder.mul(arguments[1], arguments[1].type(count))])
        for offset in range(0, count * array.dtype.bitwidth // 8, 64):
            _prefetch_line(builder, address, offset)
        return context.get_dummy_value()

    return types.none(array, types.intp, width), emit


def _prefetch_line(builder: Any, address: Any, offset: int) -> None:
    """Prefetch the cache line that lies `offset` bytes past an address."""
    byte, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
    shape = ir.FunctionType(ir.VoidType(), [byte, flag, flag, flag])
    # The flags mean: for reading, into every level of cache, as data.
    hint = [builder.gep(builder.bitcast(address, byte), [flag(offset)]), flag(0), flag(3), flag(1)]
    builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", (), shape), hint)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return a pointer to array[row, column], or array[row] if 1-D, for arguments in that order."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    if signature.args[0].ndim == 2:
        return _entry(builder, array, arguments[1], arguments[2])
    return builder.gep(array.data, [arguments[1]])


def _parts(context: Any, builder: Any, value: Any, given: Any, kind: _Vector) -> list[Any]:
    """Return the parts of a vector, or of one that repeats a number."""
    if given == kind:
        return list(cgutils.unpack_tuple(builder, value))
    number = context.cast(builder, value, given, kind.dtype)
    return kind.count // kind.part * [_repeated(builder, number, kind.part)]


def _repeated(builder: Any, number: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, count)(None), number, _INT32(0))
    return _shuffle(builder, first, first, [0] * count)


def _common(*kinds: Any) -> Any:
    """Return the vector type of operands that are all numbers or of that one type, else None."""
    others = {kind for kind in kinds if not isinstance(kind, types.Number)}
    return others.pop() if len(others) == 1 and isinstance(next(iter(others)), _Vector) else None


def _elementwise(operation: Callable[..., Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        operands = [_parts(context, builder, *pair, signature.return_type) for pair in pairs]
        results = [operation(builder, *parts) for parts in zip(*operands, strict=True)]
        return cgutils.pack_array(builder, results)

    return emit


def _arithmetic(instruction: str, *functions: Any) -> None:
    emit = _elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FLAGS))
    for function in functions:
        type_callable(function)(lambda _: lambda first, second: _common(first, second))
        for kinds in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
            lower_builtin(function, *kinds)(emit)


def _if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def choose(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), c, d)

    kind = _common(left, right, then, otherwise)
    return kind and (kind(left, right, then, otherwise), _elementwise(choose))


def _call(name: str, kind: _Vector, builder: Any, vector: Any) -> Any:
    name = f"llvm.{name}.v{kind.part}f{kind.dtype.bitwidth}"
    shape = ir.FunctionType(vector.type, [vector.type])
    return builder.call(builder.module.declare_intrinsic(name, (), shape), [vector])


def _sqrt(_: Any, kind: Any) -> Any:
    return kind(kind), _elementwise(partial(_call, "sqrt", kind))


def _power(_: Any, kind: Any, exponent: Any) -> Any:
    """x^p = 2^(p·log₂x). Both steps take the power of two from the bits, and the rest by series."""
    narrow = kind.dtype.bitwidth == 32
    fraction_bits, bias, log_terms, exp_terms = (23, 127, 5, 8) if narrow else (52, 1023, 11, 14)
    integers = ir.VectorType(ir.IntType(kind.dtype.bitwidth), kind.part)

    def raised(builder: Any, x: Any, p: Any) -> Any:
        def real(value: float) -> Any:
            return x.type([float(value)] * kind.part)

        def whole(value: int) -> Any:
            return integers([value] * kind.part)

        def series(z: Any, terms: list[float]) -> Any:
            total = real(terms[-1])
            for term in terms[-2::-1]:
                total = builder.fadd(builder.fmul(total, z, flags=_FLAGS), real(term), flags=_FLAGS)
            return total

        # x = 2ᵉ·f with f between √½ and √2, and log f = 2·atanh((f − 1)/(f + 1)).
        bits, place = builder.bitcast(x, integers), whole(fraction_bits)
        e = builder.ashr(builder.sub(bits, builder.bitcast(real(0.5**0.5), integers)), place)
        f = builder.bitcast(builder.sub(bits, builder.shl(e, place)), x.type)
        z = builder.fdiv(builder.fsub(f, real(1)), builder.fadd(f, real(1)))
        odd = series(builder.fmul(z, z), [2 / (2 * n + 1) / math.log(2) for n in range(log_terms)])
        y = builder.fmul(p, builder.fadd(builder.sitofp(e, x.type), builder.fmul(z, odd)))
        n = _call("rint", kind, builder, y)
        terms = [math.log(2) ** n / math.factorial(n) for n in range(exp_terms)]
        scale = builder.shl(builder.add(builder.fptosi(n, integers), whole(bias)), place)
        result = builder.fmul(series(builder.fsub(y, n), terms), builder.bitcast(scale, x.type))
        normal = builder.and_(
            builder.fcmp_ordered(">=", x, real(2.0 ** (1 - bias))),
            builder.fcmp_ordered(">", y, real(1 - bias)),
        )
        return builder.select(normal, result, real(0))

    return kind(kind, exponent), _elementwise(raised)


@inlined
def multiply(a: Array, b: Array, c: Array, keep: bool) -> None:
    """Set c to a @ b, or add that to c if `keep`. All are in C order, and c's width is padded.

    BLAS repacks both factors at every call, which for a tile and a few centres costs as much as the
    product. This repacks nothing. It also sums each entry in the same order wherever its row lies
    in the tile, so results do not depend on how the rows were cut.

    In factors of type int32, each value stands for two consecutive int16 terms of the inner sum.
    """
    width = STRIP_BYTES // a.itemsize
    wide = c.shape[1] - c.shape[1] % width
    for row in range(0, len(c), STRIP_ROWS):
        for column in range(0, wide, width):
            _wide_strip(a, b, c, row, column, keep)
        for column in range(wide, c.shape[1], WIDTH_MULTIPLE):
            _narrow_strip(a, b, c, row, column, keep)


@inlined
def transpose(a: Array, out: Array) -> None:
    """Set out to a.T. Both sides of `a` are multiples of 8."""
    for row in range(0, a.shape[0], WIDTH_MULTIPLE):
        for column in range(0, a.shape[1], WIDTH_MULTIPLE):
            _transpose_square(a, out, row, column)


def _entry(builder: Any, array: Any, row: Any, column: Any, count: int = 0) -> Any:
    """Return a pointer to array[row, column], or to a vector of `count` entries from there."""
    offset = builder.add(builder.mul(row, builder.extract_value(array.shape, 1)), column)
    entry = builder.gep(array.data, [offset])
    vector = ir.VectorType(entry.type.pointee, count)
    return builder.bitcast(entry, vector.as_pointer()) if count else entry


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(picks))(picks))


def _arrays(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    pairs = zip(signature.args, arguments, strict=False)
    return [context.make_array(kind)(context, builder, value) for kind, value in pairs]


def _add_product(builder: Any, total: Any, number: Any, vector: Any) -> Any:
    """Emit total + number·vector."""
    count = vector.type.count
    factors = _repeated(builder, number, count), vector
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
        a, b, c = _arrays(context, builder, signature, arguments[:3])
        row, column, keep = arguments[3:]
        count, index = count_for(signature.args[0].dtype.bitwidth // 8), row.type
        # A strip that reaches past the last row computes that row again instead.
        last = builder.sub(builder.extract_value(c.shape, 0), index(1))
        rows = [builder.add(row, index(step)) for step in range(STRIP_ROWS)]
        rows = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]

        kind = ir.VectorType(a.data.type.pointee, count)
        sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in rows]
        with cgutils.for_range(builder, builder.extract_value(a.shape, 1)) as loop:
            vector = builder.load(_entry(builder, b, loop.index, column, count), align=1)
            for row, total in zip(rows, sums, strict=True):
                number = builder.load(_entry(builder, a, row, loop.index))
                builder.store(_add_product(builder, builder.load(total), number, vector), total)

        places = [_entry(builder, c, row, column, count) for row in rows]
        held = [builder.load(place, align=1) for place in places]
        for total, before, place in zip(map(builder.load, sums), held, places, strict=True):
            real = total if kind == before.type else builder.sitofp(total, before.type)
            builder.store(builder.select(keep, builder.fadd(before, real), real), place, align=1)
        return context.get_dummy_value()

    def typed(_: Any, a: Any, b: Any, c: Any, row: Any, column: Any, keep: Any) -> Any:
        fits = a.dtype == b.dtype in (c.dtype, types.int32)
        fits &= a.layout == b.layout == c.layout == "C"
        return (types.none(a, b, c, types.intp, types.intp, types.boolean), emit) if fits else None

    return intrinsic(typed)


def _square(_: Any, a: Any, out: Any, row: Any, column: Any) -> Any:
    """Transpose the 8×8 square of `a` that starts at (row, column) into `out`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, out = _arrays(context, builder, signature, arguments[:2])
        row, column = arguments[2:]
        steps = [row.type(step) for step in range(WIDTH_MULTIPLE)]
        places = [_entry(builder, a, builder.add(row, i), column, WIDTH_MULTIPLE) for i in steps]
        vectors = [builder.load(place, align=1) for place in places]
        # Each round swaps one bit of the row's number with that bit of the column's.
        for bit in (4, 2, 1):
            low = [i + WIDTH_MULTIPLE - bit if i & bit else i for i in range(WIDTH_MULTIPLE)]
            high = [i + bit for i in low]
            vectors = [
                _shuffle(builder, vectors[i & ~bit], vectors[i | bit], high if i & bit else low)
                for i in range(WIDTH_MULTIPLE)
            ]
        for step, vector in zip(steps, vectors, strict=True):
            place = _entry(builder, out, builder.add(column, step), row, WIDTH_MULTIPLE)
            builder.store(vector, place, align=1)
        return context.get_dummy_value()

    return types.none(a, out, types.intp, types.intp), emit


_wide_strip = _strip(lambda itemsize: STRIP_BYTES // itemsize)
_narrow_strip = _strip(lambda _: WIDTH_MULTIPLE)
_transpose_square: Callable[..., None] = intrinsic(_square)
_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul, operator.imul)
_arithmetic("fdiv", operator.truediv)
#: ``load_row(array, row, width_of(array))`` gives a whole row. Each width is compiled anew.
load_row: Callable[..., Any] = intrinsic(_load_row)
#: ``total(vector)`` is the sum of its elements.
total: Callable[..., Any] = intrinsic(_total)
#: ``store(array, row, column, vector)`` writes to a 2-D array in C order.
store: Callable[..., None] = intrinsic(_store)
#: ``prefetch(array, row, column)`` asks for a cache line ahead of its use.
prefetch: Callable[..., None] = intrinsic(_prefetch)
#: ``prefetch_row(array, row, width_of(array))`` asks for all that `load_row` would read.
prefetch_row: Callable[..., None] = intrinsic(_prefetch_row)
#: ``if_less(left, right, then, otherwise)`` is ``np.where(left < right, then, otherwise)``.
if_less: Callable[..., Any] = intrinsic(_if_less)
sqrt: Callable[..., Any] = intrinsic(_sqrt)
#: ``power(x, p)`` is xᵖ, which must not overflow. It is 0 where x or the result is subnormal.
power: Callable[..., Any] = intrinsic(_power)
