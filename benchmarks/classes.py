"""A logistic backtest at every time, beside river's online logistic regression at 8 rates.

Set UPWEIGHT_ELEC2 to a Parquet file with the columns step and up to use real rows. Otherwise they
are simulated in the same shape.
"""

import os
from collections.abc import Iterator

import polars as pl

import upweight as uw
from benchmarks.harness import Comparison, measure_seconds
from benchmarks.tables import make_drifting_table

RATES = [0.001 * 3**k for k in range(8)]


def load_table() -> pl.DataFrame:
    if path := os.environ.get("UPWEIGHT_ELEC2"):
        rows = pl.read_parquet(path)
    else:
        rows = make_drifting_table(45_000, 6).rename({"time": "step", "y": "up"})
        rows = rows.with_columns(weekday=pl.col("step") // 48 % 7)
    return rows.with_columns(pl.col("up") > 0, pl.col("weekday").cast(pl.String))


def run_river(stream: list[tuple[dict[str, float], bool]]) -> None:
    from river import evaluate, linear_model, metrics, optim

    for rate in RATES:
        model = linear_model.LogisticRegression(optim.SGD(rate))
        evaluate.progressive_val_score(stream, model, metrics.LogLoss())


def run_comparisons() -> Iterator[Comparison]:
    rows, workflow = load_table(), uw.Workflow(time="step", target="up")
    features = rows.drop("step", "up").to_dummies("weekday").to_dicts()
    stream = list(zip(features, rows["up"], strict=True))
    yield Comparison(
        f"logistic backtest, {len(rows):,} rows",
        "river at 8 learning rates",
        measure_seconds(lambda: uw.backtest(workflow, rows).predictions),
        measure_seconds(lambda: run_river(stream), warm=False),
        5,
    )
