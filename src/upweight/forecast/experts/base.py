"""The protocol of series experts, whose forecasts are mixed with the pooled regression's."""

from typing import NamedTuple, Protocol, Self

from upweight.base.arrays import Floats, Ints
from upweight.forecast.cases import Cases
from upweight.forecast.panel import PanelRows


class SeriesContext(NamedTuple):
    """The settings that a series expert is created with."""

    horizon: int
    period: int  # steps in the seasonal cycle; 1 if there is none
    long_period: int  # steps in the second, longer cycle; 0 if there is none
    flexible_columns: tuple[int, ...] = ()  # features whose effect may curve, and vary by position


class SeriesExpert(Protocol):
    """A recursive model of each series. Its forecasts are in the target's units, or NaN."""

    @classmethod
    def create(cls, context: SeriesContext) -> Self | None:
        """Return an expert with no series, or None if it does not apply to `context`."""

    def resize(self, series_count: int, feature_count: int) -> None:
        """Allocate state for new series and features, keeping that of the existing ones."""

    def process_rows(self, rows: PanelRows, effects: Floats, cases: Cases) -> Floats:
        """Forecast each case from its origin, then learn from the rows.

        Parameters
        ----------
        rows : labelled rows, in step order within each series, but not across series.
        effects : each row's additive effect of features and annual events.
        cases : a case's origin is `rows.steps[row] - lead - 1`.

        Returns
        -------
        The (case,) forecasts.
        """

    def refit(self, end_step: int, elapsed_steps: int) -> None:
        """End a block of steps. What series share may change only here."""

    def compute_forecasts(self, series: Ints, origin: int, x: Floats, effects: Floats) -> Floats:
        """Forecast the steps after `origin`, without changing any state.

        Parameters
        ----------
        series : (series,) array. None of them has a value after `origin`.
        origin : the last step before the forecast.
        x : the (lead, series, feature) values of the user's features.
        effects : their (lead, series) additive effects.

        Returns
        -------
        The (lead, series) forecasts.
        """
