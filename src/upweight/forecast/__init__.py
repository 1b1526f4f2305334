"""Forecast the next steps of one series or a panel.

# Method

One pass over the rows runs these stages. Each forecasts a row from earlier origins, then learns
from it.

1. **Feature effects** are subtracted before smoothing and added back after. They come from a ridge
   regression, after level and season are removed from the target and the features. In a cycle of
   26 steps or more, a spike in the season at a feature's position is evidence too. Series share
   the slopes, and each learns one multiplier. An effect can bend at three knots and vary over the
   cycle. The penalties maximize the marginal likelihood. A date's annual effect is the median of
   its last three residuals.
2. **Smoothers.** Each series averages 72 exponential smoothers, which differ in rate, trend and
   seasonality. Weights are proportional to `1 / MAE ** 12`, with recent errors counting most.
3. **A pooled regression** per step ahead corrects that forecast. Its inputs are divided by the
   series' typical change, and it minimizes the Huber loss. It is solved at eight half-lives and
   penalties, which are blended by their walk-forward errors.
4. Stages 1 to 3 run on the raw values and, for series that were never negative, on their logs,
   where effects are multiplicative. The two are blended too.
5. **Series experts** are blended in, with each series' weights shrunk toward the panel's. One is a
   robust regression on recent and seasonal lags, for cycles of up to 1,400 steps except 4 and 12.
   It allows for a 52.18-week year. Another fits each position in the cycle separately, on an
   asinh scale, and needs about 90 cycles of 20 to 99 steps. The Theta method serves series without
   a cycle. With a cycle of 4 or of 20 to 99 steps, it forecasts the total, which is multiplied by
   the cycle's shape. Two steps then apply to the forecast alone. A long series with a cycle of 20
   to 99 steps moves up to half way to a direct regression on earlier cycles, if the horizon is at
   most two cycles. A series that is consistent with independent noise moves to its mean.
6. **Quantiles** are `forecast + scale * z`. A regression predicts the error's `scale` from the
   series' past errors, the position in the cycle and the forecast's level. `z` is a quantile of
   past errors divided by their scales. Both are learned separately for 1, 2 to 3, 4 to 7... steps
   ahead.
7. **Intermittent demand** is instead `P(nonzero) * size`, with a seasonal factor. A pooled
   regression predicts the probability from recent rates of nonzero values. The size is their
   smoothed mean, with a histogram for its spread.

Forecasts from neighbouring origins are nearly the same, so a long history is trained on a sample of
origins, down to one per horizon. In a wide panel, stages 3 and 6 and the probability of stage 7 are
trained on at least 64 other series at each step. From three steps ahead, each of those may give
only every second forecast, and a regression then also learns from its neighbours'. That sample is
spread evenly over the series in order of their first values; names only break ties. Every series
still updates its own state at every row. What the series share is refitted each time the history
grows by a third to a half, and the regressions of stages 1 and 3 are solved for each forecast.

`"trees"` or an estimator corrects the forecast after stage 5. It is trained on up to 100,000
sampled cases, and reads that forecast, its inputs and your features. `"blend"` applies a quarter to
three quarters of the trees' correction. Choose them when features interact; they take about twice
as long. A backtest retrains them each time the history has doubled, and `update` does not.

# Limits

- Quantiles are rough on a few dozen rows, and the mean is then close to the median.
- On one short yearly series, the Theta method alone can be more accurate.
- A saved fit keeps each series' recent values in its [rows file][upweight.storage.file_pair].
- A `PCA` step is rejected. [Limits][upweight.base.limits] has the largest horizon, season and
  feature count.
"""
