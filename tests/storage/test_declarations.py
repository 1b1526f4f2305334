"""Classes declare themselves as stored, and loading imports only the modules that a file needs."""

import json
import pkgutil
from dataclasses import dataclass, field, fields, is_dataclass
from enum import StrEnum
from importlib import import_module
from typing import NamedTuple, Union, get_args, get_origin

import numpy as np
import pytest
from archives import expect_error, read_members, rewrite_document, start_python

import upweight as uw
from upweight import storage
from upweight.base.arrays import Floats
from upweight.base.stored import DECLARATIONS_BY_CLASS, stored
from upweight.storage.registry import index_declarations


@stored
class ExampleKind(StrEnum):
    LINEAR = "linear"


@stored
class ExampleState(NamedTuple):
    values: Floats


@stored(name="RenamedExample")
@dataclass
class Example:
    kind: ExampleKind
    states: list[ExampleState]
    count: int = 0
    cache: list = field(default_factory=list, metadata={"saved": False})


def test_declared_classes_round_trip_with_shared_references(path):
    state = ExampleState(np.arange(3.0))
    example = Example(ExampleKind.LINEAR, [state, state], 5, ["not saved"])
    storage.save(uw.load(path), path, {"example": example, "values": state.values})
    extra = storage.load_with_extra(path)[1]
    actual = extra["example"]

    assert b'"RenamedExample"' in read_members(path)["upweight.json"]
    assert (type(actual), actual.count, actual.cache) == (Example, 5, [])
    assert actual.kind is ExampleKind.LINEAR
    assert actual.states[0] is actual.states[1]
    assert actual.states[0].values is extra["values"]


def test_missing_field_does_not_take_its_default(path):
    record = {"object": ["RenamedExample", {"kind": None, "states": []}]}
    rewrite_document(path, extra={"dict": [["example", record]]})

    with expect_error("RenamedExample lacks the fields.*count"):
        uw.load(path)


def test_duplicate_stored_name_is_rejected():
    with pytest.raises(TypeError, match="same stored name"):
        stored(name=uw.Fit.__name__)(Example)


@pytest.fixture(scope="module")
def declarations():
    for module in pkgutil.walk_packages(uw.__path__, "upweight."):
        if module.name != "upweight.__main__":
            import_module(module.name)
    return [d for cls, d in DECLARATIONS_BY_CLASS.items() if cls.__module__.startswith("upweight.")]


def test_source_index_matches_declarations(declarations):
    assert index_declarations() == {d.name: d.cls.__module__ for d in declarations}


def find_dataclasses(annotation):
    if isinstance(annotation, type) and is_dataclass(annotation):
        return [annotation]
    if get_origin(annotation) not in (list, tuple, dict, Union):
        return []
    return [cls for argument in get_args(annotation) for cls in find_dataclasses(argument)]


def test_every_step_decay_and_field_type_is_declared(declarations):
    required = {
        cls for name in uw.steps.__all__ for cls in find_dataclasses(getattr(uw.steps, name))
    }
    required |= set(uw.Exponential.__base__.__subclasses__())
    for declaration in declarations:
        for item in fields(declaration.cls) if is_dataclass(declaration.cls) else ():
            if item.metadata.get("saved", True):
                required |= {cls for cls in find_dataclasses(item.type) if not cls.__subclasses__()}

    undeclared = required - DECLARATIONS_BY_CLASS.keys()
    assert {cls for cls in undeclared if cls.__module__.startswith("upweight.")} == set()


def test_load_imports_only_required_modules(path):
    code = (
        "import json, sys, upweight as uw; uw.load(sys.argv[1]); print(json.dumps([*sys.modules]))"
    )
    modules = set(json.loads(start_python(code, path).communicate()[0]))

    assert "upweight.storage" in modules
    assert not modules & {"upweight.forecast", "sklearn", "skops", "lightgbm", "holidays"}
