from datetime import date

import numpy as np
import polars as pl
import pytest

import upweight as uw

PANEL = pl.DataFrame({"t": np.tile(np.arange(8), 10), "g": np.repeat(np.arange(10), 8)})


def test_by_time_keeps_timestamp_on_one_side():
    rows = pl.DataFrame({"t": [3, 1, 1, 2, 1, 3]})
    for fraction in (0.01, 0.2, 0.5, 0.99):
        train, test = uw.splits.by_time(rows, "t", test=fraction)
        assert train["t"].max() < test["t"].min()
        assert train.height + test.height == 6


def test_by_time_excludes_delayed_labels():
    train, test = uw.splits.by_time(PANEL, "t", at=5, label_delay=2)
    assert (train["t"].max(), test["t"].min()) == (3, 5)


def test_by_time_keeps_pandas_index():
    rows = pl.DataFrame({"d": [date(2024, 1, k) for k in (3, 1, 2)]}).to_pandas()
    rows.index = ["c", "a", "b"]
    train, test = uw.splits.by_time(rows, "d", at="2024-01-02")
    assert (list(train.index), list(test.index)) == (["a"], ["c", "b"])


def test_by_group_depends_only_on_seed():
    def get_test_groups(rows, seed):
        train, test = uw.splits.by_group(rows, "g", test=0.3, seed=seed)
        assert not set(train["g"]) & set(test["g"])
        return set(test["g"])

    assert len(get_test_groups(PANEL, 1)) == 3
    assert (
        get_test_groups(PANEL, 1)
        == get_test_groups(PANEL.reverse().to_pandas(), 1)
        != get_test_groups(PANEL, 2)
    )


def test_by_group_accepts_listed_keys():
    assert set(uw.splits.by_group(PANEL, "g", test=[2, 5]).test["g"]) == {2, 5}
    assert uw.splits.by_group(PANEL, ["g", "t"], test=[(2, 5)]).test.rows() == [(5, 2)]
    categories = PANEL.to_pandas().astype({"g": "category"})
    assert set(uw.splits.by_group(categories, "g", test=[2]).test["g"]) == {2}


def test_group_folds_hold_out_each_group_once():
    folds = [set(test["g"]) for _, test in uw.splits.group_folds(PANEL, "g", folds=4)]
    assert sorted(map(len, folds)) == [2, 2, 3, 3]
    assert set().union(*folds) == set(range(10))


def test_walk_forward_follows_calendar_and_label_delay():
    days = pl.date_range(date(2024, 1, 1), date(2024, 4, 10), eager=True).shuffle(0)
    cv = uw.splits.WalkForward(days, start="2024-02-01", every="1mo", label_delay="3d")
    actual = [(days[a].max(), days[b].min(), len(b)) for a, b in cv.split()]
    assert actual == [
        (date(2024, 1, 29), date(2024, 2, 1), 29),
        (date(2024, 2, 27), date(2024, 3, 1), 31),
        (date(2024, 3, 29), date(2024, 4, 1), 10),
    ]


def test_walk_forward_works_as_sklearn_cv():
    from sklearn.dummy import DummyRegressor
    from sklearn.model_selection import cross_val_score

    cv = uw.splits.WalkForward(PANEL["t"], folds=2)
    scores = cross_val_score(
        DummyRegressor(), PANEL.to_numpy(), PANEL["t"], cv=cv, scoring="neg_mean_absolute_error"
    )
    assert (-scores).tolist() == [4.5 - 1.5, 6.5 - 2.5]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.by_time(PANEL, "t", at=99), "no rows to test"),
        (lambda s: s.by_time(PANEL, "t", at=0), "no rows to train"),
        (lambda s: s.by_time(PANEL, "T"), "Did you mean 't'"),
        (lambda s: s.by_time(PANEL, "t", test=25), "not a fraction"),
        (lambda s: s.by_group(PANEL, "g", test=[3, 44]), "not in 'g': 44"),
        (lambda s: s.by_group(PANEL, "g", test=range(10)), "every group"),
        (lambda s: s.group_folds(PANEL, "g", folds=11), "10 groups"),
        (lambda s: s.WalkForward(PANEL["t"], start=0), "no rows to train"),
        (lambda s: list(s.WalkForward(PANEL["t"]).split(np.ones((3, 1)))), "X has 3 rows"),
    ],
)
def test_splits_reject_invalid_input(call, message):
    with pytest.raises(uw.UpweightError, match=message):
        call(uw.splits)
