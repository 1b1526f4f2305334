import pytest

from upweight.base.errors import Arg, Call, PerInterface
from upweight.cli.messages import render_message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (Arg("level", [0.8, 0.95]), "--level 0.8 0.95"),
        (Arg("same_time", True), "--same-time"),
        (Arg("group"), "--group"),
        (Arg("features", []), "--features none"),
        (Arg("target", "Unit Price"), "--target 'Unit Price'"),
        (Arg("half_life", "90d"), "--decay 90d"),
        (Arg("not_a_flag", 1), "not_a_flag=1"),
        (Call("fit.update"), "upweight update"),
        (PerInterface("in Python", t"with {Arg('zone')}"), "with --zone"),
        ("a column named 'level=1' or uw.Workflow", "a column named 'level=1' or uw.Workflow"),
        (t"{'\x1b[2J'}", "\\x1b[2J"),
    ],
)
def test_render_message_uses_structure_only(text, expected):
    assert render_message(text) == expected
