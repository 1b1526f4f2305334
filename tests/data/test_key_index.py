import pickle

import numpy as np
import polars as pl
import pytest

from upweight.data import key_index, roles
from upweight.data.key_index import KeyIndex
from upweight.data.roles import GroupIndex


def mask_hashes(monkeypatch, mask):
    hash_rows = key_index._hash_rows
    monkeypatch.setattr(key_index, "_hash_rows", lambda keys: hash_rows(keys) & np.uint64(mask))


@pytest.mark.parametrize("hash_mask", [2**64 - 1, 255])
@pytest.mark.parametrize("column_count", [1, 2])
@pytest.mark.parametrize("key_count", [0, 1, 3_000])
def test_key_index_matches_dict_lookup(monkeypatch, key_count, column_count, hash_mask):
    mask_hashes(monkeypatch, hash_mask)
    labels = [None, *("é" * (k % 20) + str(k) for k in range(key_count + 2))]
    frame = pl.DataFrame({"label": labels, "number": [k % 3 or None for k in range(len(labels))]})
    frame = frame[:, :column_count]
    keys, queries = frame.head(key_count), frame.sample(9_000, with_replacement=True, seed=0)
    index_by_key = {key: index for index, key in enumerate(keys.rows())}

    indices = KeyIndex(keys.get_columns()).find_indices(queries.get_columns())

    assert indices.tolist() == [index_by_key.get(key, -1) for key in queries.rows()]


def test_unpickled_groups_are_found_under_another_hash_function(monkeypatch):
    monkeypatch.setattr(roles, "_MIN_HASH_TABLE_KEY_COUNT", 1)
    keys = pl.DataFrame({"store": [f"store {k}" for k in range(500)]})
    groups = GroupIndex.from_keys(keys)
    groups.get_indices(keys)
    content = pickle.dumps(groups)
    mask_hashes(monkeypatch, 2**64 - 2)

    assert pickle.loads(content).get_indices(keys).tolist() == list(range(500))
