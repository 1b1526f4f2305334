"""Chick growth: lags within chick, tested on held-out chicks. See docs/examples/chicks.md."""

from dataclasses import replace
from pathlib import Path

import polars as pl
import polars.selectors as cs

import upweight as uw
from upweight.steps import Lag, Log

path = Path(__file__).parents[1] / "tests" / "reference" / "chickweight.csv"
chicks = pl.read_csv(path, schema_overrides={"Diet": pl.Enum(["1", "2", "3", "4"])})
held_out = [4, 5, 6, 14, 24, 28, 30, 31, 36, 40, 41, 43, 48]
train, test = uw.splits.by_group(chicks, "Chick", test=held_out)

two_lags = Lag("weight", rows=[1, 2])
level = uw.Workflow(
    time="Time",
    target="weight",
    group="Chick",
    features=["Time", "Diet"],
    steps=[two_lags],
    decay=None,
)
log = replace(level, target_transform="log")
log_lags = replace(log, steps=[two_lags, Log(cs.contains("_lag_"))])

print("Three models and three baselines, one weighing ahead:")
result = uw.evaluate({"level": level, "log": log, "log, log lags": log_lags}, train, test)
print(result.scores(baselines=["first value", "drift"]))
print(level.fit(train).coefficients().select("term", "estimate", "std_error"))

print("The error by day:")
print(result.scores(by="time").pivot("model", index="Time", values="rmse"))

print("One to three lags, on the same rows:")
by_lags = {
    f"{n} back": replace(level, steps=[Lag("weight", rows=range(1, n + 1))]) for n in (1, 2, 3)
}
lags = uw.evaluate(by_lags, train, test)
print(lags)

print("Five weighings ahead, from the held-out chicks' first ten days:")
growth = uw.Forecaster("Time", "weight", group="Chick", horizon=5, features="Diet")
growth_fit = growth.fit(train.filter(pl.col("Time") < 21))
forecast = growth_fit.predict(history=test.filter(pl.col("Time") <= 10), level=0.9)
ahead = forecast.join(test, on=["Time", "Chick"])
errors = pl.col("weight") - pl.col("prediction")
is_covered = pl.col("weight").is_between("lower", "upper")
by_day = ahead.group_by("Time").agg(rmse=errors.pow(2).mean().sqrt(), coverage=is_covered.mean())
print(by_day.sort("Time"))

print("A change computed from today's weight gives the answer away:")
leaky = chicks.with_columns(
    lag1=pl.col("weight").shift().over("Chick"), diff1=pl.col("weight").diff().over("Chick")
).drop_nulls()
flawed = replace(log, features=["Time", "lag1", "diff1"], steps=[])
leak = uw.evaluate(flawed, *uw.splits.by_group(leaky, "Chick", test=held_out))
print(leak)
