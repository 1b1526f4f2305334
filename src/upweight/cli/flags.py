"""Every flag, as frozen dataclasses that commands combine. Field docstrings are the help text."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Literal, dataclass_transform

from cyclopts import CoercionError, Group, Parameter, Token

COLUMNS_GROUP = Group("Columns", sort_key=1)
MODEL_GROUP = Group("Model", sort_key=2)
STEPS_GROUP = Group("Steps", sort_key=3)
OPTIONS_GROUP = Group("Options", sort_key=4)
OUTPUT_GROUP = Group("Output", sort_key=5)
READING_GROUP = Group("Reading", sort_key=6)
SCALE_GROUP = Group("Large tables", sort_key=7)


def _parse_numbers(_: object, tokens: Sequence[Token]) -> list[float]:
    """Convert values that are separated by spaces or commas."""
    numbers: list[float] = []
    for token in tokens:
        try:
            numbers += map(float, token.value.strip(",").split(","))
        except ValueError:
            raise CoercionError(token=token, target_type=float) from None
    return numbers


Numbers = Annotated[list[float] | None, Parameter(consume_multiple=True, converter=_parse_numbers)]
DataFile = Annotated[
    str,
    Parameter(help="CSV, TSV, Excel, Parquet or JSON Lines, gzipped or not; - is standard input."),
]
OtherFile = Annotated[str | None, Parameter(metavar="PATH")]
Value = Annotated[str | None, Parameter(metavar="VALUE")]
Values = Annotated[list[str] | None, Parameter(consume_multiple=True, metavar="VALUE...")]
Column = Annotated[str | None, Parameter(metavar="COLUMN")]
Columns = Annotated[list[str] | None, Parameter(consume_multiple=True, metavar="COLUMN...")]
Duration = Annotated[str | None, Parameter(metavar="DURATION")]
Durations = Annotated[list[str] | None, Parameter(consume_multiple=True, metavar="DURATION...")]


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Flags:
    """Base class of flag sets. A subclass is a dataclass, and each field is a top-level flag."""

    def __init_subclass__(cls, group: Group) -> None:
        Parameter(name="*", group=group)(dataclass(cls, kw_only=True, frozen=True))


class TimeFlags(Flags, group=COLUMNS_GROUP):
    time: Columns = None
    """The time column, or two joined as Date+Hour. Default: the only date column, or Year."""


class KeyFlags(TimeFlags, group=COLUMNS_GROUP):
    group: Columns = None
    """The columns that identify each series or subject."""


class RoleFlags(KeyFlags, group=COLUMNS_GROUP):
    target: Column = None
    """The column to predict. Required, unless the file has one column per time."""
    features: Columns = None
    """The columns to predict from, or none. Default: all others; for a forecast, none."""


class ModelFlags(Flags, group=MODEL_GROUP):
    model: Values = None
    """linear (default), trees, blend, convex, or a scikit-learn or LightGBM name, such as Ridge."""
    decay: Values = None
    """auto (default), none, a half-life (90d), window:1y, linear:2y, power:30d, base:0.999/1d."""
    task: Literal["regression", "classification"] | None = None
    """Default: classification for a text, true/false or 0/1 target."""
    family: Annotated[str, Parameter(metavar="VALUE")] = "auto"
    """gaussian, binomial, multinomial, poisson, gamma or tweedie. Default: by the target's type."""
    tweedie_power: float | None = None
    """The variance power of --family tweedie, between 1 and 2. Default: 1.5."""
    exposure: Column = None
    """A column that multiplies the mean, such as years insured, for poisson, gamma or tweedie."""
    label_delay: Duration = None
    """How long after its row's time a label becomes known, such as 14d."""
    label_time: Column = None
    """A column with the time at which each row's label became known."""
    per_group: bool = False
    """Give each group its own coefficients."""
    target_transform: Literal["log"] | None = None
    """Model the log of the target. Outputs stay on its own scale."""
    importance: Column = None
    """A column of training weights."""
    frequency: Column = None
    """A column that counts how many cases each row represents."""


