"""GLM families: the link, the loss and the target domain of a model.

`family=` names the target's distribution. It sets the link, the loss that every model learns from,
and the score of the verdict. `"prediction"` is always the mean, or the likeliest class.

| `family=` | Target | Link | Variance | Scored by |
| --- | --- | --- | --- | --- |
| `"gaussian"` | Any number | Identity | Constant | RMSE |
| `"poisson"` | Counts: zero or more, not necessarily whole | Log | μ | Deviance |
| `"tweedie"` | Amounts with exact zeros, such as claim costs | Log | μ^p | Deviance |
| `"gamma"` | Positive amounts | Log | μ² | Deviance |
| `"binomial"` | Two classes | Logit | μ(1 - μ) | Brier score |
| `"multinomial"` | Any number of classes | Softmax | | Brier score |

The default, `"auto"`, is Gaussian for numbers, and binomial or multinomial for
[classes][upweight.workflow]. The power p is `tweedie_power=`, between 1 and 2, and 1.5 by default.
Variances need only be proportional to these: standard errors and intervals allow for
overdispersion.

# Exposure

`exposure=` names a positive column that multiplies the mean, such as years insured or population.
It is never a feature, and `predict` needs it.

On the command line, pass `--family poisson --exposure years`, and `--tweedie-power`.

A model learns the rate y / e with the weight e^(2 - p), where p is 1 for Poisson and 2 for gamma.
That equals a fit of y with the offset log(e). An estimator gets these rates and weights too.

A negative count, a zero under gamma, and a missing or non-positive exposure each raise a
`DataError` with the number of such rows and the first of them.

# Coefficients

With an explicit decay, `fit` is the weighted maximum-likelihood fit. Backtests and updates take
[online steps][upweight.experts.linear.irls] that approximate it.

- Under the log link, exp(estimate) is the factor by which a unit of the feature multiplies the
  mean.
- With two classes, the terms give the log odds of the class that sorts last.
- With more, each class has its own terms, which sum to zero over the classes. The difference
  between two classes' terms is their log odds. Without the training rows, as under `"auto"` or
  after an update, their standard errors ignore part of the correlation between classes.

# Limits

- The log link extrapolates exponentially. Take the log of a skewed feature, such as a lagged count.
- The naive baselines ignore the exposure, and a last value of zero has almost no likelihood under a
  positive label. The deviance floors a prediction at a millionth of its label.
"""
