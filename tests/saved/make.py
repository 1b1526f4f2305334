"""Save small fits, with their outputs, for every later release to load.

Run `python tests/saved/make.py` once per release, and commit the directory that it creates.
Files that exist are never regenerated.
"""

import json
import warnings
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import upweight as uw
from upweight import steps

SAVED_DIRECTORY = Path(__file__).parent
HORIZON = 3
STORE_COUNT = 2


@dataclass(frozen=True, repr=False)
class Center(steps.Step):
    """A user-defined step that learns."""

    columns: str
    mean: float = 0.0

    def learn(self, rows, frequency):
        return self.changed(mean=rows[self.names[0]].mean())

    def apply(self, rows):
        return rows.select(distance=(pl.col(self.names) - self.mean).abs())


EVERY_STEP = [
    steps.Calendar("weekday"),
    steps.Holidays("US", dates={"sale": "03-15"}),
    steps.Seasonal("30d", order=1),
    steps.Log("price"),
    steps.Lag("sales", ago="7d"),
    steps.Diff("sales", rows=1),
    steps.Rolling("sales", rows=3),
    steps.DecayedMean("sales", half_life="5d"),
    steps.DropConstant(),
    steps.Normalize(),
    steps.PCA(components=3),
]
LEARNED_STEPS = [
    steps.Holidays("US", only=["Washington's Birthday", "Christmas Day"], observed=True),
    steps.Normalize("price"),
    Center("price"),
    steps.Lag("sky", rows=1),
    steps.Rolling("sales", over="7d", ago="3d"),
]
workflow = partial(uw.Workflow, time="day", target="sales", group="store", features=["price"])
forecaster = partial(uw.Forecaster, time="day", target="sales", group="store", horizon=HORIZON)
# One case for each kind of model, on the daily table.
MODEL_CASES = {
    "auto": workflow(features=["price", "sky"]),
    "steps": workflow(steps=EVERY_STEP, target_transform="log"),
    "per_group": workflow(decay="20d", per_group=True, label_delay="2d"),
    "no_decay": workflow(decay=None),
    "window": workflow(decay=uw.Window("10d")),
    "linear_decay": workflow(decay=uw.LinearDecay("10d")),
    "power_decay": workflow(decay=uw.PowerDecay(1, "10d")),
    "two_classes": workflow(target="busy", decay="40d"),
    "three_classes": workflow(target="sky", group=None),
    "window_classes": workflow(target="busy", decay=uw.Window("30d")),
    "trees": workflow(model="trees"),
    "blend": workflow(model="blend"),
    "tree_classes": workflow(target="busy", model="trees", decay="40d"),
    "regressor": workflow(model=make_pipeline(StandardScaler(), Ridge()), decay="40d"),
    "classifier": workflow(target="busy", model=LogisticRegression(), decay="40d"),
    "forecast": forecaster(season=7, features=["price"]),
    "forecast_blend": forecaster(model="blend"),
}
# Further states of the stored classes. The text before "-" names the table.
STATE_CASES = {
    "daily-learned_steps": workflow(steps=LEARNED_STEPS, decay="20d"),
    "daily-auto_classes": workflow(target="busy"),
    "daily-auto_per_group": workflow(per_group=True),
    "daily-auto_no_features": workflow(features=[], group=None, label_delay="2d"),
    "daily-power_per_group": workflow(decay=uw.PowerDecay(1, "10d"), per_group=True),
    "daily-power_classes": workflow(
        target="busy", decay=uw.PowerDecay(1, "10d"), per_group=True, label_delay="2d"
    ),
    "daily-auto_estimator": workflow(
        model=Ridge(), features=["price", "sky"], steps=[steps.Normalize()]
    ),
    "daily-auto_classifier": workflow(target="busy", model=LogisticRegression()),
    "daily-multiclass_trees": workflow(target="sky", model="trees", decay="40d", group=None),
    "daily-estimator_per_group": workflow(model=Ridge(), decay="40d", per_group=True),
    "daily-blend_half_life": workflow(model="blend", decay="40d", group=None),
    "numeric-weights": workflow(
        decay=20, features=["price", "sky"], importance="importance", frequency="frequency"
    ),
    "numeric-integer_classes": workflow(target="frequency", task="classification", decay=40),
    "zoned-pandas": workflow(decay="20h", steps=[steps.Lag("sales", ago="3h")]),
    "zoned-forecast": forecaster(season=4, step="1h"),
    "weekly-holidays": workflow(decay="1y", steps=[steps.Holidays("US")]),
    "monthly-forecast": forecaster(steps=[steps.Lag("sales", rows=3)]),
}
CASES = MODEL_CASES | STATE_CASES

