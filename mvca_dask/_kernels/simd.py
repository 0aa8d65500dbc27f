"""Lanes: a few floats that a kernel treats as one value, held in the CPU's vector registers.

LLVM vectorises long loops by itself, but not the short ones over a row's components. It splits
lanes into whatever registers the CPU has. Lanes take + − × ÷ with each other and with numbers.
Nothing here checks bounds, and nothing works outside a kernel.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FLAGS = ("contract", "nsz")


class _Vector(types.Type):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _Vector) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        vector = ir.VectorType(element, lanes.count)
        super().__init__(manager, lanes, vector)  # type: ignore[no-untyped-call]


def loader(count: int) -> Callable[..., Any]:
    """Return ``load(array, row, column)``, which gives `count` values of a 2-D array in C order.

    An array of one dimension stands for one whose columns are all the same.
    """

    def load(_: Any, array: Any, row: Any, column: Any) -> Any:
        lanes = _Vector(array.dtype, count)

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = _address(context, builder, signature, arguments)
            if array.ndim == 1:
                return _as_lanes(context, builder, builder.load(address), array.dtype, lanes)
            vector = context.get_value_type(lanes)
            return builder.load(builder.bitcast(address, vector.as_pointer()), align=1)

        return (lanes(array, types.intp, types.intp), emit) if array.layout == "C" else None

    return intrinsic(load)


def _store(_: Any, array: Any, row: Any, column: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, vector = _address(context, builder, signature, arguments), arguments[3]
        builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=1)
        return context.get_dummy_value()

    fits = (array.layout, array.ndim, array.dtype) == ("C", 2, lanes.dtype)
    return (types.none(array, types.intp, types.intp, lanes), emit) if fits else None


def _prefetch(_: Any, array: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        byte, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [byte, flag, flag, flag])
        address = builder.bitcast(_address(context, builder, signature, arguments), byte)
        # To be read, into every cache, as data.
        hint = [address, flag(0), flag(3), flag(1)]
        builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", (), shape), hint)
        return context.get_dummy_value()

    return types.none(array, types.intp, types.intp), emit


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    offset = arguments[1]
    if signature.args[0].ndim == 2:
        width = builder.extract_value(array.shape, 1)
        offset = builder.add(builder.mul(offset, width), arguments[2])
    return builder.gep(array.data, [offset])


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any, lanes: _Vector) -> Any:
    if kind == lanes:
        return value
    blank, index = context.get_value_type(lanes)(ir.Undefined), ir.IntType(32)
    first = builder.insert_element(blank, context.cast(builder, value, kind, lanes.dtype), index(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(index, lanes.count)(None))


def _common(*kinds: Any) -> Any:
    """Return the one type of lanes among numbers, or None."""
    others = {kind for kind in kinds if not isinstance(kind, types.Number)}
    return others.pop() if len(others) == 1 and isinstance(next(iter(others)), _Vector) else None


def _lane_by_lane(operation: Callable[..., Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        lanes = signature.return_type
        return operation(builder, *(_as_lanes(context, builder, *pair, lanes) for pair in pairs))

    return emit


def _arithmetic(instruction: str, *functions: Any) -> None:
    emit = _lane_by_lane(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_FLAGS))
    for function in functions:
        type_callable(function)(lambda _: lambda first, second: _common(first, second))
        for kinds in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
            lower_builtin(function, *kinds)(emit)


def _if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def choose(builder: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), c, d)

    lanes = _common(left, right, then, otherwise)
    return lanes and (lanes(left, right, then, otherwise), _lane_by_lane(choose))


def _call(name: str, lanes: _Vector, builder: Any, vector: Any) -> Any:
    name = f"llvm.{name}.v{lanes.count}f{lanes.dtype.bitwidth}"
    shape = ir.FunctionType(vector.type, [vector.type])
    return builder.call(builder.module.declare_intrinsic(name, (), shape), [vector])


def _sqrt(_: Any, lanes: Any) -> Any:
    return lanes(lanes), _lane_by_lane(partial(_call, "sqrt", lanes))


def _power(_: Any, lanes: Any, exponent: Any) -> Any:
    """x^p = 2^(p·log₂x). Both steps take the power of two from the bits, and the rest by series."""
    narrow = lanes.dtype.bitwidth == 32
    fraction_bits, bias, log_terms, exp_terms = (23, 127, 5, 8) if narrow else (52, 1023, 11, 14)
    integers = ir.VectorType(ir.IntType(lanes.dtype.bitwidth), lanes.count)

    def raised(builder: Any, x: Any, p: Any) -> Any:
        def real(value: float) -> Any:
            return x.type([float(value)] * lanes.count)

        def whole(value: int) -> Any:
            return integers([value] * lanes.count)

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
        n = _call("rint", lanes, builder, y)
        terms = [math.log(2) ** n / math.factorial(n) for n in range(exp_terms)]
        scale = builder.shl(builder.add(builder.fptosi(n, integers), whole(bias)), place)
        result = builder.fmul(series(builder.fsub(y, n), terms), builder.bitcast(scale, x.type))
        normal = builder.and_(
            builder.fcmp_ordered(">=", x, real(2.0 ** (1 - bias))),
            builder.fcmp_ordered(">", y, real(1 - bias)),
        )
        return builder.select(normal, result, real(0))

    return lanes(lanes, exponent), _lane_by_lane(raised)


_arithmetic("fadd", operator.add, operator.iadd)
_arithmetic("fsub", operator.sub, operator.isub)
_arithmetic("fmul", operator.mul, operator.imul)
_arithmetic("fdiv", operator.truediv)
#: ``store(array, row, column, lanes)``
store: Callable[..., None] = intrinsic(_store)
#: ``prefetch(array, row, column)`` asks for a cache line ahead of its use.
prefetch: Callable[..., None] = intrinsic(_prefetch)
#: ``if_less(left, right, then, otherwise)``, lane by lane.
if_less: Callable[..., Any] = intrinsic(_if_less)
sqrt: Callable[..., Any] = intrinsic(_sqrt)
#: ``power(lanes, number)``, for results of at most 1. It is 0 where either is subnormal.
power: Callable[..., Any] = intrinsic(_power)
