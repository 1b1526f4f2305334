"""What changed in a table, when, and how quickly a fit goes stale.

Each change is a step or a ramp in a few coefficients of a generalized linear model. The model
controls for group intercepts, the hour of the week, annual seasonality and curved effects, so that
these do not look like changes. Residuals are clipped, and rows are weighted by the inverse of their
local variance.

1. Consecutive timestamps are grouped into at most 200 bins.
2. The change, lasting or temporary, that most reduces the squared error is added. Its time, shape
   and terms are then refined.
3. It is kept if a Wald test is significant at 1.5%. The test allows for correlated errors within
   and between bins, and is Bonferroni-adjusted for the search.
4. Least squares dates each step to a timestamp, and the likelihood ratio bounds that date.

A change of level is reported only if it exceeds what autocorrelated noise would produce. A category
with over 50 levels, and terms after the first 100, are controlled for but not tested. False alarms
exceed 5% on tables of about 100 rows whose features and noise are both strongly autocorrelated.

`staleness` comes from backtests of the second half that refit every 4, 16, 64... timestamps. It
needs 50 labelled rows in that half. If a lag of the target is a feature, no longer interval is
tested.
"""
