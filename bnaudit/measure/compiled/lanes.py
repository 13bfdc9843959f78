"""SIMD vectors of float64 for compiled code, with the usual operators.

LLVM's own vectoriser cannot give each lane a channel of its own, and that is how channels-last data lies.
Wherever a function takes lanes, a plain float stands for that value in every lane.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from bnaudit.system import jit
from bnaudit.system.jit import types

Lanes = Any
Mask = Any  # a truth value in each lane

_chosen = numba.config.CPU_FEATURES
_FEATURES = (codegen.get_host_cpu_features() if _chosen is None else _chosen).split(",")
# Two registers, whose chains of dependent steps then overlap.
WIDTH = 16 if "+avx512f" in _FEATURES else 8
# Without the instruction LLVM would call a library routine, which is not there to be linked.
_CONVERTS_HALVES = "+f16c" in _FEATURES or "+fp-armv8" in _FEATURES


def _vector(element: Any) -> Any:
    return ir.VectorType(element, WIDTH)


_I32 = ir.IntType(32)
_DOUBLES, _SINGLES, _WORDS = _vector(ir.DoubleType()), _vector(ir.FloatType()), _vector(ir.IntType(64))


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_LANES, _MASK = _VectorType("lanes"), _VectorType("mask")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, own: Any) -> None:
        super().__init__(manager, own, _DOUBLES if own == _LANES else _vector(ir.IntType(1)))


def _spread(builder: Any, value: Any) -> Any:
    if value.type != ir.DoubleType():
        return value
    blank = ir.Constant(_DOUBLES, ir.Undefined)
    first = builder.insert_element(blank, value, _I32(0))
    return builder.shuffle_vector(first, blank, ir.Constant(_vector(_I32), None))


def _call(builder: Any, name: str, result: Any, *arguments: Any, flags: tuple[str, ...] = ()) -> Any:
    declared = ir.FunctionType(result, [argument.type for argument in arguments])
    suffix = f"v{WIDTH}f64" if arguments[-1].type == _DOUBLES else "f64"
    function = cgutils.get_or_insert_function(builder.module, declared, f"llvm.{name}.{suffix}")
    return builder.call(function, arguments, fastmath=flags)


def _operator(function: Any, operand: Any, result: Any, build: Callable[..., Any]) -> None:
    """Teach numba a function of two, of which at least one is a vector."""
    pairs = [(operand, operand)]
    if operand == _LANES:
        pairs += (_LANES, types.float64), (types.float64, _LANES)
    type_callable(function)(lambda _: lambda a, b: result if (a, b) in pairs else None)
    for pair in pairs:
        lower_builtin(function, *pair)(lambda _, b, __, values: build(b, *(_spread(b, v) for v in values)))


def _comparison(symbol: str) -> Callable[..., Any]:
    return lambda b, x, y: (b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered)(symbol, x, y)


for _function, _method in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul")):
    _operator(_function, _LANES, _LANES, getattr(ir.IRBuilder, _method))
for _function, _symbol in ((operator.le, "<="), (operator.gt, ">"), (operator.ne, "!=")):
    _operator(_function, _LANES, _MASK, _comparison(_symbol))
_operator(operator.and_, _MASK, _MASK, ir.IRBuilder.and_)
_operator(operator.or_, _MASK, _MASK, ir.IRBuilder.or_)
_operator(operator.eq, _MASK, _MASK, lambda b, x, y: b.icmp_unsigned("==", x, y))
for _unary in (abs, operator.neg):
    type_callable(_unary)(lambda _: lambda a: _LANES if a == _LANES else None)
lower_builtin(abs, _LANES)(lambda _, b, __, values: _call(b, "fabs", _DOUBLES, *values))
lower_builtin(operator.neg, _LANES)(lambda _, b, __, values: b.fneg(*values))


def _function_of(result: Any, build: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled function that `build` emits. With no `result`, it gives lanes only if it is given some."""

    def define(context: Any, *given: Any) -> Any:
        kinds = given[0] if len(given) == 1 and isinstance(given[0], types.BaseTuple) else given
        returned = result or (_LANES if _LANES in kinds or _MASK in kinds else types.float64)

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = cgutils.unpack_tuple(builder, arguments[0])
            return build(builder, *(v if returned == types.float64 else _spread(builder, v) for v in values))

        return returned(types.StarArgTuple.from_types(kinds)), generate

    made: Callable[..., Any] = intrinsic(define)
    return made


