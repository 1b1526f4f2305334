"""A numba pipeline that translates each function to LLVM IR, and neither optimizes nor emits it.

The default pipeline does both for every function, together with all that it calls, so a helper at
depth n is compiled n + 1 times. Other users of numba in the process are not affected.
"""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core import typing
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.extending import models, register_model

from upweight.base.jit.passes import create_pipeline

# Reassociation stays off: it would undo the centring that keeps large values exact. Numba would
# inherit an option that is not given from the first caller that is compiled.
_DEFAULT_OPTIONS = {
    "nopython": True,
    "error_model": "numpy",
    "fastmath": {"contract"},
    "forceinline": False,
    "boundscheck": None,
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
# These overload each operator for strings and containers, and would be tried for every number.
_UNUSED_OVERLOAD_MODULES = (
    "numba.cpython.charseq",
    "numba.cpython.listobj",
    "numba.cpython.setobj",
    "numba.cpython.unicode",
    "numba.typed",
)


def create_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    """Return the numba object that translates `function` for each signature."""
    return _Dispatcher(function, {}, _DEFAULT_OPTIONS | options, _Compiler)


def get_function_type(intrinsic: Any) -> Any:
    """Return the numba type of an `@intrinsic`."""
    return cpu_target.typing_context.resolve_value_type(intrinsic)


def register_runtime_symbols() -> None:
    """Define the symbols of numba's C helpers, such as its gamma function."""
    with global_compiler_lock:
        cpu_target.target_context.refresh()


class _Dispatcher(CPUDispatcher):  # type: ignore[misc]
    def get_call_template(self, argument_types: Any, keyword_types: Any) -> Any:
        """Share one signature among constant arguments, instead of compiling for each value.

        Only a Boolean constant of a helper that is not inlined still selects its own code.
        """
        is_inlined = self.targetoptions["forceinline"]
        argument_types = tuple(
            argument
            if isinstance(argument, types.BooleanLiteral) and not is_inlined
            else types.unliteral(argument)
            for argument in argument_types
        )
        return super().get_call_template(argument_types, keyword_types)


class _Library(JITCodeLibrary):  # type: ignore[misc]
    """The LLVM IR of one function, and references to the libraries of those that it calls."""

    def _optimize_functions(self, module: Any) -> None:
        """Shrink the IR before it is copied into kernels."""
        module.data_layout = self._codegen._data_layout
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, self._codegen._pass_builder())

    def finalize(self) -> None:
        self._finalized = True

    def _get_module_for_linking(self) -> Any:
        """Return a new module with this function and one copy of each function that it reaches."""
        module, libraries = self._final_module.clone(), [self]
        for library in libraries:  # the list grows during the loop
            if isinstance(library, _Library):
                libraries += dict.fromkeys(
                    callee for callee in library._linking_libraries if callee not in libraries
                )
        # The linker drops those of numba's own definitions that nothing refers to yet.
        for library in sorted(libraries[1:], key=lambda item: not isinstance(item, _Library)):
            is_own = isinstance(library, _Library)
            callee = library._final_module if is_own else library._get_module_for_linking()
            module.link_in(callee, preserve=True)
        for function in module.functions:
            if not function.is_declaration and function.linkage == llvm.Linkage.external:
                function.linkage = llvm.Linkage.linkonce_odr
        return module


class _MemoizedFunction(types.Function):  # type: ignore[misc]
    """An operator or a library function that resolves each tuple of argument types once."""

    def __init__(self, templates: Any) -> None:
        used = [template for template in templates if not self._is_unused(template)]
        super().__init__([self._adapt_template(template) for template in used or templates])
        self._outcomes: dict[Any, Any] = {}

    @staticmethod
    def _is_unused(template: Any) -> bool:
        overload = getattr(template, "_overload_func", template)
        return str(overload.__module__).startswith(_UNUSED_OVERLOAD_MODULES)

    @staticmethod
    def _adapt_template(template: Any) -> Any:
        """Return a subclass that, if `template` is an `@overload`, compiles with this pipeline."""
        members = {}
        if hasattr(template, "_jit_options"):
            options = {"pipeline_class": _Compiler, "no_cfunc_wrapper": True}
            members = {
                "_jit_options": template._jit_options | options,
                "_impl_cache": {},
                "_compiled_overloads": {},
            }
        return type(template)(template.__name__, (template,), members)

    def get_call_type(self, context: Any, args: Any, keywords: Any) -> Any:
        key = tuple(args), tuple(dict(keywords).items())
        if key not in self._outcomes:
            self._outcomes[key] = super().get_call_type(context, args, keywords)
        return self._outcomes[key]


register_model(_MemoizedFunction)(models.OpaqueModel)


class _TypingContext(typing.Context):  # type: ignore[misc]
    """A view of numba's typing context, in which functions have memoized types."""

    def __init__(self) -> None:
        self.__dict__.update(vars(cpu_target.typing_context))
        self.subroutines: dict[Any, Any] = {}
        self._memoize = cache(lambda function: _MemoizedFunction(function.templates))

    def resolve_value_type(self, value: Any) -> Any:
        value_type = callable(value) and self._lookup_global(value)
        if type(value_type) is types.Function:
            return self._memoize(value_type)
        return super().resolve_value_type(value)


@cache
def _get_typing_context(flags: str) -> _TypingContext:
    """Return one context per set of flags, because an `@overload` inherits those of its caller."""
    return _TypingContext()


class _Compiler(CompilerBase):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        state = self.state
        # The target context is a copy that belongs to this compilation.
        state.targetctx.typing_context = _get_typing_context(state.flags.get_mangle_string())
        state.typingctx = state.targetctx.typing_context
        state.targetctx.cached_internal_func = state.typingctx.subroutines  # numba's ignore flags
        codegen = state.targetctx._internal_codegen = copy.copy(state.targetctx.codegen())
        codegen._library_class = _Library
        codegen.set_env = lambda *_: None  # there is no machine code to hold the address
        return super().compile_extra(function)

    def define_pipelines(self) -> list[Any]:
        return [create_pipeline(self.state)]
