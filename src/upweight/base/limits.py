"""Sizes past which a job is rejected before it allocates its memory.

Past one of these sizes, a call raises an `UpweightError` at once, before it takes the memory. The
usual cause is an identifier or a free-text column among the features. A "column" is a numeric
feature, or one level of a category after its first. A level that is only a [random
effect][upweight.experts.random_effects] is no column.

There is no limit on rows: see [large data][upweight.evaluation.streaming].

# Values and names

- A number beyond ±1e150 is refused, because its square could overflow. For covariances and slopes
  the bound is ±1e100.
- A column named `*`, or whose name starts with `^` and ends with `$`, cannot be given a role or be
  a feature, because polars reads such names as patterns. Rename it.

# Memory near the limits

A job under every limit can still be too large for your machine. These are peaks of the whole
process, about 0.2 GB of which is libraries, for one `fit` and `predict` under `decay="auto"` on
Linux.

| Job | Peak |
| --- | --- |
| 1,000 numeric columns | 0.5 GB |
| 3,000 numeric columns | 1.9 GB |
| 100 classes and 5 columns | 0.3 GB |
| `per_group=True`: 13,800 groups and 10 columns, a tenth of the limit | 0.7 GB |
| The same with an explicit half-life | 0.5 GB |
| `per_group=True`: 22,000 groups and 1 column | 0.5 GB |
| A forecast of one series, 2,000 steps ahead | 0.4 GB |

Time grows with the cube of the numeric columns or assets. At the limit on columns, `decay="auto"`
takes a minute or more even on a short table. A covariance of 1,200 assets at 2,520 times takes 22
seconds of one core, and its verdict 16 more.
"""

# Workflows
MAX_DESIGN_COLUMNS = 3_000
"""Columns.

Memory grows with their square, and a solve with their cube. Choose fewer with `features=`.
"""
MAX_CATEGORY_LEVELS = 2_500
"""Levels of one category, with an explicit decay, `per_group=True`, an estimator or a forecaster.

Each is a column. Use a pooled built-in model under `"auto"`.
"""
MAX_SPARSE_LEVELS = 5_000_000
"""Levels of one category, where they are random effects.

Each keeps its sums for every lead. Merge rare ones. A column with a new value in over 95% of its
rows is refused as an identifier.
"""
MAX_CLASSES = 100
"""Classes.

Each has its own coefficients. Merge rare ones. For a quantity, `task="regression"`.
"""
MAX_CLASS_ELEMENTS = 20_000_000
"""Classes x (columns + 2)², for a linear model of three or more classes.

Each class keeps its own sums. Ten classes may have 1,412 columns. Use fewer features, or
`model="trees"`.
"""
MAX_PER_GROUP_ELEMENTS = 20_000_000
"""Groups x (columns + 2)², with `per_group=True`; times the classes if there are three or more.

Each group keeps its own sums. Ten columns allow 138,888 groups. Fit the groups in parts, or pool
them.
"""
MAX_PER_GROUP_GROUPS = 500_000
"""Groups, with `per_group=True`.

Even one column takes about 12 KB a group. Fit the groups in parts, or pool them.
"""
MAX_PER_GROUP_MODELS = 200
"""Groups, with `per_group=True` and any model but `"linear"`.

Each is trained many times. Pool them, with their column among the features.
"""
MAX_POWER_DECAY_ELEMENTS = 200_000_000
"""Sums kept by a `PowerDecay`.

Each group keeps 50 to 160 sets. This many take 1.6 GB, and standard errors half as much again. Use
fewer features or groups, or a half-life.
"""
MAX_POWER_DECAY_SCALES = 10**12
"""Span of numeric times under a `PowerDecay`, in units of `scale`.

Its weights are exact up to that age. Give `scale` in the unit of the times.
"""
MAX_POWER_DECAY_DAYS = 7_305_000
"""Span of dates under a `PowerDecay`, in days.

Its weights are exact up to that age. Correct the mistyped date.
"""

# Steps
MAX_LAGS = 1_000
"""Lags in one `Lag` or `Diff`.

Each is a column. Use `Rolling` or `DecayedMean`.
"""
MAX_LOOKBACK_ROWS = 1_000_000
"""A step's `rows=`; also `folds=` and `components=`.

A fit keeps that many rows of each group. Use `DecayedMean`.
"""
MAX_HARMONICS = 200
"""A `Seasonal` step's `order`.

Each makes two columns. Use a second `Seasonal` with a shorter period.
"""
MAX_INTERACTION_LEVELS = 500
"""Levels in an `Interaction` with a number.

Each is a column. Use `group=` with `per_group=True`.
"""

# Forecasts
MAX_HORIZON = 2_000
"""A forecast's `horizon`, in steps.

Each lead has its own regression. Aggregate to a longer step.
"""
MAX_SEASONAL_PERIOD = 100_000
"""A forecast's `season`, in steps.

Each series keeps a whole cycle. Aggregate to a longer step, or use a `Seasonal` step.
"""
MAX_FORECAST_PERIODS = 5_000_000
"""Span of a forecast's times, in steps.

Every step is laid out, with or without a row. Correct the stray time, or use a longer step.
"""
MAX_FORECAST_COLUMNS = 200
"""Columns of a forecast.

Each series learns their effects. Choose fewer. Series' names belong in `group=`.
"""
MAX_PAST_FEATURES = 48
"""A forecast's `past_features`.

Each lead regresses on their recent values. Choose fewer.
"""
MAX_BACKTEST_FORECASTS = 50_000_000
"""Forecasts in a backtest whose origins overlap.

Each row is kept once per origin. Use a longer `every`, or a later `start`.
"""
MAX_FORECAST_ELEMENTS = 50_000_000
"""Series x (5 x horizon + seasons), in a forecast's backtest, or in a fit that grows by updates.

Each series keeps that much of its past: about 4 GB in all. A horizon of 28 and a season of 7 allow
340,136 series. Backtest a sample of them. A new fit is [split into
shards][upweight.forecast.sharded_fit], and has no limit on series.
"""

# Covariances
MAX_ASSETS = 1_200
"""Assets of a covariance.

Memory grows with their square, and time with their cube. Choose fewer with `columns=`.
"""
MAX_ASSET_ELEMENTS = 50_000_000
"""Times x assets.

A long table is laid out wide. Put the assets on a shared, coarser clock.
"""

# Files
MAX_SAVED_FIT_BYTES = 8 * 10**9
"""A saved fit, unpacked, in bytes.

A small file could otherwise fill the memory. `save` refuses it too. Fit and save the groups in
parts.
"""
MAX_SAVED_TEXT_BYTES = 100 * 10**6
"""The names and text in a saved fit, in bytes.

Parsed text takes many times its size. Fit and save the groups in parts.
"""
MAX_GZIP_BYTES = 8 * 10**9
"""A gzipped table, unpacked, in bytes.

It is unpacked in memory. Only unpacking shows its size, so this refusal comes after that much is
taken. Unpack it first.
"""
