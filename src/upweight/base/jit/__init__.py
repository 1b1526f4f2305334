"""The decorators of kernels and their helpers.

Numba is imported only to compile. Its output is an object file with its own CPython entry point,
so a process that finds every kernel in the cache needs only llvmlite's loader.
"""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial, update_wrapper
from importlib import import_module
from typing import Any, cast

lazy from upweight.base.jit.backend import compile_kernel
lazy from upweight.base.jit.cache import CacheEntry, hash_source
lazy from upweight.base.jit.frontend import (
    create_dispatcher,
    get_function_type,
    register_runtime_symbols,
)
lazy from upweight.base.jit.loader import describe_target, load_entry_point
lazy from upweight.base.jit.signature import ValueType, infer_type

type EntryPoint = Callable[[tuple[Any, ...]], Any]
type CompileListener = Callable[[Any], None]

_specialization_lock = threading.RLock()
_compile_listeners: list[CompileListener] = []
_extension_modules: set[str] = set()


class _Helper:
    """A function that only kernels call."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        update_wrapper(cast(Any, self), function)
        self.function, self.options = function, options

    @cached_property
    def dispatcher(self) -> Any:
        for module_name in _extension_modules:
            import_module(module_name)
        return create_dispatcher(self.function, **self.options)

    @property
    def _numba_type_(self) -> Any:
        return self.dispatcher._numba_type_

    def __reduce__(self) -> str:
        """Pickle by name, as a function is, so that another process finds its own cache."""
        return self.function.__qualname__


class _Kernel(_Helper):
    """A function that Python can call, with one entry point for each tuple of argument types."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Hashed at import, so that a later upgrade cannot label old code with the new source.
        self.source_digest = hash_source(function)
        self.entry_points: list[EntryPoint] = []
        self._entry_points_by_type: dict[ValueType, EntryPoint] = {}

    def __call__(self, *arguments: Any) -> Any:
        for entry_point in self.entry_points:
            if (result := entry_point(arguments)) is not NotImplemented:
                return result
        return self.specialize(arguments)(arguments)

    def specialize(self, arguments: tuple[Any, ...]) -> EntryPoint:
        """Load or compile the entry point for the types of `arguments`."""
        signature = infer_type(arguments)
        key = hashlib.sha256(f"{signature.describe()} {describe_target()}".encode()).hexdigest()
        name = f"{self.function.__module__}.{self.function.__name__}-{key[:16]}"
        cache_entry = CacheEntry(name, self.source_digest)
        with _specialization_lock:
            if signature not in self._entry_points_by_type:  # another thread may have loaded it
                code = cache_entry.read_or_create(partial(self._compile, signature))
                entry_point = load_entry_point(code, signature, lambda: register_runtime_symbols())
                self._entry_points_by_type[signature] = entry_point
                self.entry_points.append(entry_point)
        return self._entry_points_by_type[signature]

    def _compile(self, signature: ValueType) -> bytes:
        for listener in _compile_listeners:
            listener(self)
        return compile_kernel(self.dispatcher, signature)


class _Intrinsic:
    """A reference to a numba intrinsic in a module that may not be imported yet."""

    def __init__(self, module_name: str, name: str) -> None:
        self.module_name, self.name = module_name, name

    @property
    def _numba_type_(self) -> Any:
        return get_function_type(getattr(import_module(self.module_name), self.name))


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` on its first call, release the GIL, and cache the result on disk.

    Arguments are positional: arrays, scalars, None, tuples, named tuples and dataclasses of floats.
    It may not allocate, so it counts no references, and returns None, a scalar or a tuple of them.
    """
    return cast(F, _Kernel(function))


def kernel_helper[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only kernels call. It may not allocate or return arrays."""
    return cast(F, _Helper(function))


def inline_helper[F: Callable[..., Any]](function: F) -> F:
    """Compile a `kernel_helper` so small that a call would cost as much as its body."""
    return cast(F, _Helper(function, forceinline=True))


def reduction_helper[F: Callable[..., Any]](function: F) -> F:
    """Compile a `kernel_helper` whose sums may be reordered, so that its loop is vectorized."""
    return cast(F, _Helper(function, fastmath={"contract", "reassoc"}))


def declare_intrinsic(module_name: str, name: str) -> Any:
    """Refer to an intrinsic of a module that extends numba, and import that only to compile."""
    _extension_modules.add(module_name)
    return _Intrinsic(module_name, name)


@contextmanager
def observe_compilation(listener: CompileListener) -> Iterator[None]:
    """Call `listener` with each kernel that this process is about to compile."""
    _compile_listeners.append(listener)
    try:
        yield
    finally:
        _compile_listeners.remove(listener)


@lru_cache
def call_on_cold_cache(kernel: Any, callback: Callable[[], None]) -> None:
    """Call `callback` once, if this process compiles any kernel before it has loaded `kernel`."""
    call_once = lru_cache(callback)
    _compile_listeners.append(lambda _: None if kernel.entry_points else call_once())


def disable_kernel(kernel: Any) -> None:
    """Make a kernel return None, to reach the kernels that follow it."""
    kernel.entry_points.insert(0, lambda _: None)
