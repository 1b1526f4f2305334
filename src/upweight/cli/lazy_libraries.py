"""Make the imports within large libraries lazy (PEP 810): a command uses few of their modules.

This saves half of the time to import polars, and two thirds for SciPy. `sys.set_lazy_imports` would
do the same, but its filter cannot leave other packages' `lazy import` statements as they are.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# None of these may import a module only for its side effects, as the root of SciPy does.
_PACKAGES = (
    "cyclopts.",
    "llvmlite.binding.",
    "polars.",
    "scipy._lib.",
    "scipy.linalg.",
    "scipy.optimize.",
    "scipy.special.",
)


class _EveryModule:
    def __contains__(self, module_name: str) -> bool:
        return True


class _LazyLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__lazy_modules__"] = _EveryModule()
        super().exec_module(module)


class _LazyFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not f"{name}.".startswith(_PACKAGES):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _LazyLoader(name, spec.loader.path)
        return spec


def defer_library_imports() -> None:
    """Apply to the rest of the process, so only the program that owns it may call this."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _LazyFinder())
