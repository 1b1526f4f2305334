"""Generate the CPython function that checks and unpacks a kernel's arguments, and calls it."""

import itertools
from functools import cache, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from upweight.base.jit.loader import (
    ENTRY_POINT_NAME,
    FIRST_TYPE_INDEX,
    MISMATCH_INDEX,
    RAISE_INDEX,
)
from upweight.base.jit.lowering import DATA, ITEM_COUNT, ITEM_SIZE, SHAPE, STRIDES
from upweight.base.jit.numba_types import TupleReference
from upweight.base.jit.signature import ValueType, get_flag_mask

_POINTER, _INT32, _INT64 = cgutils.voidptr_t, ir.IntType(32), ir.IntType(64)
# `PyObject` ends with its type. `PyArrayObject` continues with its data, ndim, shape, strides,
# base, dtype and flags.
_PADDING = ir.ArrayType(ir.IntType(8), object.__basicsize__ - 8)
_OBJECT = ir.LiteralStructType(
    [_PADDING, _POINTER, _POINTER, _INT32, _POINTER, _POINTER, _POINTER, _POINTER, _INT32]
)
_TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _, _DTYPE, _FLAGS = range(1, 9)
_PY_EQ = 2


def build_entry_point(translation: Any, signature: ValueType) -> Any:
    """Return the LLVM IR module of `entry_point(constants, arguments)`.

    `translation` is numba's `CompileResult` of the kernel for `signature`. `loader.py` builds the
    constants.
    """
    return _EntryPointBuilder(translation.target_context).build(translation.fndesc, signature)


class _FunctionBuilder:
    """Builds a function whose first argument is the tuple of constants."""

    def __init__(self, context: Any, module: Any, name: str, function_type: Any) -> None:
        self.context, self.module = context, module
        self.function = ir.Function(module, function_type, name)
        self.function.attributes.add("noinline")
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self.api = context.get_python_api(self.builder)
        self.mismatch_block = self.function.append_basic_block("mismatch")

    def _get_constant(self, index: Any) -> Any:
        return self._call("PyTuple_GetItem", _POINTER, self.function.args[0], index)

    def _get_member(self, pointer: Any, index: int) -> Any:
        return cgutils.gep_inbounds(self.builder, pointer, 0, index)

    def _load_field(self, instance: Any, index: int) -> Any:
        struct = self.builder.bitcast(instance, _OBJECT.as_pointer())
        return self.builder.load(self._get_member(struct, index))

    def _require_equal(self, actual: Any, expected: Any) -> None:
        """Branch to `mismatch_block` unless the two values are equal."""
        next_block = self.function.append_basic_block()
        is_equal = self.builder.icmp_unsigned("==", actual, expected)
        self.builder.cbranch(is_equal, next_block, self.mismatch_block)
        self.builder.position_at_end(next_block)

    def _check_class(self, instance: Any, type_index: Any) -> None:
        self._require_equal(self._load_field(instance, _TYPE), self._get_constant(type_index))

    def _call(self, name: str, return_type: Any, *args: Any) -> Any:
        function_type = ir.FunctionType(return_type, [argument.type for argument in args])
        function = cgutils.get_or_insert_function(self.module, function_type, name)
        return self.builder.call(function, args)


class _ArrayUnpackerBuilder(_FunctionBuilder):
    """Builds `unpack(constants, instance, type_index, out)`, which returns 0 for another type.

    A kernel takes up to 50 arrays of a few types, so sharing this code halves its entry point.
    """

    def __init__(self, context: Any, module: Any, array_type: Any) -> None:
        out_type = context.get_value_type(array_type).as_pointer()
        function_type = ir.FunctionType(_INT32, [_POINTER, _POINTER, _INT64, out_type])
        super().__init__(context, module, module.get_unique_name("unpack_array"), function_type)

    def build(self, value_type: ValueType) -> Any:
        builder, ndim = self.builder, value_type.ndim
        _, instance, type_index, out = self.function.args
        with builder.goto_block(self.mismatch_block):
            builder.ret(_INT32(0))
        self._check_class(instance, type_index)
        self._require_equal(self._load_field(instance, _NDIM), _INT32(ndim))
        mask = _INT32(get_flag_mask(value_type.flags))
        flags = builder.and_(self._load_field(instance, _FLAGS), mask)
        self._require_equal(flags, _INT32(value_type.flags))
        dtype = self._get_constant(builder.add(type_index, _INT64(1)))
        operands = self._load_field(instance, _DTYPE), dtype, _INT32(_PY_EQ)
        self._require_equal(self._call("PyObject_RichCompareBool", _INT32, *operands), _INT32(1))

        vector_pointer = ir.ArrayType(_INT64, ndim).as_pointer()
        shape, strides = (
            builder.load(builder.bitcast(self._load_field(instance, field), vector_pointer))
            for field in (_SHAPE, _STRIDES)
        )
        members = {
            ITEM_COUNT: reduce(builder.mul, cgutils.unpack_tuple(builder, shape, ndim), _INT64(1)),
            ITEM_SIZE: _INT64(value_type.detail.itemsize),
            DATA: builder.bitcast(
                self._load_field(instance, _DATA), out.type.pointee.elements[DATA]
            ),
            SHAPE: shape,
            STRIDES: strides,
        }
        array = out.type.pointee(
            None
        )  # the owner stays null: the caller's reference outlives the call
        for index, value in members.items():
            array = builder.insert_value(array, value, index)
        builder.store(array, out)
        builder.ret(_INT32(1))
        return self.function


