"""Replace outliers and missing values in each batch, before any model reads it.

Under `"auto"`, one screen reads the target and the numeric features before any model does. It
replaces an outlier by a typical value, multiplies its row's weight by 1e-6, and lists it in
`fit.get_outliers()`. Lags and rolling steps also read the target without its outliers. An explicit
decay screens nothing.

Each column is tested over the whole table and within each group. For the deviations d of one
timestamp's rows from the column's center:

```text
size     = mean(d)² + Σ (d - mean(d))²
envelope = max(size, envelope · 2^(-1/250))
center   = center + mean(d) / 4
outlier  if |d| > ratio · √envelope
ratio    = clip(√envelope / (3 · recent mean of √size), 2, 8) + (30 / n + 8000 / n³) · m
```

n counts earlier timestamps. m is max(p / 4, 1)^0.75 for p features, and 1 for the target, so that
wide tables lose no more rows. The bound is about 6 standard deviations of Gaussian noise, and wider
for heavy tails. The clipped term triples for a target whose deviations persist as a random walk's.
A row is tested by itself if it holds over 23% of its timestamp's scatter, and otherwise through
mean(d). Cluster workers therefore send only those rows uncompressed.

A value beyond the bound is kept in these cases, each with an example:

- **The previous timestamp had an outlier too**: A shift in level or scale. If it ends soon, it is
  [undone][upweight.models.rollback].
- **Two or more came recently (half-life 500 timestamps), and it is under 3 times the latest**:
  Recurring promotions.
- **It is a label, in the row where a constant feature first changes**: The first promotion.
- **It is unusual only for its group, and other groups have such values too**: A shared shock.
- **The column had been constant**: A rare flag or count.

Two further tests cover what this one cannot see:

- **Residuals.** In least squares, with up to 64 numeric features and 16 rows per timestamp and
  group, the same test runs on the residuals of each group's small Kalman filter. An outlier that
  only this test finds is listed under the target, although a feature may be at fault.
- **The first 64 rows** are also [compared with each other][upweight.screening.initial_rows].

Under a log link, the mean is exponential in a feature. A row to predict therefore has each numeric
feature clipped to one range beyond the screened values so far.
"""
