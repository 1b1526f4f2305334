import numpy as np
import polars as pl
import pytest

import upweight as uw

pytestmark = pytest.mark.filterwarnings("ignore::upweight.UpweightWarning")


def compute_new_group_rmse(row_count, level_scale=0.0, slope_scale=0.0, group_count=10):
    """Return the mean test RMSE of a group that has `row_count` rows, where the others have 200."""
    errors = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(220, group_count, 4))
        y = (x * (1 + slope_scale * rng.normal(size=(group_count, 4)))).sum(axis=2)
        y += level_scale * rng.normal(size=group_count) + rng.normal(size=y.shape)
        time, group = np.indices(y.shape).reshape(2, -1)
        frame = pl.DataFrame(x.reshape(-1, 4)).with_columns(t=time, g=group, y=y.ravel())
        train = frame.filter((time < 200) & ((group > 0) | (time >= 200 - row_count)))
        test = frame.filter((time >= 200) & (group == 0))
        fit = uw.Workflow("t", "y", group="g", per_group=True).fit(train)
        errors.append(((fit.predict(test)["prediction"] - test["y"]) ** 2).mean() ** 0.5)
    return np.mean(errors)


@pytest.mark.parametrize("row_count", [1, 4, 5, 8, 16])
def test_new_group_is_no_worse_than_pooled_fit(row_count):
    assert compute_new_group_rmse(row_count) < 1.05 * compute_new_group_rmse(0)


def test_new_group_learns_its_level_from_few_rows():
    # With the true slopes, its level from 4 rows gives 1.12. The pooled fit gives about 5.
    assert compute_new_group_rmse(4, level_scale=5) < 1.6


def test_young_group_keeps_its_slopes_where_groups_differ():
    # Least squares on 16 rows gives 1.22, and the pooled fit about 6.
    assert compute_new_group_rmse(16, slope_scale=3) < 1.5


@pytest.mark.parametrize("row_count", [1, 2, 3])
def test_first_rows_of_new_group_remove_its_level_error(row_count):
    rng = np.random.default_rng(0)
    time, group = np.indices((61, 50)).reshape(2, -1)
    x, noise = rng.normal(size=(2, len(time)))
    y = 1000 + 200 * rng.normal(size=50)[group] + 10 * x + 5 * noise
    frame = pl.DataFrame({"t": time, "g": group, "x": x, "y": y})
    train = frame.filter((time < 60) & ((group < 40) | (time >= 60 - row_count)))
    test = frame.filter((time == 60) & (group >= 40))
    fit = uw.Workflow("t", "y", group="g", per_group=True).fit(train)
    assert ((fit.predict(test)["prediction"] - test["y"]) ** 2).mean() ** 0.5 < 12
