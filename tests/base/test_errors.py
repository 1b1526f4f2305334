import pickle

import pytest

import upweight as uw
from upweight.base.errors import Arg, Call, Message, PerInterface, Repr, warn


def test_error_generates_first_line_from_fields():
    error = uw.ParameterError(parameter="base", value=2, expected="a float in (0, 1]", hint="Fix.")

    assert str(error) == "base=2 is invalid: expected a float in (0, 1].\n  Fix."
    assert (error.parameter, error.value, error.hint) == ("base", 2, "Fix.")


def test_error_takes_parameter_from_first_line_only():
    error = uw.DataError(t"{Arg('start', '2024')} leaves no rows.", "", hint=Arg("every"))

    assert str(error) == "start='2024' leaves no rows.\n  every="
    assert (error.parameter, error.value) == ("start", "2024")
    assert uw.DataError("No rows.", hint=Arg("every")).parameter is None


def test_error_survives_pickling_with_references():
    error = uw.ColumnError(
        t"{'a'!r} is missing.", column="a", hint=t"Use {Call('fit.update')}{PerInterface('()')}."
    )

    actual = pickle.loads(pickle.dumps(error))

    assert type(actual) is uw.ColumnError
    assert str(actual) == "'a' is missing.\n  Use fit.update()."
    assert actual.column == "a"
    assert {Repr("'a'"), Call("fit.update")} <= set(actual.message.parts)


def test_message_keeps_references_when_nested_and_joined():
    inner = Message(t"pass {Arg('level', 0.9)}")

    actual = Message("; ").join([t"{0.5:.0%}", t"then {inner}"])

    assert actual == "50%; then pass level=0.9"
    assert Arg("level", 0.9) in actual.parts


def test_warn_keeps_references():
    with pytest.warns(uw.UpweightWarning, match="Pass group=") as records:
        warn(t"Pass {Arg('group')}.")

    assert Arg("group") in records[0].message.message.parts
