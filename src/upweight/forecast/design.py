"""The layout of the (case, column) design array that the smoothers fill.

The first columns are a header. The rest are features in units of SCALE, so that one regression
serves every series:

    forecast = BASE + SCALE * (intercept + coefficients . features)
"""

BASE = 0  # the smoothers' forecast; NaN if the series had not started at the origin
SCALE = 1  # the series' typical absolute change; 0 if it is constant or has not started
ERROR_SCALE = 2  # a more stable scale, for prediction intervals
STALENESS = 3  # steps from the series' last observation to the origin
AGE = 4  # steps from the series' first observation through the origin
FIRST_FEATURE_COLUMN = 5
