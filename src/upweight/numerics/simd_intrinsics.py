"""The numba types, operators and intrinsics behind `simd.py`. Only the compiler imports this."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    overload,
    register_model,
    type_callable,
)

from upweight.base.jit.lowering import DATA
from upweight.numerics.simd import VECTOR_WIDTH, exp2, log

# The options of `inline_helper`, for functions that numba compiles through `overload`.
_OVERLOAD_OPTIONS = {
    "error_model": "numpy",
    "fastmath": {"contract"},
    "forceinline": True,
    "_nrt": False,
}
_LOG2_E = math.log2(math.e)
_LLVM_VECTOR = ir.VectorType(ir.DoubleType(), VECTOR_WIDTH)


class _VectorType(types.Type):  # type: ignore[misc]
    """The numba type of a vector, or of a pair of vectors."""


_VECTOR, _PAIR = _VectorType("upweight.vector"), _VectorType("upweight.vector_pair")
_LANE_COUNTS = {_VECTOR: VECTOR_WIDTH, _PAIR: 2 * VECTOR_WIDTH}
register_model(_VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(
        manager, numba_type, ir.VectorType(ir.DoubleType(), _LANE_COUNTS[numba_type])
    )
)


def _promote_types(*numba_types: Any) -> Any:
    return _PAIR if _PAIR in numba_types else _VECTOR


def _emit_shuffle(builder: Any, first: Any, second: Any, lane_indices: Sequence[int]) -> Any:
    """Select lanes from the concatenation of two vectors."""
    mask = ir.VectorType(ir.IntType(32), len(lane_indices))(list(lane_indices))
    return builder.shuffle_vector(first, second, mask)


def _emit_broadcast(
    context: Any, builder: Any, value: Any, source_type: Any, target_type: Any = _VECTOR
) -> Any:
    """Repeat a scalar in every lane, or a vector in both halves of a pair."""
    if source_type == target_type:
        return value
    if source_type == _VECTOR:
        return _emit_shuffle(builder, value, value, range(2 * VECTOR_WIDTH))
    scalar = context.cast(builder, value, source_type, types.float64)
    vector = builder.insert_element(_LLVM_VECTOR(ir.Undefined), scalar, ir.IntType(32)(0))
    return _emit_shuffle(builder, vector, vector, [0] * _LANE_COUNTS[target_type])


def _emit_address(context: Any, builder: Any, signature: Any, args: Any, element_type: Any) -> Any:
    """Compute the address of element `args[1]` in the data of the array `args[0]`."""
    data = builder.extract_value(args[0], DATA)
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(data, element_type.as_pointer()), [index])


def _emit_pair_addresses(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Compute the address of vector `args[1]` in each array of the tuple `args[0]`."""
    array_signature = signature.replace(args=(signature.args[0].dtype, *signature.args[1:]))
    return [
        _emit_address(context, builder, array_signature, (array, args[1]), _LLVM_VECTOR)
        for array in cgutils.unpack_tuple(builder, args[0])
    ]


def _type_load_vector(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, args, _LLVM_VECTOR), align=8)

    return (_VECTOR(array, index), emit) if array.layout == "C" else None


