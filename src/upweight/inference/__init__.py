"""Standard errors and intervals for coefficients.

# The default

With an explicit decay or none, errors start as HC3. Each coefficient's error is then widened if its
rows are not independent:

- **Rows that share a timestamp**: Errors clustered by timestamp.
- **Autocorrelation**: Sums over blocks of 1, 4, 16, ... timestamps, with the variance multiplied by
  (1 + r) / (1 - r) for the blocks' lag-1 autocorrelation r.
- **Rows of one group**: Errors clustered by `group`.

A wider variance replaces a narrower one when it exceeds it by two standard errors (one, if the
residuals are plainly autocorrelated). Independent rows therefore keep nearly all their precision.

Degrees of freedom are n_eff - p, for p terms and Kish's n_eff = (Σw)² / Σw². They are fewer for a
term that depends on a few rows, such as a rare holiday, and for an error that was widened.

Coverage of 95% intervals, in 2,000 simulated regressions on two features for each cell
(`simulate_coverage` in `tests/inference/test_sandwich.py`):

| Rows | Base 0.95 | Base 0.99 | No decay |
| --- | --- | --- | --- |
| 400, independent | 95.7% | 95.0% | 95.4% |
| 400, features and errors autocorrelated at 0.5 | 89.4% | 96.8% | 96.2% |
| 400, autocorrelated at 0.9 | 87.7% | 97.7% | 95.8% |
| 60 timestamps x 20 groups, with shocks shared at a timestamp | 94.7% | 94.6% | 94.4% |
| 60 timestamps x 20 groups, with lasting group effects | 93.6% | 93.4% | 93.4% |

The "errors" column always names the method that was used.

# Without the training rows

A fit that learned its decay, or was streamed, updated or loaded, has a "running sandwich" of its
walk-forward errors. So do a backtest's coefficients and [`uw.slopes`][upweight.tracking]. It allows
for the same three kinds of dependence, from sums of each row's score (weight · residual · features)
by timestamp, by blocks of 4, 16 and 64 timestamps, and by group. The sums span the whole history.
The factor that they give is reduced to what the decay's shorter memory allows.

Under `"auto"`, a fast intercept absorbs autocorrelated errors and hides them. So the sums are also
kept for the residuals of the no-decay fit, and widen the part of each slope that comes from it. The
intercept's variance includes that of the errors which it absorbs.

For the cases in `tests/inference/test_dependence.py` (`simulate_coverage`, 300 seeds), 95%
intervals cover:

| Rows | `"auto"` | No decay |
| --- | --- | --- |
| 400, independent | 94.3% | 97.0% |
| 400, features and errors autocorrelated at 0.9 | 95.0% | 97.7% |
| 60 timestamps x 20 groups, each autocorrelated at 0.9 | 92.3% | 98.7% |
| 60 timestamps x 20 groups, with shocks shared at a timestamp | 96.0% | 95.7% |
| 60 timestamps x 20 groups, with lasting group effects | 93.0% | 93.0% |

Sums are kept for the first 62 columns, and later terms get the factor of the residuals' mean. A fit
saved by 0.1 has no such sums, and takes rows as independent until you fit again.

# Large categories

Under `"auto"`, a fit with a `Matchup` or a category of over 32 levels reports its [random
effects][upweight.experts.random_effects], and its "errors" column says so. The slopes are adjusted
for the levels. Each level of such a category has a term: its current, shrunk deviation from the
average level. Errors are posterior standard deviations, which assume equal variances, and a level's
omits the uncertainty of its drift. With three or more classes, these terms are log odds against the
rest. The summary has no R-squared, and a backtest's coefficient paths omit the random effects.

# Choosing a method

`fit.coefficients(errors=)` selects a method. It needs the training rows, so the fit must have been
made in memory with an explicit decay or none.

| `errors` | Allows for | Degrees of freedom |
| --- | --- | --- |
| `"HC0"` | Unequal variances | n_eff - p |
| `"HC1"` | The same, with the variance multiplied by n / (n - p) | n_eff - p |
| `"HC2"`, `"HC3"` | The same, with squared residuals divided by 1 - h or (1 - h)² | n_eff - p |
| `"newey-west"` | Autocorrelation up to `lag` distinct timestamps | T / (1 + 2 lag / 3) - 1 |
| `"cluster"` | Any dependence within a `group` | G - 1 |

Here h is the leverage, and T and G are the effective numbers of timestamps and groups. `lag`
defaults to 4 (T / 100)^(2/9), and Newey-West first sums the rows that share a timestamp.

These equal R's `sandwich` package (Newey-West without prewhitening or adjustment) to 1e-8, for
every [family][upweight.families]. Rows of zero weight count as absent, frequency weights as
repeated rows, and a common factor on the weights changes nothing.

# Classes and counts

An explicit decay gives the exact weighted maximum-likelihood fit, with no penalty. If the features
separate the classes perfectly, or some rows of zero counts from the rest, no such fit exists. A
small ridge penalty (a normal prior with standard deviation 2 on standardised features) then keeps
the coefficients finite, and the fit says so.

# Limits

- An interval is for the weighted average of a coefficient under the decay. If the coefficient is
  moving, today's value can lie outside it.
- No error is sound when one trending series is regressed on another. Use changes or returns.
- Dependence is hard to see in a few dozen effective rows, or a handful of groups.
- Weighted R-squared cannot choose a half-life.
"""
