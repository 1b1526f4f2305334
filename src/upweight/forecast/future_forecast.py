"""A fit's next steps: their forecasts, their totals and their explanation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import (
    Arg,
    ParameterError,
    format_list,
    format_value,
    suggest_closest_match,
)
from upweight.data.encoder import FeatureEncoder
from upweight.data.roles import GroupIndex, normalize_column_names
from upweight.forecast.explanation import build_forecast_explanation
from upweight.forecast.future_rows import FutureRows
from upweight.forecast.model import ForecastModel
from upweight.forecast.prediction import forecast_from_origins
from upweight.forecast.totals import ErrorPaths, compute_totals


@dataclass(frozen=True)
class FutureForecast:
    """The rows that a model is to forecast, with their features."""

    model: ForecastModel
    groups: GroupIndex
    origins: Ints  # (series,)
    rows: FutureRows
    x: Floats  # (series, lead, feature), in the order of `rows.series`

    def compute_outputs(
        self, indices: Ints | slice, probabilities: tuple[float, ...], x: Floats | None = None
    ) -> Floats:
        """Return the (series, lead, value) outputs of `rows.series[indices]`, at `x` if given."""
        series, x = self.rows.series[indices], self.x[indices] if x is None else x
        outputs = forecast_from_origins(self.model, series, self.origins[series], x, probabilities)
        return self.rows.select_leads(outputs, indices)

    def compute_totals(
        self, names: tuple[str, ...], probabilities: tuple[float, ...]
    ) -> tuple[pl.DataFrame, Floats]:
        """Return the distinct values of the group columns `names`, and each one's outputs."""
        model, groups, rows = self.model, self.groups, self.rows
        keys, total_indices = pl.DataFrame(), np.zeros(len(groups), np.int64)
        if names:
            totals = GroupIndex.from_frame(groups.keys, names)
            keys = totals.keys.cast({name: rows.keys.schema[name] for name in names})
            total_indices = totals.get_indices(groups.keys)
        indices, paths = np.argsort(rows.series), model.error_paths or ErrorPaths.create_empty()
        paths.resize(len(groups))
        return keys, compute_totals(
            lambda series, nodes: self.compute_outputs(indices[series], nodes),
            paths,
            rows.leads.shape[1],
            total_indices,
            probabilities,
            model.is_nonnegative(slice(None)),
            model.is_intermittent,
            model.is_intermittent_count,
        )

    def build_explanation(
        self, recent: pl.DataFrame, target: str, encoder: FeatureEncoder
    ) -> pl.DataFrame:
        """Split each forecast into terms. The first is the mean `target` of the `recent` rows."""
        series, effects = self.rows.series, self.model.effects
        sums, counts = (
            np.bincount(self.groups.get_indices(recent), weights, len(self.groups))[series]
            for weights in (recent[target].to_numpy(), None)
        )
        return build_forecast_explanation(
            self.rows.keys,
            self.x,
            effects[0].get_feature_statistics(series)[0][:, None] if effects else None,
            sums / np.where(counts, counts, np.nan),
            encoder,
            lambda indices, x: self.compute_outputs(indices, (), x)[:, :, 0],
        )


def find_origins(model: ForecastModel, newest_tick: float) -> Ints:
    """Return each series' last step that is no later than the newest label, or `newest_tick`."""
    series, frequency = np.arange(len(model.last_steps)), model.frequency
    origins = np.full(len(series), model.end_step - 1)
    if len(frequency.phases):
        newest_tick = frequency.to_ticks(model.last_steps, series).max(initial=newest_tick)
        origins -= frequency.to_ticks(origins, series) > newest_tick
    return origins


def validate_total_columns(
    by: str | Sequence[str] | None, group: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the names in `by`, or raise `ParameterError` if one is not in `group`."""
    for name in (names := normalize_column_names(by, "by")):
        if name not in group:
            raise ParameterError(
                f"Totals are by group columns, and {format_value(name)} is not one.",
                suggest_closest_match(name, group),
                parameter="by",
                value=name,
                hint=t"Choose from {format_list(group)}, or omit {Arg('by')} for one total. "
                t"For a total at each time, sum the table by time and forecast that."
                if group
                else t"This fit has one series. Omit it, or fit again with {Arg('group')}.",
            )
    return names