class StepFlags(Flags, group=STEPS_GROUP):
    calendar: bool = False
    """Add the weekday and the month, and the hour if there is one."""
    holidays: Value = None
    """Flag a country's or a region's holidays, such as US or DE-BY."""
    holiday_period: Duration = None
    """The period that each row covers, for --holidays, such as 1w. Default: detected."""
    holiday_label: Literal["start", "end"] | None = None
    """Which day of its week or month a row's time names, for --holidays."""
    seasonal: Durations = None
    """Add smooth cycles with these periods, such as 1y."""
    lag: Durations = None
    """Add the target at these lags (7d), or another column (price:7d)."""
    lag_rows: Values = None
    """Like --lag, counted in the group's rows: 1 2 price:1."""
    rolling: Durations = None
    """Add the rolling mean of the known target (28d), or of another column (price:28d)."""
    log: Columns = None
    """Replace these columns by their logs."""
    spline: Columns = None
    """Let the effect of these columns be a smooth curve."""
    interaction: Values = None
    """Let the effect of one column depend on another: price:region."""
    matchup: Columns = None
    """Two columns of participants, each of whom gets one effect: home away."""
    normalize: bool = False
    """Give numeric features mean 0 and standard deviation 1."""
    pca: float | None = None
    """Replace numeric features by components: a fraction of variance (0.95), or a count (5)."""
    workflow: Annotated[Path | None, Parameter(group=OPTIONS_GROUP)] = None
    """A TOML file of flags and further steps. Flags on the command line override it."""


class PredictionFlags(Flags, group=OPTIONS_GROUP):
    level: Numbers = None
    """Add prediction intervals, such as 0.9, or 0.5 0.9."""
    quantiles: Numbers = None
    """Add these quantiles of the target, such as 0.1 0.95."""
    keep: Annotated[Columns, Parameter(group=OUTPUT_GROUP)] = None
    """Copy these columns into the predictions. Add --drop to keep them out of the model."""


class BacktestFlags(Flags, group=OPTIONS_GROUP):
    start: Value = None
    """The backtest's first origin. Default: the middle time."""
    every: Duration = None
    """The time between origins, such as 1mo. Default: every time; for a forecast, the horizon."""
    by: Columns = None
    """Also score by time, group, lead, a forecast's step, or any columns."""


class EventFlags(Flags, group=OPTIONS_GROUP):
    calibration: bool = False
    """For classes, also compare the predicted probabilities with the actual rates."""
    false_positive_cost: float | None = None
    """For two classes, choose a decision threshold: the cost of acting without an event."""
    false_negative_cost: float | None = None
    """The cost of missing an event. If only one cost is given, the other is 1."""


class HoldoutFlags(Flags, group=OPTIONS_GROUP):
    hold_out: Values = None
    """Instead, fit once and score held-out groups: a fraction such as 0.25, or their names."""
    seed: int = 0
    """The random seed that selects the held-out fraction."""
    test: OtherFile = None
    """Instead, fit once and score the rows of this other file."""


class ForecastFlags(Flags, group=OPTIONS_GROUP):
    horizon: int
    """The number of steps to forecast."""
    model: Values = None
    """linear (default), trees, blend, pretrained, or a regressor's name. --backtest takes many."""
    checkpoint: Value = None
    """For --model pretrained, a Chronos model's name or directory. Default: amazon/chronos-2."""
    past_features: Columns = None
    """Numeric columns that are known only up to the forecast's origin."""
    season: Values = None
    """The steps in a seasonal cycle, such as 12, or none. Default: detected."""
    step: Duration = None
    """The time between rows, such as 1d. Default: detected."""
    aggregate: Literal["sum", "mean", "last"] | None = None
    """Combine the rows within each --step, such as transactions into daily totals."""
    future: OtherFile = None
    """A file with the features' values at the times to forecast."""
    backtest: bool = False
    """Instead, test how such forecasts would have done."""
    save: Annotated[Path | None, Parameter(group=OUTPUT_GROUP)] = None
    """Save the forecaster for predict and update."""


class PlanningFlags(Flags, group=OPTIONS_GROUP):
    totals: Columns = None
    """Forecast sums over the horizon, by these group columns. "all" gives one total."""
    history: OtherFile = None
    """A file of other series, to forecast instead, each from its own last time."""


class TrackFlags(KeyFlags, group=COLUMNS_GROUP):
    x: Column = None
    """With --y, track the slope of y on this column, within each group."""
    y: Column = None
    """The column whose slope is tracked. Without --x and --y, correlations are tracked."""
    columns: Columns = None
    """The assets of a wide table. Default: every numeric column."""
    value: Column = None
    """The values of a long table, whose assets --group identifies."""
    holdings: Annotated[Values, Parameter(group=OPTIONS_GROUP)] = None
    """Track the risk of this portfolio: NAME=WEIGHT for each holding."""
    prices: Annotated[bool, Parameter(group=OPTIONS_GROUP)] = False
    """The values are prices: convert them to returns."""
    decay: Annotated[str, Parameter(group=OPTIONS_GROUP)] = "auto"
    """auto (default), none, or a half-life such as 60d."""
    holding_period: Annotated[str | None, Parameter(group=OPTIONS_GROUP)] = None
    """How long positions are held, such as 1mo. The learned half-lives then suit it."""
    level: Annotated[float | None, Parameter(group=OPTIONS_GROUP)] = None
    """The confidence level of a slope's band. Default: 0.95."""


