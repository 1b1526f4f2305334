"""Linear experts on a grid of half-lives.

There are 14 half-lives, doubling from half a step to 1,024 steps, then 4,096 and 32,768, and no
decay. A step is the sampling interval: the median of the last 64 gaps between timestamps, estimated
again whenever the gap count doubles. With W the weight sum, S the scatter matrix of the features, s
the scatter between the features and the target, ∞ marking no decay, and n the row count, an
expert's slopes β solve:

```text
(S + k · S∞ + 0.01 / n · D) β = s + k · s∞        k = shrinkage · W / W∞
D = diag(min(S∞, 100 · S · W∞ / W))
```

Its intercept makes it pass through its own weighted mean. The cap on D stops an old outlier from
inflating the ridge. The no-decay expert has no ridge. Each half-life gives three experts:

| Expert | Shrinkage | Purpose |
| --- | --- | --- |
| plain | 0 | It forgets everything, even an outlier. `half_lives` scores these |
| anchored | 0.1 | It retains rare effects, such as last December's |
| level only | ∞: the slopes of no decay | Often only the intercept drifts |

At the two shortest half-lives, "recent mean" replaces the anchored expert. It has no slopes, which
suits a series that its last values predict best.

A pooled model with 6 to 64 features, all numeric, factorizes these equations at least every
max(8, features / 2) rows. In between, a timestamp with one row updates the factors, which is exact
for the scatter and for no decay, and approximates the shrinkage and the ridge. The interval is at
most half of the half-life with the least recent loss, and is one row after unusually large errors.
"""
