"""Each release's files predict and update as they did in that release, also once saved again."""

import json

import polars as pl
import polars.selectors as cs
import pytest
from polars.testing import assert_frame_equal
from saved import make

import upweight as uw

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

FIXTURES = sorted(make.SAVED_DIRECTORY.glob("*/*.uw"))


def assert_outputs_close(actual, expected, rel_tol=1e-7):
    assert_frame_equal(pl.DataFrame(actual), pl.DataFrame(expected), rel_tol=rel_tol, abs_tol=1e-7)


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_released_file_predicts_updates_and_saves(path, tmp_path):
    case = path.stem
    expected = json.loads(path.with_name("expected.json").read_text())[case]
    rows = pl.read_parquet(path.with_name(f"{make.get_table_name(case)}.parquet"))
    new, later = rows.iter_slices(make.HORIZON * make.STORE_COUNT)

    def save_and_load(fit):
        fit.save(tmp_path / "fit.uw")
        return uw.load(tmp_path / "fit.uw", trusted=[make.Center])

    migrated = uw.load(path, trusted=[make.Center])
    for fit in migrated, save_and_load(migrated):
        assert_outputs_close(make.compute_outputs(case, fit, new), expected["loaded"])
        assert fit.summary()
        updated = save_and_load(fit.update(new[: make.STORE_COUNT]))
        if "updated" in expected:
            # A forecaster now refits less often, and keeps its released interval widths.
            rel_tol = 0.01 if "forecast" in case else 1e-7
            actual = make.compute_outputs(case, updated, later)
            assert_outputs_close(actual, expected["updated"], rel_tol)
        else:  # the release refused this update, and one timestamp should change little
            assert updated.summary()["rows"] > fit.summary()["rows"]
            old, actual = (each.predict(later).select(cs.float()) for each in (fit, updated))
            assert_frame_equal(actual, old, rel_tol=0.1, abs_tol=0.1)
