"""The boosted trees of `model="blend"` under decay="auto".

# The blend

Under `decay="auto"`, `"blend"` combines three predictors. `fit.experts()` names them in the stage
`"blend"`. Its `coefficients()`, half-life and R-squared describe the first.

- `linear` is `model="linear"`.
- `trees` starts from a ridge GLM of the features and a trend. It reads the features, the group and
  the calendar, and applies at every lead.
- `boosted trees` starts from the linear model's walk-forward prediction. It also reads both
  experts' predictions, the features' changes, and the lags, exponential means and seasonal lags of
  the label and of those experts' residuals. It applies up to 3 steps, or 3 label delays, ahead.

The trees are trained after 40 rows, and then whenever the rows have grown by 20% (by up to 50%
below 1,000 rows). In between, every label updates their leaves. `fit` adds no training of its own,
so a backtest equals `fit` at each origin with or without `every=`, and `update` equals a refit.

Its no-decay baseline combines the linear model's baseline with the same trees, without the leaf
updates. With a given decay, `per_group=True` or a `PCA` step, `"blend"` is instead an
[aggregation][upweight.ensemble] of `"linear"` and `"trees"`.

# Boosted trees

The blend has its own histogram booster, for many small trainings. Each training fits a ridge GLM,
and then trees of depth 6 on 64 bins, by Newton steps on the family's deviance. A tree samples 70%
of the rows, in proportion to their weights, and 40% of the columns (from 12 to 40). A prediction's
link is the sum of an offset, the linear terms and one leaf per tree. With three or more classes,
each has its own trees, and the probabilities are normalized.

- **Length L = trees * learning rate**: The previous training is scored on the rows since, after
  each eighth of its trees. If the best fraction is f, the next L is max(1.3 f, 0.6) L, or 1.6 L if
  f = 1. L is from 0.4 to 20, at a rate of 0.05 where 16 to 160 trees allow it.
- **Categories and the group**: A level becomes its mean label, or for the boosted trees its mean
  linear prediction.
- **Hour, weekday, and their seasonal lags**: Used if they explain the label's changes, by an F test
  at p < 0.0001.
- **Day of the year, and annual lags**: Used after 1.15 years.

**Leaf updates.** With g and h a new row's weighted gradient and Hessian, and h̄ the mean h in
training, each of its T leaves moves by -(r / T) · g / max(h, h̄), by at most 2 in total under a log
or logit link. A residual therefore moves the predictions of similar rows. Three rates r, from 0.01
to 0.3, are separate experts. They shrink when a timestamp has over 8 rows, which share shocks. The
trees without lags also update an offset per group.

**Weights.** At each lead bucket, with e the linear model's walk-forward errors and D the experts'
deviations from it, the weights w ≥ 0 with Σw ≤ 1 minimize

    ‖e - Dw‖² + Σₖ (40 · mean(e²) + 0.05 · ‖Dₖ‖²) · wₖ²

They are solved after every 6% more rows, and each solve discounts earlier rows by 0.9. Unlike a
gate, this needs no large number of timestamps. The result is the baseline of an
[aggregation][upweight.ensemble] of the same experts, which reacts faster.
"""
