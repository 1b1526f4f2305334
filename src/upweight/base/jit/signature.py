"""The types of a kernel's arguments, described without importing numba."""

import inspect
import zlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np

# Bits of `ndarray.flags.num`.
C_CONTIGUOUS, F_CONTIGUOUS, WRITEABLE = 0x1, 0x2, 0x400


class ValueType(NamedTuple):
    """The type of one argument. A kernel's signature is the type of the tuple of its arguments."""

    kind: Literal["none", "scalar", "array", "tuple", "dataclass"]
    cls: type
    # The dtype of a scalar or an array, or the class whose methods a kernel calls on a dataclass.
    detail: Any = None
    ndim: int = 0
    flags: int = 0
    members: tuple[ValueType, ...] = ()

    def walk(self) -> Iterator[ValueType]:
        """Yield this type and then its members, depth first."""
        yield self
        for member in self.members:
            yield from member.walk()

    def describe(self) -> str:
        """Return text that is equal in all processes exactly when the machine code would be."""
        match self.kind:
            case "tuple":
                members = ", ".join(member.describe() for member in self.members)
                return f"{self.cls.__name__}{getattr(self.cls, '_fields', '')}({members})"
            case "dataclass":
                return describe_class(self.detail)
        return f"{self.kind} {_describe_dtype(self.detail)} {self.ndim} {self.flags}"


def infer_type(value: Any) -> ValueType:
    """Return the type of a kernel's argument, or raise TypeError if kernels cannot take it."""
    cls = type(value)
    match value:
        case None:
            return ValueType("none", cls)
        case np.ndarray():
            flags = value.flags.num & get_flag_mask(value.flags.num)
            return ValueType("array", cls, value.dtype, value.ndim, flags)
        case bool() | int() | float() | np.bool() | np.integer() | np.floating():
            # The dtype must follow from the class alone, which is all that entry points check.
            is_integer = isinstance(value, int) and cls is not bool
            return ValueType("scalar", cls, np.asarray(0 if is_integer else value).dtype)
        case tuple():
            return ValueType("tuple", cls, members=tuple(map(infer_type, value)))
        case _ if is_dataclass(value):
            return ValueType("dataclass", cls, getattr(value, "kernel_class", cls))
    raise TypeError(f"a kernel cannot take an argument of type {cls.__name__}")


def get_flag_mask(flags: int) -> int:
    """Return the array flags that select machine code. C order takes precedence over F order."""
    return WRITEABLE | C_CONTIGUOUS | (0 if flags & C_CONTIGUOUS else F_CONTIGUOUS)


@cache
def describe_class(cls: type) -> str:
    """Return a dataclass's name, with a checksum of its constants and bytecode.

    Editing a class that is defined outside the package then also invalidates its cached kernels.
    """
    members = {
        name: _describe_member(member)
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if not name.startswith("__") and (inspect.isfunction(member) or not name.startswith("_"))
    }
    checksum = zlib.crc32(repr([[field.name for field in fields(cls)], members]).encode())
    return f"{cls.__module__}.{cls.__qualname__}_{checksum:08x}"


def _describe_member(member: Any) -> object:
    """Return a value whose repr identifies a class member in every process."""
    if inspect.isfunction(member):
        code = member.__code__
        return code.co_code, code.co_names, list(map(_describe_member, code.co_consts))
    return member if isinstance(member, int | float) else None


@cache
def _describe_dtype(dtype: np.dtype[Any] | None) -> str:
    return "" if dtype is None else str(dtype.descr) if dtype.names else dtype.str
