"""Online aggregation of expert predictions.

Every ensemble combines its experts' predictions p with MLpol (Gaillard, Stoltz and van Erven,
2014), behind a gate. One expert is the baseline b: for the linear experts, the fit with no decay.

```text
a          = Σ weight · p                                  the ungated aggregate
prediction = b + gate · (a - b)
regret     = Σ w · (2(a - y)(a - p) - 0.1(a - p)²)         over a timestamp's rows, of weight w
weight     ∝ max(Σ r, 0) / (Σ r² + max r²)                 r = regret · 2^(-age / 1000)
gain       = Σ w · ((b - y)² - (a - y)²)
gate       = clip(Σ g / √(Σ g²) - 1 - 2 / n, 0, 1)         g = gain · 2^(-age / 1000)
```

Ages count timestamps, and n is their discounted number. So the gate opens as the gain's t-statistic
goes from 1 to 2, and the term 2 / n keeps a favourable start from opening it. Probabilities use the
same squared loss, and the classes of a tree model share one set of weights.

- Learning starts once there are more than twice as many rows as columns.
- Each regret and gain is clipped at 10 times its running root mean square.
- In regression, a history whose mean square exceeds 1,000 times the recent one is discounted by
  0.95 per timestamp until the ratio is 3. Learning thus resumes after a break or a run of outliers.
- While no expert has a positive regret, the weights stay as they are.

A weighted sum of linear fits is one coefficient vector. In `coefficients()`, a recent mean counts
with the undecayed slopes, since its zeros would bias the estimates. `summary()` reports the
weighted median half-life. The effective sample size and the [standard errors][upweight.inference]
are those of an anchored fit whose slopes are about as noisy as the aggregate's.
"""
