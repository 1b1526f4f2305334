"""The edits that migrations apply to records."""

import numpy as np
import pytest

from upweight.storage.records import Document, Record, UserRecord


@pytest.fixture
def document():
    shared = Record("State", left=1, right=2, table=np.arange(6.0).reshape(3, 2))
    fit = Record("Fit", states=[shared, {"key": (shared,)}], step=UserRecord("State", left=0))
    return Document("", fit=fit, extra={})


def test_find_returns_shared_record_once_and_skips_user_classes(document):
    assert document.find("State") == [document["fit"]["states"][0]]


def test_rename_class_fields_swaps_names(document):
    document.rename_class("State", "Pair")
    document.rename_class_fields("Pair", left="right", right="left")
    [record] = document.find("Pair")

    assert (record["left"], record["right"]) == (2, 1)


def test_split_array_add_and_remove_fields(document):
    document.split_array("State", "table", mean=np.s_[:, 0], variance=np.s_[:, 1])
    document.add_fields("State", total=lambda record: record["left"] + record["right"], name="a")
    document.remove_fields("State", "left", "right")

    expected = {"mean": [0, 2, 4], "variance": [1, 3, 5], "total": 3, "name": "a"}
    np.testing.assert_equal(document.find("State")[0].fields, expected)


def test_replace_with_updates_every_reference(document):
    [record] = document.find("State")
    record.replace_with(Record("Wrapper", inner=record.extract("Inner", "left", right="other")))

    assert document["fit"]["states"][1]["key"][0]["inner"].fields == {"left": 1, "other": 2}


@pytest.mark.parametrize(
    "migrate",
    [
        lambda document: document.rename_class_fields("State", absent="new"),
        lambda document: document.remove_fields("State", "absent"),
        lambda document: document.split_array("State", "absent", first=0),
        lambda document: document.add_fields("State", new=lambda record: record["absent"]),
    ],
)
def test_migration_fails_on_missing_field(migrate, document):
    with pytest.raises(ValueError, match="State has no field 'absent'"):
        migrate(document)
