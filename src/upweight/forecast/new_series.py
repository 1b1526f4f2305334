"""Forecasts of series that are not in a fit, each from its own last row.

`predict(history=)` does not modify the fit. `history` needs the columns that were fitted. A feature
that is constant within each of its series carries forward, unless `future` has that column. Other
features need `future`.

A young series is forecast from what the fitted series did at the same age, if at least 4 of them
reached the age to forecast. "Young" means up to two cycles, clipped to between 36 and 120 steps.
Any other series is forecast by the ordinary model, as if an update had added it.

Age is the number of steps since a series' first row. If time is a number at which every fitted
series starts, it is the age itself. For each age and step ahead, a ridge regression across series
predicts the change from the latest value, the latest changes and the features, after a shared
seasonal profile is removed. It runs on values and on logs, weighted by leave-one-out errors, which
also give the quantiles. If at least 8 of the series started after the table did, only those are
used, since the others' ages are unknown. `past_features` and a pretrained model do not enter this
regression.

The early rows of the first 2,000 series, and at most 2,000,000 values, are kept in the [rows
file][upweight.storage.file_pair]. Without it, the ordinary model is used, with a warning.
"""

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import Arg, ColumnError, DataError, format_list, suggest_closest_match
from upweight.data.encoder import FeatureEncoder
from upweight.data.frames import Frame, get_column_names
from upweight.forecast.cohort import Cohort
from upweight.forecast.features import encode_panel, join_future_inputs
from upweight.forecast.frequency_inference import assign_phases
from upweight.forecast.future_rows import FutureRows
from upweight.forecast.model import ForecastModel
from upweight.forecast.panel import Panel, PanelRows, load_table
from upweight.forecast.prediction import apply_closures, forecast_from_origins
from upweight.forecast.preparation import create_panel, regularize_panel
from upweight.forecast.spec import ForecasterSpec
from upweight.forecast.walk_forward import process_rows
from upweight.steps.recipe import Recipe


@dataclass(frozen=True)
class NewSeriesForecaster:
    """The parts of a fit that forecast new series. It changes none of them."""

    spec: ForecasterSpec
    recipe: Recipe
    encoder: FeatureEncoder
    model: ForecastModel
    cohort: Cohort | None

    def compute_forecasts(
        self, history: Frame, future: Frame, probabilities: tuple[float, ...]
    ) -> tuple[pl.DataFrame, Floats]:
        """Return the keys of the rows after `history`, and their (series, lead, value) outputs.

        The cohort forecasts the ages that it covers, and the model forecasts the rest.
        """
        spec, model, encoder = self.spec, self.model, deepcopy(self.encoder)
        self._check_columns(get_column_names(history))
        panel, aggregation = create_panel(load_table(spec, history, self.recipe.time_axis), spec)
        ticks, series = panel.table.ticks[panel.labelled], panel.series[panel.labelled]
        frequency = replace(model.frequency, phases=np.zeros(0))
        frequency = assign_phases(frequency, ticks, series, np.ones(len(panel.groups), dtype=bool))
        panel, _ = regularize_panel(panel, frequency, aggregation)
        rows, recipe, _ = encode_panel(panel, frequency, replace(self.recipe, tail=None), encoder)
        first_steps = rows.steps[np.unique(rows.series, return_index=True)[1]].astype(np.int64)
        origins = first_steps.copy()
        np.maximum.at(origins, rows.series, rows.steps)
        schema = panel.table.frame.schema
        queries = FutureRows.from_origins(origins, spec.horizon, frequency, panel.groups, schema)
        inputs = _join_inputs(queries.keys, panel, future, recipe, frequency.jitter_tolerance)
        x = queries.encode_features(inputs, recipe, encoder, model.horizon)
        x = x[np.argsort(queries.series)]
        outputs = np.full((*x.shape[:2], 1 + len(probabilities)), np.nan)
        if cohort := self.cohort:
            if frequency.time_axis.is_numeric and not cohort.first_steps.any():
                # Where every fitted series starts at one number, that column is the age.
                first_steps[(first_steps > 0) & (origins + 1 < model.end_step)] = 0
            period = (model.seasons or (1,))[0]
            new = Cohort.create_empty(model.horizon, period).add_rows(rows, first_steps, len(x))
            outputs = cohort.compute_forecasts(new, origins - first_steps, x, period, probabilities)
            apply_closures(model, x[:, :, : self.encoder.column_count], outputs)
        if len(pending := np.flatnonzero(np.isnan(outputs).any(axis=(1, 2)))):
            forecasts = self._run_model(rows, pending, origins, x, probabilities)
            outputs[pending] = np.where(np.isnan(outputs[pending]), forecasts, outputs[pending])
        return queries.keys, queries.select_leads(outputs[queries.series])

    def _check_columns(self, available: list[str]) -> None:
        spec = self.spec
        needed = [*spec.roles.key_columns, spec.target, *self.recipe.input_columns]
        needed += spec.past_features
        if missing := [name for name in needed if name not in available]:
            raise ColumnError(
                t"{Arg('history')} lacks {format_list(missing)}.",
                suggest_closest_match(missing[0], available),
                column=missing[0],
                hint=f"Give it the columns that were fitted: {format_list(needed, max_count=30)}.",
            )

    def _run_model(
        self,
        rows: PanelRows,
        series: Ints,
        origins: Ints,
        x: Floats,
        probabilities: tuple[float, ...],
    ) -> Floats:
        """Add `series` to a copy of the model, and return their forecasts."""
        rows = rows[np.isin(rows.series, series)]
        if rows.steps[0] < 0:
            raise DataError(
                t"{Arg('history')} has rows from before the fit begins, in a series that too few "
                t"fitted series can be compared with.",
                parameter="history",
                hint="Drop those rows, or fit again with that series.",
            )
        model, offset = deepcopy(self.model), len(self.model.last_steps)
        model.resize(offset + len(origins), x.shape[2])
        calendar = model.compute_calendar(int(rows.steps[-1]) + 1)
        process_rows(model, replace(rows, series=rows.series + np.int32(offset)), calendar)
        return forecast_from_origins(
            model, series + offset, origins[series], x[series], probabilities
        )


def _join_inputs(
    keys: pl.DataFrame, panel: Panel, future: Frame, recipe: Recipe, tolerance: float
) -> pl.DataFrame:
    """Add the input columns to `keys`: from `future`, or else those constant in each series."""
    frame, given = panel.table.frame, [] if future is None else get_column_names(future)
    row_series, constants = pl.Series(panel.series), []
    for name in (name for name in recipe.input_columns if name not in given):
        values = pl.DataFrame({"series": row_series, "value": frame[name]})
        values = values.filter(pl.col("series") >= 0).drop_nulls().drop_nans().unique()
        if values.height == values["series"].n_unique() == len(panel.groups):
            column = values.sort("series")["value"].gather(panel.groups.get_indices(keys))
            constants.append(column.alias(name))
    names = [name for name in recipe.input_columns if name not in {c.name for c in constants}]
    recipe = replace(recipe, input_columns=names)
    return join_future_inputs(keys, future, recipe, panel.groups, tolerance).hstack(constants)
