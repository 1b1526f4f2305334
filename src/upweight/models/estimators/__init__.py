"""Weighted training of one batch learner: LightGBM or a scikit-learn estimator.

With an explicit decay, `fit` trains once, and equals the bare estimator fitted with
`uw.weights(times, decay)`.

- **Scale of weights**: They average 1 over the rows that have any, so a penalty keeps its meaning.
  Rows of weight zero are left out.
- **Pipelines**: The last step gets the weights. Earlier steps, such as a scaler, do not.
- **Meta-estimators**: Searches, `TransformedTargetRegressor`, voting, stacking and bagging pass
  them on, if every member takes them.
- **No `sample_weight`**: The estimator gets a systematic resample, as large as the effective sample
  size, and the fit says so.
- **Seeds**: Every `random_state` left at `None` is set to 0. A `TargetEncoder` with an integer `cv`
  gets seeded `KFold` splits.
- **Row order**: By time. Rows of one timestamp are sorted by a hash of their values, so their order
  in your table never matters.
- **Features**: Numbers first, with missing values filled; then a 0/1 column for each level of each
  category, in sorted order.
- **`ColumnTransformer`**: An estimator that holds one gets a frame instead, in which categories
  have a categorical dtype and an unknown one is null. Select columns by name or with
  `make_column_selector`. If the selectors name only a text dtype, categories arrive as text.
- **Classes**: The estimator sees 0, 1, ... in sorted order. A `class_weight` dict is keyed by your
  own labels.
- **Failures**: An `EstimatorError` names the rows' last timestamp, and has the estimator's
  exception as its cause.

Intervals need walk-forward errors, which cost 20 to 60 more trainings, most of them small. Those
run at the first `predict(level=...)` or `save`.
"""
