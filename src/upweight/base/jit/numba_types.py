"""The numba types of a kernel's arguments, with two that numba lacks."""

import inspect
from dataclasses import fields
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.imputils import lower_builtin, lower_getattr_generic
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr
from numba.extending import models, register_model

from upweight.base.jit.frontend import create_dispatcher
from upweight.base.jit.signature import (
    C_CONTIGUOUS,
    F_CONTIGUOUS,
    WRITEABLE,
    ValueType,
    describe_class,
)


def convert_type(value_type: ValueType) -> Any:
    """Return the numba type of an argument."""
    match value_type.kind:
        case "none":
            return types.none
        case "scalar":
            return numba.from_dtype(value_type.detail)
        case "array":
            flags = value_type.flags
            layout = "C" if flags & C_CONTIGUOUS else "F" if flags & F_CONTIGUOUS else "A"
            dtype = numba.from_dtype(value_type.detail)
            return types.Array(dtype, value_type.ndim, layout, readonly=not flags & WRITEABLE)
        case "dataclass":
            return DataclassType(value_type.detail)
    members = list(map(convert_type, value_type.members))
    has_arrays = any(member.kind == "array" for member in value_type.walk())
    if has_arrays and hasattr(value_type.cls, "_fields"):
        return TupleReference(members, value_type.cls)
    return types.BaseTuple.from_types(members, value_type.cls)


class TupleReference(types.NamedTuple):  # type: ignore[misc]
    """A named tuple that is passed as a pointer to constant memory in the entry point's frame.

    Numba would pass each field of each array as an argument: hundreds of values for LLVM to
    optimize and keep in registers. Fields are read by name, by constant index or by unpacking.
    """

    def __init__(self, member_types: list[Any], cls: type) -> None:
        super().__init__(member_types, cls)
        self.name: str = f"{cls.__module__}.{self.name}&"


@register_model(TupleReference)
class _TupleReferenceModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tuple_type: TupleReference) -> None:
        struct = ir.LiteralStructType([manager[member].get_value_type() for member in tuple_type])
        super().__init__(manager, tuple_type, struct.as_pointer())


@lower_getattr_generic(TupleReference)  # type: ignore[untyped-decorator]
def _emit_named_member(context: Any, builder: Any, tuple_type: Any, pointer: Any, name: str) -> Any:
    return builder.load_invariant(pointer, tuple_type.fields.index(name))


@lower_builtin("static_getitem", TupleReference, types.IntegerLiteral)  # type: ignore[untyped-decorator]
def _emit_indexed_member(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load_invariant(args[0], args[1] % len(signature.args[0]))


class DataclassType(types.Type):  # type: ignore[misc]
    """A struct of a dataclass's float fields. Its methods and class constants are inlined."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.field_names = [field.name for field in fields(cls)]
        members = inspect.getmembers(cls, lambda member: isinstance(member, int | float))
        self.class_constants = {
            name: value for name, value in members if name not in self.field_names
        }
        super().__init__(describe_class(cls))


@register_model(DataclassType)
class _DataclassModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, owner: DataclassType) -> None:
        super().__init__(manager, owner, [(name, types.float64) for name in owner.field_names])


@infer_getattr
class _DataclassTemplate(AttributeTemplate):  # type: ignore[misc]
    key = DataclassType

    def generic_resolve(self, owner: DataclassType, name: str) -> Any:
        if name in owner.field_names:
            return types.float64
        if inspect.isfunction(member := getattr(owner.cls, name, None)):
            return _define_method(owner, member)
        return numba.typeof(member) if name in owner.class_constants else None


@lower_getattr_generic(DataclassType)  # type: ignore[untyped-decorator]
def _emit_attribute(context: Any, builder: Any, owner: DataclassType, value: Any, name: str) -> Any:
    if name in owner.field_names:
        return builder.extract_value(value, owner.field_names.index(name))
    constant = owner.class_constants[name]
    return context.get_constant_generic(builder, numba.typeof(constant), constant)


@cache
def _define_method(owner: DataclassType, method: Any) -> Any:
    """Return the type of a bound method, whose calls go to an inline helper."""
    helper = numba.typeof(dispatcher := create_dispatcher(method, forceinline=True))

    class MethodTemplate(AbstractTemplate):  # type: ignore[misc]
        key = owner, dispatcher

        def generic(self, args: Any, keywords: Any) -> Any:
            return helper.get_call_type(self.context, (owner, *args), keywords).as_method()

    @lower_builtin(MethodTemplate.key, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
    def emit_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_function(helper, signature)(builder, args)

    return types.BoundFunction(MethodTemplate, owner)