_DAY = pl.int_range(pl.len()) // STORE_COUNT
_TABLE_COLUMNS = {
    "daily": {},
    "numeric": {
        "day": _DAY,
        "price": pl.when(_DAY % 17 != 5).then("price"),
        "importance": 1 + _DAY % 3 / 2,
        "frequency": 1 + pl.int_range(pl.len()) % 5 // 3,
    },
    "zoned": {"day": pl.datetime(2024, 3, 29, time_zone="Europe/Berlin") + pl.duration(hours=_DAY)},
    "weekly": {"day": pl.date(2023, 1, 2) + pl.duration(weeks=_DAY)},
    "monthly": {"day": pl.date(2015, 1, 31).dt.offset_by(pl.format("{}mo", _DAY))},
}


def get_table_name(case):
    return case.rpartition("-")[0] or "daily"


def make_table(day_count=100, name="daily"):
    """Return the training rows, and the rows of the next `HORIZON` timestamps."""
    rng, size = np.random.default_rng(0), STORE_COUNT * (day_count + HORIZON)
    day, price = np.arange(size) // STORE_COUNT, rng.uniform(1, 3, size)
    level = 40 + 3 * np.sin(day / 12) + day % 7 + 5 * (np.arange(size) % STORE_COUNT)
    sales = level - price * (2 + np.cos(day / 20)) + rng.normal(size=size)
    rows = pl.DataFrame(
        {
            "day": np.datetime64(date(2024, 1, 1)) + day,
            "store": ["north", "south"] * (size // STORE_COUNT),
            "price": price,
            "sky": rng.choice(["rain", "sun", "snow"], size),
            "sales": sales,
            "busy": sales > level - 4,
        }
    ).with_columns(**_TABLE_COLUMNS[name])
    return rows[: STORE_COUNT * day_count], rows[STORE_COUNT * day_count :]


def fit_case(case):
    rows = make_table(name=get_table_name(case))[0]
    with warnings.catch_warnings(action="ignore", category=uw.UpweightWarning):
        return CASES[case].fit(rows.to_pandas() if case.endswith("pandas") else rows)


def compute_outputs(case, fit, rows):
    """Return the predicted numbers by column."""
    level = 0.8 if CASES[case].target == "sales" else None
    return fit.predict(rows, level=level).select(pl.col(pl.Float64)).to_dict(as_series=False)


def write_release(directory):
    """Write the missing fits, and record what each predicts before and after an update."""
    directory.mkdir(exist_ok=True)
    expected = {}
    for case in CASES:
        path, name = directory / f"{case}.uw", get_table_name(case)
        new, later = make_table(100, name)[1], make_table(101, name)[1]
        pl.concat([new, later]).write_parquet(directory / f"{name}.parquet")
        if not path.exists():
            fit_case(case).save(path)
        fit = uw.load(path, trusted=[Center])
        expected[case] = {"loaded": compute_outputs(case, fit, new)}
        try:
            updated = fit.update(new[:STORE_COUNT])
        except uw.UpweightError as error:
            print(f"{case}: {error}")
        else:
            expected[case]["updated"] = compute_outputs(case, updated, later)
    lines = ",\n".join(f"{json.dumps(case)}: {json.dumps(expected[case])}" for case in expected)
    (directory / "expected.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    write_release(SAVED_DIRECTORY / uw.__version__)