class WeightFlags(Flags, group=OPTIONS_GROUP):
    decay: str
    """A half-life such as 90d, or window:1y, linear:2y, power:30d or base:0.999/1d."""
    now: Value = None
    """The time at which the weight is 1. Default: the latest."""


class SavedFitFlags(Flags, group=OPTIONS_GROUP):
    fit: Path
    """A file that fit, update or forecast saved."""
    trust: list[str] | None = None
    """The full name of a class that the saved fit may load, such as my_steps.Square."""


class TrainingFlags(Flags, group=OPTIONS_GROUP):
    allow_gap: bool = False
    """Accept times far from all others, which are otherwise refused as mistyped."""


class MonitorFlags(Flags, group=OPTIONS_GROUP):
    strict: bool = False
    """Exit with status 3 if an input or label is far outside its history; update saves nothing."""


class UpdateFlags(TrainingFlags, group=OPTIONS_GROUP):
    same_time: bool = False
    """Accept more rows for the last time that the fit has seen."""


class ReaderFlags(Flags, group=READING_GROUP):
    where: Annotated[str | None, Parameter(metavar="SQL")] = None
    """Use only the rows that match this SQL condition, such as "country <> 'World'"."""
    sheet: Value = None
    """An Excel sheet's name or number."""
    missing: Values = None
    """Values that mean missing, such as -200, besides the usual ones such as NA."""
    dates: Value = None
    """day-first, month-first, year-first, serial, number, or a format: %d.%m.%Y, %s (Unix)."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark, where 1,234 is ambiguous."""
    zone: Value = None
    """The time column's time zone, such as Europe/Berlin."""
    text: Columns = None
    """Columns to read as text."""
    drop: Columns = None
    """Columns to leave out."""
    separator: Value = None
    """The character between columns, or tab. Default: detected."""
    encoding: Value = None
    """The encoding, if not UTF-8, UTF-16 or Windows-1252."""
    header_row: int | None = None
    """The row that holds the column names, or 0 for none. Default: detected."""
    unpivot: Annotated[bool | None, Parameter(negative="--no-unpivot")] = None
    """Reshape one column per year, date or week into time and value. Default: detected."""
    granularity: Value = None
    """year, quarter, month, week or epiweek: the period to read, where the file leaves it open."""


class ScaleFlags(Flags, group=SCALE_GROUP):
    chunk_rows: int | None = None
    """Stream a Parquet file in chunks of this many rows. A directory is always streamed."""
    workers: int | None = None
    """Distribute the work over this many new Dask workers on this machine."""
    scheduler: Annotated[str | None, Parameter(metavar="ADDRESS")] = None
    """Distribute the work over the workers of a running Dask scheduler."""


class JsonFlags(Flags, group=OUTPUT_GROUP):
    json: bool = False
    """Print JSON, for scripts."""


class SaveFlags(JsonFlags, group=OUTPUT_GROUP):
    save: Annotated[Path | None, Parameter(alias=("--output", "-o"))] = None
    """Where to save the fit. By default, update replaces the file given as --fit."""


class OutputFlags(JsonFlags, group=OUTPUT_GROUP):
    output: Annotated[Path | None, Parameter(alias="-o")] = None
    """Write the rows to a .csv, .tsv, .parquet, .xlsx or .jsonl file; - is standard output."""


class ReportFlags(OutputFlags, group=OUTPUT_GROUP):
    report: Path | None = None
    """Write one HTML file that opens offline."""


def get_flag_names(*flag_sets: type) -> set[str]:
    """Return the field names of `flag_sets` and of their subclasses."""
    names = set()
    for flag_set in flag_sets:
        if flag_set is not Flags:
            names |= {field.name for field in fields(flag_set)}
        names |= get_flag_names(*flag_set.__subclasses__())
    return names


def format_flag(name: str) -> str:
    """Return the flag of a parameter: "--label-delay" for "label_delay"."""
    return "--" + name.replace("_", "-")
