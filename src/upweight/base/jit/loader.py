"""Load a kernel's object file as a built-in function, with llvmlite alone."""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn
lazy import pickle

import llvmlite
import llvmlite.binding as llvm
import numpy as np

from upweight.base.jit.signature import ValueType

ENTRY_POINT_NAME = "upweight_entry_point"
# An entry point's `self` is a tuple of these objects, and then the `cls` and `detail` of each type
# in `signature.walk()`.
MISMATCH_INDEX, RAISE_INDEX, FIRST_TYPE_INDEX = 0, 1, 2
_METH_O = 0x8


class _MethodDefinition(ctypes.Structure):
    """`PyMethodDef`, which is part of CPython's stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_create_builtin_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDefinition), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@cache
def _get_cpu() -> tuple[str, str]:
    """Return the name and features of the CPU to compile for: the host's, unless one is named."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if name or features is not None:
        return name or llvm.get_host_cpu_name(), features or ""
    try:
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list this platform's features
        return llvm.get_host_cpu_name(), ""


@cache
def describe_target() -> str:
    """Return everything besides source and argument types that determines the machine code."""
    # Entry points read the fields of Python objects and of arrays.
    abi = sys.implementation.cache_tag, object.__basicsize__, np.__version__.partition(".")[0]
    compiler = llvmlite.__version__, os.environ.get("NUMBA_BOUNDSCHECK")
    return repr([llvm.get_process_triple(), _get_cpu(), abi, compiler])


def create_target_machine() -> Any:
    """Return LLVM's description of the CPU, with the relocation model that numba uses for it."""
    name, features = _get_cpu()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
    return target.create_target_machine(name, features, opt=3, reloc=relocation, jit=True)


def load_entry_point(
    code: bytes, signature: ValueType, register_symbols: Callable[[], None]
) -> Callable[[tuple[Any, ...]], Any]:
    """Return a function of the argument tuple. It returns NotImplemented for other types.

    `code` is a line of external symbols, and then an object file. `register_symbols` is called if
    the process lacks one of them.
    """
    symbols, _, object_file = code.partition(b"\n")
    engine = llvm.create_mcjit_compiler(module := llvm.parse_assembly(""), create_target_machine())
    engine.remove_module(module)  # even an empty module takes a millisecond to compile
    # On Windows, numba also supplies the C math functions that LLVM calls implicitly.
    if os.name == "nt" or not all(map(llvm.address_of_symbol, symbols.decode().split())):
        register_symbols()
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
    engine.finalize_object()
    address = engine.get_function_address(ENTRY_POINT_NAME)
    definition = _MethodDefinition(b"kernel", address, _METH_O, None)
    types = (item for member in signature.walk() for item in (member.cls, member.detail))
    # The function does not own its definition or its code, so the tuple keeps them alive.
    constants = NotImplemented, _raise_pickled_error, *types, definition, engine
    return _create_builtin_function(definition, constants, None)  # type: ignore[no-any-return]


def _raise_pickled_error(payload: bytes) -> NoReturn:
    """Raise the exception that numba serialized for a `raise` statement or a bounds check."""
    error_class, arguments, _ = pickle.loads(payload)
    raise error_class(*arguments or ())
