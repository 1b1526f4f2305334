"""Declare a model, fit it, predict and update.

# Features and missing values

Each kind of value enters the model as follows.

- **Text or categories**: A term for each level but the reference, which is the first in sorted or
  Enum order.
- **A category with over 32 levels, under `"auto"`**: A shrunk, drifting [random
  effect][upweight.experts.random_effects] for each level, up to millions.
- **A whole-number `group` named in `features`**: A category.
- **A Boolean**: 0 or 1.
- **A date or duration**: A number of days.
- **A null category**: A level of its own, `(missing)`.
- **An unseen level**: The average effect.
- **A null number**: [Estimated][upweight.screening.imputation] from recent rows and the row's other
  features. With an explicit decay, the mean of the rows so far.
- **An isolated extreme, such as a typing error**: Under `"auto"`, its row is
  [down-weighted][upweight.screening] and listed in `fit.get_outliers()`.
- **A null target, or too little history for a lag**: Left out of training.
- **A column named like an output**: Keeps its name; the output gains a `_`.

`fit.summary()` and a result's notes count all of these. [Steps][upweight.steps] build further
features.

# Panels

With `group=`, the coefficients are shared. Under `"auto"`, each group's own level and slopes are
then added as [random effects][upweight.experts.random_effects]. A group with no label yet gets the
shared fit.

With `per_group=True`, each group has its own coefficients, and the time axis and the expert weights
are shared. Under `"auto"`, a group with few rows is [shrunk][upweight.models.group_shrinkage]
toward the fit of all groups. A group with no label yet gets the fit of all groups.

Under `"auto"`, rows from before the last label, such as a new subject whose time restarts, get the
fit with no decay. Each of these fallbacks raises an `UpweightWarning`.

# Classes

A Boolean, text, categorical or 0/1 target means classification. `task=` overrides that, and so does
naming a [family][upweight.families], such as `family="poisson"` for counts.

`"prediction"` is the most probable class, beside a `"probability_<class>"` column for each. The
linear model is a logistic regression, or with more than two classes a multinomial one. In a
backtest the labels known at the first origin determine the task.

# Positive targets

`target_transform="log"` models the log. Every prediction, bound and score is on the original scale,
and coefficients are on the log scale. A prediction is the median, not the mean: from 2 and 8 it
is 4. For the mean, use [`family="gamma"`][upweight.families].

# Case weights

| Argument | Meaning | Trains | Scores | Learned steps |
| --- | --- | --- | --- | --- |
| `importance=` | How much a row matters; only ratios count | yes | no | no |
| `frequency=` | How many equal rows it stands for; whole numbers | yes | yes | yes |

Both multiply the decay. A row of weight zero is absent from training.
"""
