"""Steps compute features from dates, from other columns and from the history of each group.

| Step | Output columns |
| --- | --- |
| `Calendar(["weekday", "year"])` | `date_weekday`, `date_year` |
| `Holidays("US")` | `holiday`, which is 1 or 0 |
| `Holidays("US", only=["Christmas Day"])` | `holiday_christmas_day` |
| `Holidays(dates={"sale": ["2024-11-29", "05-01"]})` | `holiday_sale` |
| `Seasonal("1y", order=3)` | `date_sin1_1y`, `date_cos1_1y`, ... |
| `Log("price")` | `log_price`, in place of `price` |
| `Spline("temperature", knots=5)` | `temperature_spline_1` to `temperature_spline_3` |
| `Interaction("price", "region")` | `region_west_x_price`, ... |
| `Matchup("home", "away")` | Both columns, as text. Terms have names such as `home_Leeds` |
| `Lag("sales", ago="7d")`, `Lag("sales", rows=1)` | `sales_lag_7d`, `sales_lag_1` |
| `Diff("price", rows=1)` | `price_diff_1` |
| `Rolling("sales", over="28d")` | `sales_mean_28d` |
| `DecayedMean("sales", half_life="7d")` | `sales_decayed_7d` |
| `DropConstant()` | The same, without numeric features that have had one value so far |
| `Normalize()` | The same, with mean 0 and standard deviation 1 (divisor n - 1) |
| `PCA(variance=0.95)` | `PC1`, `PC2`, ..., in place of its columns |

- `Calendar` gives categories for `weekday`, `month`, `quarter`, `week`, `day`, `hour` and `minute`,
  and numbers for `year`, `day_of_year`, `weekend` and `month_end`. The default is weekday and
  month, and hour for datetimes. Sunday and January are the reference levels.
- `Holidays` takes a country, a region (`"DE-BY"`) or an exchange (`"NYSE"`) of the `holidays`
  package. A weekend holiday is not moved; `observed=True` also flags the day off in lieu.
  `only="each"` gives a column to every holiday from 2000 to 2030. `"05-01"` repeats every year.
- `Seasonal` gives sin(2πkt / period) and cos(2πkt / period) for k = 1 to `order`, with t in local
  time.
- `Log` rejects values that are not positive. For the target, use `target_transform="log"`.
- `Spline` is a natural cubic spline, linear beyond its outer knots. `knots` is a list, or a count
  of quantiles of the earliest 70% or more of the training timestamps.
- `Interaction` gives the product of two numbers, the pairs of two categories, or a slope per level.
  Cast a numeric code, such as the hour, to text first.
- `Matchup` gives each participant one effect, with the sign +1 in the first column and -1 in the
  second. A participant who plays itself is an error.
- `Lag` also accepts text columns. `Rolling` skips nulls.
- `DecayedMean` is Σwx / Σw, with w = 0.5^(age / `half_life`).
- `PCA` centres but does not scale. Each component's largest loading is positive.

A step takes a column name, a list of names or a polars selector. A name can be any column. A
selector chooses among the features so far, and for the four history steps the target too.
`DropConstant`, `Normalize` and `PCA` take every numeric feature by default. If a new column's name
is taken, it gains an underscore. Text, categorical and Boolean features need no step.

`DropConstant`, `Normalize` and `PCA` learn from the training rows alone. They ignore decay and
importance weights, count a row as often as its frequency weight, and are learned again at every
origin of a backtest. That needs only running moments, unless a later step of another kind reads
their columns: then the backtest has to refit from the rows, which is much slower.
"""

from upweight.steps.preview import preview  # eager, or the submodule would overwrite the name
lazy from upweight.steps.affine import PCA, DropConstant, Normalize
lazy from upweight.steps.base import Columns, Step
lazy from upweight.steps.dates import Calendar, Seasonal
lazy from upweight.steps.holidays import Holidays
lazy from upweight.steps.interaction import Interaction
lazy from upweight.steps.lags import Diff, Lag
lazy from upweight.steps.log import Log
lazy from upweight.steps.matchup import Matchup
lazy from upweight.steps.spline import Spline
lazy from upweight.steps.windows import DecayedMean, Rolling

__all__ = [
    "PCA",
    "Calendar",
    "Columns",
    "DecayedMean",
    "Diff",
    "DropConstant",
    "Holidays",
    "Interaction",
    "Lag",
    "Log",
    "Matchup",
    "Normalize",
    "Rolling",
    "Seasonal",
    "Spline",
    "Step",
    "preview",
]
