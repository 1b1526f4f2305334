"""Dated shifts in the mean of each feature."""

from dataclasses import replace

import numpy as np

from upweight.evaluation.drift.change_points import ChangePoint, find_change_points
from upweight.evaluation.drift.design import DriftDesign
from upweight.families.binomial import Binomial
from upweight.families.gaussian import Gaussian


def find_feature_shifts(design: DriftDesign, significance: float) -> list[ChangePoint]:
    """Return the shifts in time order, with the feature as `term`. A level's mean is its share."""
    mean_design, weights, shifts = design.select_intercept(), np.ones(len(design.x)), []
    for index, name in enumerate(design.names[1:], 1):
        values = design.x[:, index] * design.scales[index] + design.centers[index]
        is_indicator = np.isin(values.round(9), (0, 1)).all()
        family = Binomial() if is_indicator else Gaussian()
        points = find_change_points(
            replace(mean_design, names=[name]),
            values.round() if is_indicator else values,
            weights,
            family,
            significance / (len(design.names) - 1),
        )
        # The fitted levels are net of the calendar, so report the means between the changes.
        edges = design.time_offsets[[0, *(point.time for point in points), -1]]
        means = np.add.reduceat(values, edges[:-1]) / np.maximum(np.diff(edges), 1)
        shifts += [
            point._replace(before=before, after=after)
            for point, before, after in zip(points, means, means[1:], strict=False)
        ]
    return sorted(shifts)
