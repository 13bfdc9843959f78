"""The decorators for compiled code, and its raw access to memory.

Compiled code takes addresses in place of arrays. One compilation then serves every dtype and rank, and the
inner loops carry no reference counts or index checks, which would keep LLVM from vectorising them.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from bnaudit.system import jit_cache

Function = TypeVar("Function", bound=Callable[..., Any])
Pointer = Any
types: Any = numba.types  # its stubs leave most of it out

FORMAT_CODES = {"fp32": 0, "fp16": 1, "bf16": 2, "fp64": 3}
FP32_CODE, FP16_CODE, BF16_CODE, FP64_CODE = FORMAT_CODES.values()
ANY_CODE = -1  # each tensor has a format of its own

# The last two leave out work that no function here needs, and save a fifth of the time to compile.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "no_rewrites": True}


def entry(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL, so plain threads can share the work."""
    dispatcher = None

    @wraps(function)
    def call(*arguments: Any) -> Any:
        nonlocal dispatcher
        if dispatcher is None:
            dispatcher = jit_cache.compiled(function, arguments, nogil=True, fastmath=False, **_OPTIONS)
        return dispatcher(*arguments)

    return cast(Function, call)


def _helper(function: Function, fastmath: bool | set[str], **options: bool) -> Function:
    # Unlike njit, this does not compile the function again for each constant that it is given.
    return cast(Function, register_jitable(fastmath=fastmath, **_OPTIONS | options)(function))


def strict(function: Function) -> Function:
    """Compile a helper that needs IEEE arithmetic as written."""
    return _helper(function, False)


def reordered(function: Function) -> Function:
    """Compile a helper whose sums may go in any order, and so be vectorised. NaN and inf still count."""
    return _helper(function, {"reassoc", "contract"})


def contracted(function: Function) -> Function:
    """Compile a helper into its callers, and let it fuse a multiplication with an addition."""
    return _helper(function, {"contract"}, forceinline=True)


def pruned(function: Function) -> Function:
    """As `contracted`, and a test whether an argument is None is settled as it compiles."""
    return _helper(function, {"contract"}, forceinline=True, no_rewrites=False)


def for_each_format(loop: Function) -> Function:
    """Compile a copy of a helper for each format code, its first argument, so that no step asks again."""
    general = contracted(loop)

    def chosen(code: int, *arguments: Any) -> Any:
        if code == FP32_CODE:
            return general(FP32_CODE, *arguments)
        if code == FP16_CODE:
            return general(FP16_CODE, *arguments)
        if code == BF16_CODE:
            return general(BF16_CODE, *arguments)
        return general(ANY_CODE, *arguments)

    return cast(Function, strict(chosen))


def inlined(function: Function) -> Function:
    """Inline a strict helper that calls large ones, which numba would optimise again at each level."""
    return cast(Function, numba.njit(inline="always")(function))


def as_pointer(builder: Any, address: Any, pointer_type: Any) -> Any:
    """Emit an integer's conversion to a pointer, in a way that LLVM cannot see through.

    numba inlines helpers that have been prepared for code generation. By then LLVM may have made any term of
    a sum the base pointer, and if that term turns out to be 0 it deletes the access as undefined.
    """
    call = builder.asm(ir.FunctionType(pointer_type, [address.type]), "", "=r,0", [address], False)
    for attribute in ("readnone", "nounwind"):
        call.attributes.add(attribute)
    return call


def _pointer_to(element: Any) -> Callable[[int], Pointer]:
    def define(context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return as_pointer(builder, arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return cast(Callable[[int], Pointer], intrinsic(define))


def _reinterpret(source: Any, result: Any) -> Callable[[Any], Any]:
    def define(context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(result))

        return result(source), generate

    return cast(Callable[[Any], Any], intrinsic(define))


def _define_address(context: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(
            context.make_array(array)(context, builder, arguments[0]).data, ir.IntType(64)
        )

    return types.int64(array), generate


def _define_copy_bytes(context: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [as_pointer(builder, address, cgutils.voidptr_t) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(*[types.int64] * 3), generate


def _define_prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        declared = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], cgutils.voidptr_t), word(0), word(2), word(1)])

    return types.void(types.int64), generate


def _define_transpose(
    context: Any, source: Any, source_row: Any, target: Any, target_row: Any, at: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row_type = ir.VectorType(context.get_value_type(source.dtype), SQUARE)

        def row(pointer: Any, pitch: Any, start: Any, index: int) -> Any:
            offset = builder.add(start, builder.mul(pitch, pitch.type(index)))
            return builder.bitcast(builder.gep(pointer, [offset]), row_type.as_pointer())

        def pick(a: Any, b: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), SQUARE), lanes))

        reader, read_pitch, writer, write_pitch, offsets = arguments
        read_at, write_at = cgutils.unpack_tuple(builder, offsets)
        lanes = range(SQUARE)
        rows = [builder.load(row(reader, read_pitch, read_at, i), align=1) for i in lanes]
        for step in (4, 2, 1):  # swap the off-diagonal blocks of this size
            for i in (i for i in lanes if not i & step):
                a, b = rows[i], rows[i + step]
                rows[i] = pick(a, b, [SQUARE + j - step if j & step else j for j in lanes])
                rows[i + step] = pick(a, b, [SQUARE + j if j & step else j + step for j in lanes])
        for i in lanes:
            builder.store(rows[i], row(writer, write_pitch, write_at, i), align=1)

    return types.void(source, types.int64, target, types.int64, types.UniTuple(types.int64, 2)), generate


f64_at, f32_at, i64_at = _pointer_to(types.float64), _pointer_to(types.float32), _pointer_to(types.int64)
u32_at, u16_at = _pointer_to(types.uint32), _pointer_to(types.uint16)
f64_bits, f64_from_bits = _reinterpret(types.float64, types.int64), _reinterpret(types.int64, types.float64)
f32_bits = _reinterpret(types.float32, types.uint32)
address: Callable[[Any], int] = intrinsic(_define_address)  # of an array that the caller keeps alive
copy_bytes: Callable[[int, int, int], None] = intrinsic(_define_copy_bytes)  # (target, source, count)
prefetch: Callable[[int], None] = intrinsic(_define_prefetch)
# (source, its row length, target, its row length, the offset in each): transpose SQUARE x SQUARE elements.
transpose: Callable[[Pointer, int, Pointer, int, tuple[int, int]], None] = intrinsic(_define_transpose)

SQUARE = 8
F64_EXPONENT = 0x7FF << 52
