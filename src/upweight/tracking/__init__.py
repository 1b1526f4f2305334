"""Slopes, covariances and portfolio risk through time.

# Covariances

A wide table has a column for each asset; `columns=[...]` chooses among them. For a long table, pass
`group="ticker", value="return"`. `prices=True` turns prices into simple returns between
neighbouring times, so the return after a gap is missing too. Without it, the result warns of
columns that look like prices, whose correlations are spurious.

Tables are per row: multiply a daily volatility by `252 ** 0.5` to annualize it. The printed
summary instead uses your table's rows per year.

# Incomplete tables

- **Late starts and gaps**: Each pair is measured on the rows it shares. Under `"auto"`, an asset
  with few rows is shrunk toward the table's mean correlation.
- **Pairs that contradict each other**: The matrix is adjusted to be positive semi-definite, at the
  expense of the assets with least data. Variances are kept.
- **A pair with no shared rows**: The mean correlation under `"auto"`, and otherwise 0, before that
  adjustment.
- **A constant asset**: Covariance 0, correlation null.
- **Under two rows with weight**: Null.
- **An asset that ended**: Its last estimate, with a note. A window decay drops it.

# Portfolios

Holdings are fixed weights or amounts of money, negative if short. The diversification ratio is
`sum(abs(holding) * asset volatility) / portfolio volatility`.

A portfolio uses the covariance of its own assets only. With missing values, that can differ a
little from the same entries of `covariance()`.

# Slopes

With `group="ticker"`, each group has its own line, and all share one learned decay: it is the fit
of a `Workflow` with `per_group=True`. `decay` and `level` (0.95) can be given, and `prices=True`
turns both columns into returns. Rows that lack `x` or `y` are left out and counted.

`history` has a row for each time at which a group has rows, from those rows and earlier ones.
`latest` has each group's last, with a `p_value`.

- **`slope`, `std_error`, `lower`, `upper`**: The slope under the decay, with a sandwich standard
  error and a confidence band.
- **`all_history`**: The slope of all the group's rows so far, equally weighted.
- **`differs`**: Whether the band leaves out `all_history`.

These estimates have limits.

- `differs` is conservative, because the two slopes share rows: on steady slopes it is true well
  under 5% of the time. It is not corrected for the number of groups, so the summary says how many
  such groups are expected by chance.
- The band shows noise, not lag. It covers a steady slope 95% of the time, and covered the current
  value of simulated wandering slopes 50% to 82% of the time.
- The band [allows for autocorrelated rows][upweight.inference], and for rows that share a time. On
  price levels, which trend, it can still be far too narrow, and the result says so.
- `"auto"` keeps nearly all history until forgetting has predicted better. Many groups give that
  evidence sooner than one short series does. On simulated wandering slopes, its RMSE matched the
  best half-life in hindsight for 50 groups of 1,000 rows. For one series, with steps of 0.005 to
  0.1 beside noise of 1, it was on average up to 0.2% higher at 2,500 rows, 0.6% at 1,000 and 2.2%
  at 300.

# Large tables

Both functions take Parquet files or a `LazyFrame`, with `chunk_rows=` and `client=`.

- **Covariances**: A large table is read in time order, and only its times x assets array is kept.
  Workers read and pivot the chunks. Every pair of assets shares one estimate, so the calling
  process computes that.
- **Slopes**: From about 3 million rows or 125,000 groups, in memory too, the groups are split into
  [shards][upweight.data.shards] of about 600,000 rows, which workers share. Under `"auto"`, each
  shard learns its own decay, and the summary gives the median. `output=` writes `history` a shard
  at a time; reading `history`, `plot` and `report` load all of it. One group is never split.

# Limits

- The number of assets, and `timestamps * assets`, are [limited][upweight.base.limits].
- Memory grows as `timestamps * assets + assets ** 2`. No matrices are stored.
- Calls with increasing `at` share one pass over the rows. An earlier `at` restarts it.
- With a window, linear or power decay, each timestamp costs a pass over the rows that have weight.
"""
