"""The neutral form of a saved fit, which migrations edit before any class is built."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np


class Record:
    """The stored name and the fields of one object. Shared objects are the same record."""

    def __init__(self, name: str, /, **fields: Any) -> None:
        self.name = name
        self.fields = fields

    def __getitem__(self, field: str) -> Any:
        if field not in self.fields:
            raise ValueError(f"{self.name} has no field {field!r}")
        return self.fields[field]

    def __setitem__(self, field: str, value: Any) -> None:
        self.fields[field] = value

    def __repr__(self) -> str:
        return f"Record({self.name}: {', '.join(self.fields)})"

    def pop(self, field: str) -> Any:
        """Remove and return a field. Raises ValueError if it is missing."""
        value = self[field]
        del self.fields[field]
        return value

    def rename_fields(self, /, **new_names: str) -> None:
        """Rename fields simultaneously, given as `old="new"`."""
        self.fields |= {new: self.pop(old) for old, new in new_names.items()}

    def extract(self, name: str, /, *fields: str, **renamed: str) -> Record:
        """Move `fields`, and those given as `old="new"`, to a new record called `name`."""
        new_names = {field: field for field in fields} | renamed
        return Record(name, **{new: self.pop(old) for old, new in new_names.items()})

    def replace_with(self, other: Record) -> None:
        """Take the name and fields of `other`, so that every reference sees the replacement."""
        self.name, self.fields = other.name, other.fields

    def find(self, *names: str) -> list[Record]:
        """Return this record and its descendants that have one of `names`, parents first.

        With no names, return all of them. Instances of users' own classes never match.
        """
        return [
            record
            for record in _iterate_records(self, set())
            if not isinstance(record, UserRecord) and (not names or record.name in names)
        ]


class UserRecord(Record):
    """An instance of a user's dataclass, which is built only if the caller trusts the class."""


class Document(Record):
    """The root record, with the fields "fit" and "extra", and edits of all records of a class."""

    def rename_class(self, old: str, new: str) -> None:
        """Change a stored name."""
        for record in self.find(old):
            record.name = new

    def rename_class_fields(self, name: str, /, **new_names: str) -> None:
        """Rename fields of class `name`, given as `old="new"`."""
        for record in self.find(name):
            record.rename_fields(**new_names)

    def add_fields(self, name: str, /, **values: Any) -> None:
        """Add fields to class `name`. A value is copied, or if callable, called with the record."""
        for record in self.find(name):
            for field, value in values.items():
                record[field] = value(record) if callable(value) else deepcopy(value)

    def remove_fields(self, name: str, /, *fields: str) -> None:
        """Remove fields from class `name`."""
        for record in self.find(name):
            for field in fields:
                record.pop(field)

    def split_array(self, name: str, field: str, /, **indices: Any) -> None:
        """Replace an array of class `name` by parts of it, given as `new_field=np.s_[:, 0]`."""
        for record in self.find(name):
            array = record.pop(field)
            record.fields |= {new: array[index].copy() for new, index in indices.items()}


def _iterate_records(value: Any, visited: set[Record]) -> Iterator[Record]:
    if isinstance(value, Record):
        if value in visited:
            return
        visited.add(value)
        yield value
        value = value.fields
    if isinstance(value, dict | frozendict):
        value = list(value.values())
    elif isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value.flat)
    if isinstance(value, list | tuple | set | frozenset):
        for item in value:
            if type(item) is not str:
                yield from _iterate_records(item, visited)
