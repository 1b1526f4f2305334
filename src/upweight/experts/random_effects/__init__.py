"""Drifting random effects of category levels and groups, around a base model.

Under `"auto"`, a pooled built-in model gives a column to a category's first 32 levels only, and to
no participant of a `Matchup`. With later levels, or with `group=`, a filter learns an effect for
each level of every category and of the group. Its cost per row does not depend on the number of
levels. For the model's linear predictor b and the numeric features x,

η = β₀ + β_b·b + xᵀβ + Σⱼ (uⱼ + dⱼ + x̃ᵀsⱼ) + d₀, summed over the row's levels j.

- **Static effect uⱼ**: Σ w·r / (Σ w + λ), for the level's partial residuals r and working weights
  w. A row's weight is lower while its other effects are uncertain.
- **Penalty λ of each category**: φ / τ², for the dispersion φ and the prior variance τ² = Σ uⱼ² / Σ
  γⱼ, where γⱼ = Σ w / (Σ w + λ). Levels that first appear together get a smaller λ of their own if
  their first residuals are significantly larger than that prior allows.
- **Drift dⱼ, and d₀ for all rows**: Shrunk means of the remaining residuals at six or eight
  half-lives, each with a learned coefficient.
- **Slopes sⱼ**: The same, on x̃: the features less their own level effects. There are up to 12
  pairs of a feature and a category, the group's first, for the first 10,000 levels.
- **β and those coefficients**: A ridge regression on each row's walk-forward terms. Using x̃ makes
  it generalised least squares, so β is adjusted for the levels.

After n timestamps, the next estimate of λ and the regression comes 1 + n / 8 timestamps later. A
timestamp's rows are learned together, and a nonlinear link is linearised at their posterior mode.
Three or more classes have one filter each, on the log odds against the rest.

The stage "random effects" of `fit.experts()` combines b, the static effects and the drifting ones.
Its baseline is b while every level has a column, and the drifting effects from then on. The "no
decay" scores have a filter of their own, without drift.
"""
