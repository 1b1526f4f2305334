"""Plots as matplotlib figures. Each draws on a new figure, or on the one given as `on`.

# Kinds

A figure shows by itself in a notebook. `result.plot(kind)` is
`uw.plots.<kind>(result)`.

| Kind | Shows | Options |
| --- | --- | --- |
| `overview` (default) | The most informative of the other kinds | |
| `predictions` | Actual and predicted values, with intervals | `model`, `group`, `last` |
| `calibration` | Actual against predicted values, in bins | `model` |
| `error_by_time`, `error_by_lead` | The score beside no decay and the naive baseline | |
| `half_lives` | The score of each half-life, with the plausible ones filled | |
| `memory` | The learned half-life through time | |
| `coefficients` | Coefficient paths with 95% bands | `terms`, `model`, `group` |
| `trajectories` | Each group's target, in a facet for each value of a column | `by` |

`last` is a count of timestamps, or "all".

`uw.plots` also draws weight curves, a panel before any model, forecast fans, correlations,
volatilities and risk shares.

Figures are made without pyplot. To open one in a window, or to put several together, pass a figure
or subfigure as `on`.

# Large tables

A plot summarizes whatever is too numerous to draw.

- **Timestamps**: At most 400 points a line: means over time bins, or evenly spaced origins for
  coefficients.
- **Rows to a point**: Their mean, and no interval, since a row's interval says nothing of a mean.
- **Groups**: One group (`predictions`), an even sample under the median of all (`trajectories`), or
  the median and the middle 80% (`coefficients`).
- **Terms**: The six whose estimates moved most for the width of their bands.
- **Facets**: The first twelve.

For classes, `predictions`, `calibration` and `coefficients` show the last class in sorted order.
"""

from upweight.plots.accuracy import calibration, error_by_lead, error_by_time, predictions
from upweight.plots.decay import half_lives, memory, weights
from upweight.plots.drift import change_points, plot_drift, staleness
from upweight.plots.fan_chart import forecast
from upweight.plots.paths import coefficients, trajectories
from upweight.plots.registry import KINDS, overview, plot_result
from upweight.plots.tracking import (
    correlation_matrix,
    correlations,
    plot_covariance,
    plot_portfolio,
    plot_slopes,
    risk_shares,
    volatility,
)

__all__ = [
    "KINDS",
    "calibration",
    "change_points",
    "coefficients",
    "correlation_matrix",
    "correlations",
    "error_by_lead",
    "error_by_time",
    "forecast",
    "half_lives",
    "memory",
    "overview",
    "plot_covariance",
    "plot_drift",
    "plot_portfolio",
    "plot_result",
    "plot_slopes",
    "predictions",
    "risk_shares",
    "staleness",
    "trajectories",
    "volatility",
    "weights",
]
