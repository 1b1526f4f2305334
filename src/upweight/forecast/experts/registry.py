"""The series experts of a new forecaster."""

from upweight.forecast.experts.autoregression import AutoregressionExpert
from upweight.forecast.experts.base import SeriesContext, SeriesExpert
from upweight.forecast.experts.cycle_shape import CycleShapeExpert
from upweight.forecast.experts.periodic_regression import PeriodicRegressionExpert
from upweight.forecast.experts.theta import ThetaExpert

SERIES_EXPERTS: list[type[SeriesExpert]] = [
    AutoregressionExpert,
    PeriodicRegressionExpert,
    ThetaExpert,
    CycleShapeExpert,
]


def create_series_experts(context: SeriesContext) -> list[SeriesExpert]:
    """Return a new instance of each registered expert that applies to `context`."""
    experts = (expert_class.create(context) for expert_class in SERIES_EXPERTS)
    return [expert for expert in experts if expert is not None]
