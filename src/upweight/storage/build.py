"""Build objects from current-format records, using only declared or trusted classes."""

from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import numpy as np

from upweight.base.errors import StorageError, format_list
from upweight.storage.archive import Archive
from upweight.storage.deserialize import CACHE_LINE_BYTES, allocate_aligned
from upweight.storage.estimators import make_untrusted_error
from upweight.storage.records import Record, UserRecord
from upweight.storage.registry import find_class
from upweight.storage.serialize import get_saved_fields


class ObjectBuilder:
    """Replaces records by instances. A shared record or array stays shared."""

    def __init__(self, archive: Archive, trusted: list[Any]) -> None:
        self._archive, self._trusted = archive, trusted
        self._instances: dict[int, Any] = {}

    def build(self, value: Any) -> Any:
        """Return `value` with every record in it replaced by an instance."""
        cls = type(value)
        if cls in (list, tuple, set, frozenset):
            return cls(item if type(item) is str else self.build(item) for item in value)
        if cls in (dict, frozendict):
            return cls((self.build(key), self.build(item)) for key, item in value.items())
        if not isinstance(value, Record | np.ndarray):
            return value
        if id(value) not in self._instances:
            if isinstance(value, np.ndarray):
                instance = self._build_array(value)
            elif isinstance(value, UserRecord):
                instance = self._build_trusted(value)
            else:
                instance = self._build_declared(value)
            self._instances[id(value)] = instance
        return self._instances[id(value)]

    def _build_array(self, array: Any) -> Any:
        """Copy to contiguous, aligned memory an array that a migration created or sliced."""
        if array.dtype == object:
            return np.fromiter(map(self.build, array.flat), object).reshape(array.shape)
        if array.flags.forc and array.ctypes.data % CACHE_LINE_BYTES == 0:
            return array
        aligned = allocate_aligned(array.nbytes).view(array.dtype).reshape(array.shape)
        aligned[...] = array
        return aligned

    def _build_declared(self, record: Record) -> Any:
        cls = find_class(record.name)
        if cls is None:
            raise self._archive.make_unknown_content_error(f"the class {record.name!a}")
        expected = set(get_saved_fields(cls))
        if unknown := sorted(record.fields.keys() - expected):
            raise self._archive.make_unknown_content_error(f"{record.name} fields {unknown!a}")
        if missing := sorted(expected - record.fields.keys()):
            raise ValueError(f"{record.name} lacks the fields {missing}")
        return self._instantiate(cls, record)

    def _build_trusted(self, record: Record) -> Any:
        # Match by name only: a class may be in `__main__` in one program and a module in another.
        cls = next((cls for cls in self._trusted if cls.__name__ == record.name), None)
        if cls is None:
            raise make_untrusted_error(self._archive.path, [record.name])
        if unknown := sorted(record.fields.keys() - set(get_saved_fields(cls))):
            raise StorageError(
                f"{record.name} had {format_list(unknown)} when {self._archive.path!r} was saved, "
                "but the trusted class has no such fields.",
                path=self._archive.path,
                hint="Pass the class as it was, or fit again.",
            )
        instance = self._instantiate(cls, record)
        if post_init := getattr(instance, "__post_init__", None):
            post_init()
        return instance

    def _instantiate(self, cls: Any, record: Record) -> Any:
        """Set a dataclass's fields without calling `__init__`. Unsaved fields take defaults."""
        values = {name: self.build(value) for name, value in record.fields.items()}
        if not is_dataclass(cls):
            return cls(**values)
        instance = object.__new__(cls)  # type: ignore[arg-type]
        for field in fields(cls):
            if field.name in values:
                value = values[field.name]
            elif field.default_factory is not MISSING:
                value = field.default_factory()
            elif field.default is not MISSING:
                value = field.default
            else:
                raise ValueError(f"{record.name} lacks the field {field.name!r}")
            object.__setattr__(instance, field.name, value)
        return instance