def _type_load_unaligned(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _emit_address(context, builder, signature, args, ir.DoubleType())
        return builder.load(builder.bitcast(address, _LLVM_VECTOR.as_pointer()), align=8)

    return (_VECTOR(array, index), emit) if array.layout == "C" else None


def _type_load(_: Any, array: Any, index: Any) -> Any:
    def emit_scalar(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        scalar = builder.load(_emit_address(context, builder, signature, args, ir.DoubleType()))
        return _emit_broadcast(context, builder, scalar, types.float64)

    def emit_pair(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = _emit_pair_addresses(context, builder, signature, args)
        first, second = (builder.load(address, align=8) for address in addresses)
        return _emit_shuffle(builder, first, second, range(2 * VECTOR_WIDTH))

    if isinstance(array, types.UniTuple):
        return _PAIR(array, index), emit_pair
    if array.ndim > 1:
        return _type_load_vector(_, array, index)
    return _VECTOR(array, index), emit_scalar


def _type_store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _emit_address(context, builder, signature, args, _LLVM_VECTOR)
        builder.store(_emit_broadcast(context, builder, args[2], value), address, align=8)

    def emit_pair(context: Any, builder: Any, signature: Any, args: Any) -> None:
        for half, address in enumerate(_emit_pair_addresses(context, builder, signature, args)):
            lane_indices = range(half * VECTOR_WIDTH, (half + 1) * VECTOR_WIDTH)
            builder.store(_emit_shuffle(builder, args[2], args[2], lane_indices), address, align=8)

    if isinstance(array, types.UniTuple):
        return types.void(array, index, _PAIR), emit_pair
    return (types.void(array, index, value), emit) if array.layout == "C" else None


def _type_prefetch(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        byte_pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        address = _emit_address(context, builder, signature, args, ir.DoubleType())
        function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # A read, with the highest locality, into the data cache.
        flags = [int32(0), int32(3), int32(1)]
        builder.call(function, [builder.bitcast(address, byte_pointer), *flags])

    return types.void(array, index), emit


def _emit_pair(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    first, second = (_emit_broadcast(context, builder, args[k], signature.args[k]) for k in (0, 1))
    return _emit_shuffle(builder, first, second, range(2 * VECTOR_WIDTH))


def _emit_lane_sum(_: Any, builder: Any, __: Any, args: Any) -> Any:
    terms = [builder.extract_element(args[0], ir.IntType(32)(lane)) for lane in range(VECTOR_WIDTH)]
    while half := len(terms) // 2:
        terms = [builder.fadd(terms[i], terms[i + half]) for i in range(half)]
    return terms[0]


def _emit_power_of_two(builder: Any, integer: Any) -> Any:
    """Compute 2 ** integer by writing the exponent bits. The result is zero at -1023."""
    int64_vector = ir.VectorType(ir.IntType(64), VECTOR_WIDTH)
    biased = builder.fadd(integer, _LLVM_VECTOR([2.0**52 + 1023] * VECTOR_WIDTH))
    exponent = builder.shl(builder.bitcast(biased, int64_vector), int64_vector([52] * VECTOR_WIDTH))
    return builder.bitcast(exponent, _LLVM_VECTOR)


def _emit_exponent(builder: Any, value: Any) -> Any:
    """Compute floor(log2(value)) of a positive normal number, by reading the exponent bits."""
    int64_vector = ir.VectorType(ir.IntType(64), VECTOR_WIDTH)
    biased = builder.lshr(builder.bitcast(value, int64_vector), int64_vector([52] * VECTOR_WIDTH))
    offset = builder.bitcast(_LLVM_VECTOR([2.0**52] * VECTOR_WIDTH), int64_vector)
    shifted = builder.bitcast(builder.or_(biased, offset), _LLVM_VECTOR)
    return builder.fsub(shifted, _LLVM_VECTOR([2.0**52 + 1023] * VECTOR_WIDTH))


def _make_elementwise_emitter(instruction: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `instruction(builder, *vectors)` so that scalar arguments are broadcast first."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors = (
            _emit_broadcast(context, builder, value, numba_type, signature.return_type)
            for value, numba_type in zip(args, signature.args, strict=True)
        )
        return instruction(builder, *vectors)

    return emit


def _define_unary(instruction: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a: (_VECTOR(a), _make_elementwise_emitter(instruction)))


def _define_llvm_unary(name: str) -> Any:
    def emit_call(builder: Any, value: Any) -> Any:
        function_type = ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR])
        symbol = f"llvm.{name}.v{VECTOR_WIDTH}f64"
        function = cgutils.get_or_insert_function(builder.module, function_type, symbol)
        return builder.call(function, [value])

    return _define_unary(emit_call)


def _define_operator(function: Any, instruction: Callable[..., Any]) -> None:
    emit = _make_elementwise_emitter(
        lambda builder, a, b: instruction(builder, a, b, flags=["contract"])
    )
    type_callable(function)(
        lambda _: lambda a, b: _promote_types(a, b) if {a, b} & {*_LANE_COUNTS} else None
    )
    for operands in (_VectorType,) * 2, (_VectorType, types.Number), (types.Number, _VectorType):
        lower_builtin(function, *operands)(emit)


def _overload_for_vectors(function: Any, implementation: Callable[..., Any]) -> None:
    @wraps(implementation)  # numba reads the signature
    def select_implementation(*operand_types: Any) -> Any:
        return implementation if _VECTOR in operand_types else None

    overload(function, jit_options=_OVERLOAD_OPTIONS)(select_implementation)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)

load = intrinsic(_type_load)
load_vector = intrinsic(_type_load_vector)
load_unaligned = intrinsic(_type_load_unaligned)
store = intrinsic(_type_store)
prefetch = intrinsic(_type_prefetch)
make_pair = intrinsic(lambda _, a, b: (_PAIR(a, b), _emit_pair))
sum_lanes = intrinsic(lambda _, a: (types.float64(a), _emit_lane_sum))
broadcast = _define_unary(lambda _, a: a)
broadcast_last_lane = _define_unary(
    lambda builder, a: _emit_shuffle(builder, a, a, [VECTOR_WIDTH - 1] * VECTOR_WIDTH)
)
absolute = _define_llvm_unary("fabs")
round_to_integer = _define_llvm_unary("rint")
get_exponent = _define_unary(_emit_exponent)
power_of_two = _define_unary(_emit_power_of_two)
_emit_select = _make_elementwise_emitter(
    lambda builder, a, b, c, d: builder.select(builder.fcmp_ordered(">", a, b), c, d)
)
select_greater = intrinsic(
    lambda _, a, b, c, d: (_promote_types(a, b, c, d)(a, b, c, d), _emit_select)
)


_overload_for_vectors(operator.neg, lambda a: a * -1.0)
_overload_for_vectors(np.abs, lambda a: absolute(a))
_overload_for_vectors(np.exp, lambda a: exp2(a * _LOG2_E))
_overload_for_vectors(np.log, lambda a: log(a))
# NaN in the first operand propagates.
_overload_for_vectors(np.maximum, lambda a, b: select_greater(b, a, b, a))
_overload_for_vectors(np.minimum, lambda a, b: select_greater(a, b, b, a))