def _read(builder: Any, address: Any, element: Any) -> Any:
    return builder.load(jit.as_pointer(builder, address, _vector(element).as_pointer()), align=1)


def _moved_up(builder: Any, halves: Any, integers: Any, bits: int) -> Any:
    return builder.shl(builder.zext(halves, integers), ir.Constant(integers, bits))


def _read_bf16(builder: Any, address: Any) -> Any:
    singles = _moved_up(builder, _read(builder, address, ir.IntType(16)), _vector(_I32), 16)
    return builder.fpext(builder.bitcast(singles, _SINGLES), _DOUBLES)


def _read_fp16(builder: Any, address: Any) -> Any:
    if _CONVERTS_HALVES:
        return builder.fpext(builder.fpext(_read(builder, address, ir.HalfType()), _SINGLES), _DOUBLES)
    top = _moved_up(builder, _read(builder, address, ir.IntType(16)), _WORDS, 48)
    sign, size = (builder.and_(top, ir.Constant(_WORDS, mask)) for mask in (1 << 63, (1 << 63) - 1))
    bits = builder.or_(sign, builder.lshr(size, ir.Constant(_WORDS, 6)))
    is_finite = builder.icmp_unsigned("<", size, ir.Constant(_WORDS, 0x7C00 << 48))
    bits = builder.select(is_finite, bits, builder.or_(bits, ir.Constant(_WORDS, jit.F64_EXPONENT)))
    return builder.fmul(builder.bitcast(bits, _DOUBLES), ir.Constant(_DOUBLES, 2.0**1008))  # the other bias


def _write(builder: Any, address: Any, values: Any) -> None:
    builder.store(values, jit.as_pointer(builder, address, _DOUBLES.as_pointer()), align=1)


def _binade(builder: Any, sizes: Any) -> Any:
    integer = _WORDS if sizes.type == _DOUBLES else ir.IntType(64)
    exponents = builder.and_(builder.bitcast(sizes, integer), ir.Constant(integer, jit.F64_EXPONENT))
    return builder.bitcast(exponents, sizes.type)


def _first(builder: Any, count: Any) -> Any:
    limit = _spread(builder, builder.sitofp(count, ir.DoubleType()))
    return builder.fcmp_ordered("<", ir.Constant(_DOUBLES, [float(i) for i in range(WIDTH)]), limit)


def _total(builder: Any, values: Any) -> Any:
    double = ir.DoubleType()
    return _call(builder, "vector.reduce.fadd", double, double(-0.0), values, flags=("reassoc",))


def _largest(builder: Any, values: Any) -> Any:
    return _call(builder, "vector.reduce.fmax", ir.DoubleType(), values, flags=("nnan", "nsz"))


full = _function_of(_LANES, lambda _, value: value)
read_fp64 = _function_of(_LANES, lambda b, address: _read(b, address, ir.DoubleType()))
read_fp32 = _function_of(_LANES, lambda b, address: b.fpext(_read(b, address, ir.FloatType()), _DOUBLES))
read_fp16, read_bf16 = _function_of(_LANES, _read_fp16), _function_of(_LANES, _read_bf16)
write = _function_of(types.void, _write)  # (address, lanes)
lane = _function_of(types.float64, ir.IRBuilder.extract_element)  # (lanes, index)
total, largest = _function_of(types.float64, _total), _function_of(types.float64, _largest)
first = _function_of(_MASK, _first)  # true in so many lanes
bits = _function_of(types.int64, lambda b, mask: b.zext(b.bitcast(mask, ir.IntType(WIDTH)), ir.IntType(64)))
choose = _function_of(_MASK, ir.IRBuilder.select)  # `where`, between two masks
where = _function_of(None, ir.IRBuilder.select)
# Given a NaN, these two give their second argument.
larger = _function_of(None, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
smaller = _function_of(None, lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
fma = _function_of(None, lambda b, *values: _call(b, "fma", values[0].type, *values))
binade = _function_of(None, _binade)  # the power of two at or below a size
