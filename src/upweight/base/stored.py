"""Declarations for the classes that a saved fit may contain. See docs/migrations.md."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any, overload

import numpy as np


@dataclass(frozen=True)
class Declaration:
    """A stored class, its name in files, and whether it may be the root object of a file."""

    cls: type
    name: str
    is_fit: bool


DECLARATIONS_BY_NAME: dict[str, Declaration] = {}
DECLARATIONS_BY_CLASS: dict[type, Declaration] = {}


@overload
def stored[T: type](cls: T, /) -> T: ...
@overload
def stored[T: type](*, name: str | None = None, is_fit: bool = False) -> Callable[[T], T]: ...
def stored(cls: Any = None, /, *, name: str | None = None, is_fit: bool = False) -> Any:
    """Declare that a dataclass, NamedTuple or Enum may be saved and loaded.

    Write it as the outermost decorator. Subclasses do not inherit the declaration. A dataclass
    field with `metadata={"saved": False}` is omitted from files and loads as its default.

    The class may define two methods. `check_shapes(self, shapes: ShapeChecker)` runs after
    loading, and `prepare_for_save(self)` returns the instance to serialize.

    Parameters
    ----------
    name : str, optional
        The class's name in files, as a string literal and the first argument. The default is
        the Python class name.
    is_fit : bool
        Whether an instance may be the root object of a file.

    Returns
    -------
    type
        The class, unchanged.

    Raises
    ------
    TypeError
        If a class in another module has the same stored name.
    """

    def declare(cls: type) -> type:
        declaration = Declaration(cls, name or cls.__name__, is_fit)
        previous = DECLARATIONS_BY_NAME.get(declaration.name, declaration).cls
        if previous.__module__ != cls.__module__:
            raise TypeError(f"{cls} and {previous} have the same stored name, {declaration.name}")
        DECLARATIONS_BY_NAME[declaration.name] = DECLARATIONS_BY_CLASS[cls] = declaration
        return cls

    return declare if cls is None else declare(cls)


def private_rows(redact: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    """Return the metadata of a dataclass field that holds training rows or raw labels.

    Its value is saved in the owner-only rows file. The fit file holds a substitute, with which the
    object must still predict and train.

    Parameters
    ----------
    redact : callable, optional
        Takes the instance and returns the substitute, without changing the instance. By default,
        the substitute is the field's default.

    Returns
    -------
    dict
        For `dataclasses.field(metadata=...)`.
    """
    return {"redact": redact}


def get_field_values(instance: Any) -> dict[str, Any]:
    """Return the fields of a dataclass or NamedTuple by name. An Enum member has none."""
    if is_dataclass(instance):
        return {field.name: getattr(instance, field.name) for field in fields(instance)}
    return {} if isinstance(instance, Enum) else dict(instance._asdict())


class ShapeChecker:
    """Validates the arrays of one loaded object, because kernels do not check bounds.

    `shapes["name"]` reads a size that the object or one of its ancestors defined. Each `expect`
    method raises ValueError on a mismatch.
    """

    def __init__(self, owner: object, sizes: dict[str, Any]) -> None:
        self._owner = owner
        self._sizes = sizes
        self._child_sizes: dict[int, dict[str, Any]] = {}

    def __getitem__(self, name: str) -> Any:
        return self._sizes[name]

    def define(self, **sizes: Any) -> None:
        """Define sizes for this object and its descendants."""
        self._sizes = self._sizes | sizes

    def define_for(self, child: object, /, **sizes: Any) -> None:
        """Override sizes for the value of one field and its descendants."""
        self._child_sizes[id(child)] = sizes

    def get_sizes_for(self, child: object) -> dict[str, Any]:
        """Return the sizes that the value of a field inherits."""
        return self._sizes | self._child_sizes.get(id(child), {})

    def expect(self, value: Any, *shape: int) -> None:
        """Require an array to have `shape`, or a list to have that length."""
        actual = value.shape if isinstance(value, np.ndarray) else (len(value),)
        if actual != shape:
            raise ValueError(f"{self._describe_field(value)} has shape {actual}, expected {shape}")

    def expect_like(self, template: object) -> None:
        """Require every array field to have the shape and dtype that it has in `template`."""
        values = get_field_values(self._owner)
        for name, expected in get_field_values(template).items():
            if isinstance(expected, np.ndarray):
                self.expect(actual := values[name], *expected.shape)
                if actual.dtype != expected.dtype:
                    raise ValueError(f"{self._describe_field(actual)} has dtype {actual.dtype}")

    def expect_index(self, index: int, size: int) -> None:
        """Require 0 <= `index` < `size`."""
        if index not in range(size):
            raise ValueError(f"{self._describe_field(index)} is {index}, expected below {size}")

    def _describe_field(self, value: object) -> str:
        values = get_field_values(self._owner)
        name = next((name for name in values if values[name] is value), "<element>")
        return f"{type(self._owner).__name__}.{name}"