class _EntryPointBuilder(_FunctionBuilder):
    def __init__(self, context: Any) -> None:
        function_type = ir.FunctionType(_POINTER, [_POINTER, _POINTER])
        module = context.create_module("entry_point")
        super().__init__(context, module, ENTRY_POINT_NAME, function_type)
        # The kernel treats this frame as constant memory, so its stores must not be optimized out.
        self.function.attributes.add("optnone")
        self.type_indices = itertools.count(FIRST_TYPE_INDEX, 2)
        self.get_array_unpacker = cache(
            lambda value_type, array_type: _ArrayUnpackerBuilder(context, module, array_type).build(
                value_type
            )
        )

    def build(self, descriptor: Any, signature: ValueType) -> Any:
        builder, api, argument_types = self.builder, self.api, descriptor.argtypes
        with builder.goto_block(self.mismatch_block):
            api.err_clear()  # an earlier scalar may have overflowed
            api.incref(mismatch := self._get_constant(_INT64(MISMATCH_INDEX)))
            builder.ret(mismatch)
        tuple_type = types.BaseTuple.from_types(argument_types)
        frame = cgutils.alloca_once(builder, self.context.get_value_type(tuple_type))
        self._unpack(self.function.args[1], signature, tuple_type, frame)
        values = [builder.load(self._get_member(frame, index)) for index in range(len(tuple_type))]
        with builder.if_then(cgutils.is_not_null(builder, api.err_occurred())):
            builder.ret(_POINTER(None))

        callee = self.context.declare_function(self.module, descriptor)
        thread_state = api.save_thread()
        status, result = self.context.call_conv.call_function(
            builder, callee, descriptor.restype, argument_types, values, attrs=("noinline",)
        )
        api.restore_thread(thread_state)

        with builder.if_then(status.is_user_exc):
            error = builder.load(status.excinfoptr)
            payload, size = (builder.extract_value(error, index) for index in (0, 1))
            payload = api.bytes_from_string_and_size(payload, builder.zext(size, _INT64))
            api.call_function_objargs(self._get_constant(_INT64(RAISE_INDEX)), [payload])
            api.decref(payload)
        with builder.if_then(status.is_error):
            builder.ret(_POINTER(None))
        builder.ret(api.from_native_return(descriptor.restype, result, None))
        return self.module

    def _unpack(self, instance: Any, value_type: ValueType, numba_type: Any, out: Any) -> None:
        """Check a Python object against `value_type`, and store its native value at `out`."""
        builder, api, type_index = self.builder, self.api, _INT64(next(self.type_indices))
        if value_type.kind == "array":
            unpack_array = self.get_array_unpacker(value_type, numba_type)
            status = builder.call(unpack_array, [self.function.args[0], instance, type_index, out])
            self._require_equal(status, _INT32(1))
            return
        self._check_class(instance, type_index)
        match value_type.kind:
            case "scalar":
                builder.store(self._unpack_scalar(instance, numba_type), out)
            case "dataclass":
                for index, name in enumerate(numba_type.field_names):
                    attribute = api.object_getattr_string(instance, name)
                    value = self._unpack_scalar(attribute, types.float64)
                    builder.store(value, self._get_member(out, index))
                    api.decref(attribute)
            case "tuple":
                self._require_equal(api.tuple_size(instance), _INT64(len(value_type.members)))
                if isinstance(numba_type, TupleReference):
                    builder.store(
                        struct := cgutils.alloca_once(builder, out.type.pointee.pointee), out
                    )
                    out = struct
                for index, member in enumerate(value_type.members):
                    item = api.tuple_getitem(instance, index)
                    self._unpack(item, member, numba_type[index], self._get_member(out, index))

    def _unpack_scalar(self, instance: Any, numba_type: Any) -> Any:
        if numba_type == types.boolean:
            return cgutils.is_not_null(self.builder, self.api.object_istrue(instance))
        if isinstance(numba_type, types.Float):
            value, source_type = self.api.float_as_double(instance), types.float64
        else:
            name = "PyLong_AsLongLong" if numba_type.signed else "PyLong_AsUnsignedLongLongMask"
            value, source_type = self._call(name, _INT64, instance), types.int64
        return self.context.cast(self.builder, value, source_type, numba_type)
