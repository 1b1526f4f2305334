"""Features that upweight derives itself, and the regressions on them.

Under `"auto"`, a pooled linear model has a last stage, "structure", with the model so far as its
baseline b. It needs no columns beyond those of the fit. Two regressions, on the link scale, choose
among blocks of derived columns:

- **Static, for any lead**: The features; a linear trend; hour; weekday; hour on Friday, Saturday
  and Sunday; 2, 6 or 14 harmonics of the year; powers 2 to 4 of each numeric feature, continued as
  straight lines outside its range; two daily harmonics times the features and times the yearly
  ones.
- **Autoregressive, for the shortest lead**: The static prediction and b; the group's last three
  labels and residuals, and three exponential means of each; their last value and mean at the same
  time of day, time of week, date, and nth weekday of the month; the features' changes; daily
  harmonics times recent residuals.

Lags are the values known at the row's origin, so they respect `label_delay`. Calendar blocks use
local time. They need a history of two cycles, or 14 months for the year. A date's mean residual
also enters multiplied by the probability that it is not noise, so that a few holidays keep their
size.

Numeric times get a calendar once the residuals repeat after 2 to 31, 48, 52, 60, 96, 144 or 288
steps, where a step is the shortest early gap. A period of 7 is treated as a week, and any other as
a day. They have no dates.

**Selection.** Blocks are tested in order, each given those accepted. For a block of rank k that
removes s from the residual sum of squares, leaving the variance v:

```text
χ² = s / (v · inflation)        score = (χ² - k - 4) / √(2k)        shrinkage = 1 - k / χ²
```

The inflation allows for autocorrelated residuals, shocks common to all groups, and heavy tails. A
calendar block needs a score of 5, and any other of 0. The regressions are solved again whenever the
timestamp count has grown by a tenth, and sooner if the static one falls behind the undecayed model.
The autoregressive one weights the t-th timestamp by about t, and again by about t⁵.

**Experts.** Sixteen experts combine these: b alone and with the static effects, the autoregressive
fits, and the static prediction with the trend continued or stopped at the origin, plus the group's
mean residual at half-lives of 2, 16, 128 and 1,024 steps. With r the residuals' autocorrelation at
the usual lead h₀, a static expert moves towards the latest residual by r^(h / h₀) at lead h, and an
autoregressive one falls back on that at the same rate beyond the leads it was trained on. The
residuals of the same date in earlier years, which carry holidays, apply at every lead. After the
first lead bucket, the gate's t-statistic is raised by 2, so that a persistent trend is followed on
few observations. That falls towards 1 as they accumulate.

**Cost.** Until a block has a score of 5 and removes 0.5% of the loss, the stage returns b exactly,
and trains only on a probe of up to 512 timestamps each time their count grows by two thirds, or
for long numeric times doubles. It also idles while its gates stay closed.

**Limits.** The stage reads the means of each timestamp and group. If those hold several distinct
rows, it uses no curves or changes. Only the first 24 numeric features have those, and only the
first 256 groups have seasonal lags. Lags are saved in the [rows file][upweight.storage.file_pair];
a fit loaded without it rebuilds them from later updates. `coefficients()` does not include this
stage.
"""
