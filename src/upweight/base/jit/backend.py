"""Link a kernel with its helpers and its entry point, optimize it, and emit one object file."""

import gc
from typing import Any

import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock

from upweight.base.jit.entry_point import build_entry_point
from upweight.base.jit.loader import ENTRY_POINT_NAME, create_target_machine
from upweight.base.jit.numba_types import convert_type
from upweight.base.jit.signature import ValueType


def compile_kernel(dispatcher: Any, signature: ValueType) -> bytes:
    """Compile the function of `dispatcher` for `signature`, as `load_entry_point` reads it."""
    was_collecting = gc.isenabled()
    gc.disable()  # collections would traverse the compiler's live objects repeatedly
    try:
        with global_compiler_lock:
            argument_types = tuple(map(convert_type, signature.members))
            dispatcher.compile(argument_types)
            return _emit_machine_code(dispatcher.overloads[argument_types], signature)
    finally:
        if was_collecting:
            gc.enable()


def _emit_machine_code(translation: Any, signature: ValueType) -> bytes:
    name, machine = translation.fndesc.mangled_name, create_target_machine()
    module = translation.library._get_module_for_linking()
    module.link_in(llvm.parse_assembly(str(build_entry_point(translation, signature))))
    for value in *module.functions, *module.global_variables:
        if not value.is_declaration:
            is_exported = value.name in (name, ENTRY_POINT_NAME)
            value.linkage = llvm.Linkage.external if is_exported else llvm.Linkage.internal

    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)

    values = [*module.functions, *module.global_variables]
    if any(value.name.startswith("numba.dynamic.globals") for value in values):
        raise TypeError(f"{translation.fndesc.qualname} uses an address that cannot be cached")
    symbols = [
        value.name
        for value in values
        if value.is_declaration and not value.name.startswith("llvm.")
    ]
    return " ".join(symbols).encode() + b"\n" + bytes(machine.emit_object(module))
