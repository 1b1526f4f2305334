"""Resolve stored names to the classes that `upweight.base.stored` declares."""

import re
from functools import cache
from importlib import import_module
from pathlib import Path

from upweight.base.stored import DECLARATIONS_BY_CLASS, DECLARATIONS_BY_NAME

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_DECLARATION = re.compile(r'\n@stored\b(?:\(\s*name="(\w+)")?.*?\nclass (\w+)', re.DOTALL)


@cache
def index_declarations() -> dict[str, str]:
    """Map each stored name in the package's source to its module, without importing any.

    A file therefore never names a module, and a class can move without a migration.
    """
    return {
        stored_name or class_name: ".".join(
            path.relative_to(_PACKAGE_DIRECTORY.parent).with_suffix("").parts
        ).removesuffix(".__init__")
        for path in _PACKAGE_DIRECTORY.rglob("*.py")
        for stored_name, class_name in _DECLARATION.findall(path.read_text(encoding="utf-8"))
    }


def find_class(name: str) -> type | None:
    """Return the class declared under `name`, importing its module if necessary, or None."""
    if name not in DECLARATIONS_BY_NAME and name in index_declarations():
        import_module(index_declarations()[name])
    return DECLARATIONS_BY_NAME[name].cls if name in DECLARATIONS_BY_NAME else None


def is_fit(value: object) -> bool:
    """Return whether `value` may be the root object of a file."""
    return type(value) in DECLARATIONS_BY_CLASS and DECLARATIONS_BY_CLASS[type(value)].is_fit


def get_qualified_name(cls: type) -> str:
    """Return "module.Class"."""
    return f"{cls.__module__}.{cls.__qualname__}"
