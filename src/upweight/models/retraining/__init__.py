"""Models that are retrained on a schedule: boosted trees and scikit-learn estimators.

# Stages

1. **Four half-lives.** Each training fits no decay, and half-lives of 1/4, 1/16 and 1/64 of the
   history so far. An estimator is cloned for each. `"trees"` boosts 80 trees on all rows and adds
   15 for each shorter half-life, so that rare patterns are retained.
2. **Recalibration.** Labels that arrive between trainings update three corrections of each
   prediction p: p + a, b · p, and a + b · p. Each has eight half-lives, from a quarter of a step to
   no decay.
3. **[Aggregation][upweight.ensemble] by lead.** These experts are weighted by their walk-forward
   errors at each lead. Until their gain is significant, the fit with no decay has all the weight.
4. **[Group levels][upweight.experts.group_level],** in a pooled panel with a numeric or binary
   target.

`fit.experts()` lists the weights of every stage.

# Limits

- These models keep their training rows in memory, and save them in the [rows
  file][upweight.storage.file_pair].
- One training of the blend's trees samples at most 100,000 rows, and each tree 8,192 of those. Only
  the first 24 numeric features get changes, and a level with under 10 rows has no effect in the
  trees.
- For `"trees"` and estimators under `"auto"`, 10,000 rows take about 30 trainings of four fits
  each. For a slow estimator, find a half-life with the linear model's `result.half_lives`, and pass
  it as `decay=`.
- Walk-forward errors start with the first training on 30 rows (10 for a given decay). Until then,
  `"auto"` is no decay and intervals are null.
- An estimator that fails on a short early history has no walk-forward errors for those rows. The
  failure is raised only if a prediction needs that training.
- `"trees"` has a learning rate of 0.12, 31 leaves, 63 bins and at least 20 rows a leaf, so below 40
  rows it predicts a constant. For other settings, pass an `LGBMRegressor` or `LGBMClassifier`.
- `per_group=True` trains a model for each group, up to a [limit][upweight.base.limits]. A group
  with under 10 weighted rows gets the pooled fit.
"""
