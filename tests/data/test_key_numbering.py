"""Groups are numbered by first appearance, whatever the order and the type of their keys."""

import numpy as np
import polars as pl
import pytest

from upweight.data.key_numbering import KeyNumbering
from upweight.data.roles import find_key_runs
from upweight.data.shards import MemoryEstimate

KEY = pl.col("key")
KEY_EXPRESSIONS = {
    "integer": [KEY],
    "string": [pl.format("warehouse item {}", KEY)],
    "categorical": [pl.format("item {}", KEY).cast(pl.Categorical)],
    "pair with nulls": [(KEY // 7).replace(3, None), (KEY % 7).cast(pl.String).alias("size")],
}


def make_keys(order, key_type):
    rng = np.random.default_rng(0)
    keys = np.tile(rng.permutation(300), (100 if order == "by group" else 12, 1))
    keys = (keys[:, :40].T if order == "by group" else keys).ravel()
    if order == "by time with gaps":
        keys = keys[rng.random(len(keys)) > 0.01]
    elif order == "shuffled":
        keys = rng.permutation(keys)
    return pl.DataFrame({"key": keys}).select(KEY_EXPRESSIONS[key_type])


@pytest.mark.parametrize("key_type", KEY_EXPRESSIONS)
@pytest.mark.parametrize("order", ["by time", "by time with gaps", "by group", "shuffled"])
def test_numbers_match_a_dictionary(order, key_type, monkeypatch):
    monkeypatch.setattr("upweight.data.key_numbering._SLICE_ROW_COUNT", 512)
    rows, expected_numbers = make_keys(order, key_type), {}
    expected = [expected_numbers.setdefault(key, len(expected_numbers)) for key in rows.rows()]
    numbering = KeyNumbering(rows.columns)
    actual = [numbering.number_rows(batch) for batch in (rows[:0], rows[:250], rows[250:])]

    assert np.concatenate(actual).tolist() == expected
    assert numbering.keys.rows() == list(expected_numbers)


@pytest.mark.parametrize("key_type", KEY_EXPRESSIONS)
def test_key_runs_end_where_any_key_changes(key_type):
    rows = make_keys("by group", key_type)

    assert find_key_runs(rows, rows.columns).tolist() == list(range(0, 4001, 100))


def test_large_shard_counts_are_multiples_of_four():
    memory = MemoryEstimate(row_bytes=300_000_000, group_bytes=0)

    assert [memory.count_shards(n, 1000) for n in (5, 6, 15, 17, 23)] == [1, 6, 15, 16, 20]
