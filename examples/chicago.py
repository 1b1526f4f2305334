"""Riders at a Chicago station: a fixed decay, then a learned one. See docs/examples/chicago.md."""

from dataclasses import replace

import upweight as uw
from upweight.steps import PCA, Calendar, DropConstant, Holidays, Normalize

train, test = uw.splits.by_time(uw.datasets.chicago(), "date", at="2016-01-01")
weighted = uw.Workflow(
    time="date",
    target="ridership",
    steps=[
        Calendar(["weekday", "month", "year"]),
        Holidays("US", only=["New Year's Day", "Christmas Day"], dates={"May Day": "05-01"}),
        DropConstant(),
        Normalize(),
        PCA(variance=0.95),
    ],
    decay=uw.Exponential(base=0.999, per="1d"),
)
fit = weighted.fit(train)
print(fit)
print(fit.coefficients().select("term", "estimate", "std_error"))

print("\nFitted once, on the days before 2016:")
workflows = {"0.999 a day": weighted, "auto": replace(weighted, decay="auto")}
print(uw.evaluate(workflows, train, test))

print("\nRefitted every day of the second half of the history:")
daily = uw.backtest(workflows, uw.datasets.chicago())
print(daily)
