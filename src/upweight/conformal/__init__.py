"""Conformal prediction intervals from prequential residuals.

Pass `quantiles=` or `level=` to `predict`, `backtest` or `evaluate`, for any regression model. The
flags are `--quantiles` and `--level`.

A level L is the pair of quantiles (1 - L) / 2 and (1 + L) / 2. Quantiles never cross. They can be
skewed, and depend on the lead, the group and the features. The prediction is the mean, so it need
not be inside a narrow interval. [Forecasters][upweight.forecast] take the same arguments, with a
method of their own.

# Method

Quantiles come from the model's own walk-forward residuals. In-sample residuals are not used, since
they are too small after a structural break.

```text
residual quantile = row scale · current scale · correction · quantile of the scaled residuals
scaled residual   = residual / (row scale · scale just before it)
row scale         = (group factor · exp(β · z))²
```

- **z**: The prediction, its log magnitude and the first 62 feature columns, standardised and
  clipped to ±3.
- **β**: Learned by normalised gradient steps on √|residual| at the shortest lead, with a half-life
  of 1,000 timestamps.
- **Group factor**: The group's mean of √|residual| relative to that of all rows, with a half-life
  of 20 of its timestamps. It is shrunk towards 1 by the ratio of within-group to between-group
  variance.
- **Lead buckets**: Residuals at leads of 1, 4, 16, ... steps are kept separately, and a row uses
  the bucket of its lead.
- **Within a bucket**: A lead k times that of the bucket's residuals multiplies them by kᵃ. The
  exponent a, from 0 to 1, is the growth of residuals from bucket to bucket. A frequent gap, such as
  a weekend, is not widened.
- **Rank**: Of n equally weighted residuals, the quantile at p has the rank nearest to p(n + 1).
- **Scale**: The squared mean of √|residual|: 0.8 of a mean with a half-life of 16 timestamps, plus
  0.2 of one with 500.
- **Recency**: A residual's weight in the quantile has a half-life of 500 timestamps.
- **Correction**: One for each tail, from 1/3 to 3. Misses of the 7.5% and 92.5% quantiles increase
  it, and hits decrease it.

The scale, the recency weights and the correction have shorter half-lives where a timestamp has many
rows, and longer ones at long leads or label delays, whose residuals overlap. They adapt under every
decay, `None` included. Frequency weights count as repeated rows.

A fit keeps a histogram of residuals, with 8 bins per doubling, and no rows. So its size does not
grow with the history, and you can choose the quantiles when you predict.

# Families

With μ the predicted mean including exposure, and u a jitter in [0, 1):

| Family | Residual | Quantiles |
| --- | --- | --- |
| Gaussian | y - μ | Any number |
| Gaussian, `target_transform="log"` | y - μ, on the log scale | Positive |
| Poisson | √(y + u) - √(μ + ½) | Whole numbers from 0, while every label has been whole |
| Gamma | log(y / μ) | Positive |
| Tweedie, e = 1 - power / 2 | yᵉ - μᵉ, or -(1 + u)μᵉ for a zero | From 0, with a mass at 0 |

Overdispersion widens Poisson quantiles.

An interval of counts includes its bounds, so it covers more than its level.

# New and rare levels

A group, category level or `Matchup` participant with no label has an unknown effect. Its row is
also predicted as each of up to 32 known levels, and the variance τ² of those predictions is added
to the residuals' variance σ². After n labels, 1 / (1 / τ² + n / σ²) is added, until n reaches 8 or
half the mean label count. Until then, the level's residuals calibrate no other row. Estimators, and
trees under an explicit decay, are assumed to learn nothing about a level from under 20 labels.

# Too few residuals

The quantile is estimated as follows in these cases.

- **Fewer than 16 independent residuals**: Each also enters with the opposite sign, with a weight
  that falls from ½ to 0.
- **A tail probability p below 1 / (n + 1)**: The most extreme residual is multiplied by about
  `log(p) / log(1 / (n + 1))`, which assumes an exponential tail.
- **A lead bucket with under 20 residuals, or that spans less than twice its lead**: The more
  extreme of its own and a shorter bucket's, extrapolated by kᵃ.
- **Rows earlier than the last label, such as held-out subjects**: That of the longest lead bucket
  with enough residuals. This tends to be too wide for a group that has labels.
- **No residuals**: Null.

# Limits

- Features and groups change the scale of the residuals, not their shape. For very rare counts and
  for Tweedie amounts, whose shape changes with the mean, the 95% quantile is less sharp than it
  could be.
- No interval anticipates a structural break. A backtest recovers as labels arrive; a fit does so
  only on `update`.
- Intervals for leads as long as the history itself are extrapolated, and can be too narrow.
- A row with unusual numeric features gets no wider interval for that reason.
- Until its first label, a new group or level is assumed to differ as much as the known ones do.
- A fit saved by 0.1 keeps its symmetric intervals, with one width for all rows, until you fit
  again.
"""
