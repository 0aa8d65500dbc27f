"""SIMD vectors: a few floats that a kernel treats as one value, held in the CPU's registers.

LLVM vectorises long loops by itself, but not the short ones over a row's components. It splits a
vector into whatever registers the CPU has. Vectors take + − × ÷ with each other and with numbers.
Nothing here checks bounds, and nothing works outside a kernel.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

#: The width of an array for `load_row` is a multiple of this.
ROW_MULTIPLE = 8
_FLAGS = ("contract", "nsz")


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

    An array of one dimension stands for one whose columns are all the same.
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
    return (0,) * int(array.shape[1] // ROW_MULTIPLE)


def _load_row(_: Any, array: Any, row: Any, width: Any) -> Any:
    kind = _Vector(array.dtype, ROW_MULTIPLE * len(width))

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
            places = ir.VectorType(ir.IntType(32), half)
            halves = (places(list(range(first, first + half))) for first in (0, half))
            vector = add(*(builder.shuffle_vector(vector, vector, some) for some in halves))
        return builder.extract_element(vector, ir.IntType(32)(0))

    return kind.dtype(kind), emit


def _prefetch(_: Any, array: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _ask_for(builder, _address(context, builder, signature, arguments), 0)
        return context.get_dummy_value()

    return types.none(array, types.intp, types.intp), emit


def _prefetch_row(_: Any, array: Any, row: Any, width: Any) -> Any:
    count = ROW_MULTIPLE * len(width)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.gep(values, [builder.mul(arguments[1], arguments[1].type(count))])
        for offset in range(0, count * array.dtype.bitwidth // 8, 64):
            _ask_for(builder, address, offset)
        return context.get_dummy_value()

    return types.none(array, types.intp, width), emit


def _ask_for(builder: Any, address: Any, offset: int) -> None:
    """Prefetch the cache line so many bytes past an address."""
    byte, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
    shape = ir.FunctionType(ir.VoidType(), [byte, flag, flag, flag])
    # To be read, into every cache, as data.
    hint = [builder.gep(builder.bitcast(address, byte), [flag(offset)]), flag(0), flag(3), flag(1)]
    builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", (), shape), hint)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    offset = arguments[1]
    if signature.args[0].ndim == 2:
        width = builder.extract_value(array.shape, 1)
        offset = builder.add(builder.mul(offset, width), arguments[2])
    return builder.gep(array.data, [offset])


def _parts(context: Any, builder: Any, value: Any, given: Any, kind: _Vector) -> list[Any]:
    """Return the parts of a vector, or of one that repeats a number."""
    if given == kind:
        return list(cgutils.unpack_tuple(builder, value))
    parts, index = context.get_value_type(kind), ir.IntType(32)
    blank = parts.element(ir.Undefined)
    first = builder.insert_element(blank, context.cast(builder, value, given, kind.dtype), index(0))
    return int(parts.count) * [
        builder.shuffle_vector(first, blank, ir.VectorType(index, kind.part)(None))
    ]


def _common(*kinds: Any) -> Any:
    """Return the one type of vector among numbers, or None."""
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


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul, operator.imul)
_arithmetic("fdiv", operator.truediv)
#: ``load_row(array, row, width_of(array))`` gives a whole row. Each width is compiled anew.
load_row: Callable[..., Any] = intrinsic(_load_row)
#: ``total(vector)`` is the sum of its elements.
total: Callable[..., Any] = intrinsic(_total)
#: ``store(array, row, column, vector)``
store: Callable[..., None] = intrinsic(_store)
#: ``prefetch(array, row, column)`` asks for a cache line ahead of its use.
prefetch: Callable[..., None] = intrinsic(_prefetch)
#: ``prefetch_row(array, row, width_of(array))`` asks for all that `load_row` would read.
prefetch_row: Callable[..., None] = intrinsic(_prefetch_row)
#: ``if_less(left, right, then, otherwise)``, element by element.
if_less: Callable[..., Any] = intrinsic(_if_less)
sqrt: Callable[..., Any] = intrinsic(_sqrt)
#: ``power(vector, number)``, for results that do not overflow. It is 0 where either is subnormal.
power: Callable[..., Any] = intrinsic(_power)
