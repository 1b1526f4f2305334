"""The rows that a forecast is for: their steps, keys and features."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Floats, Ints
from upweight.base.errors import format_count, format_value, warn
from upweight.data.encoder import FeatureEncoder
from upweight.data.roles import GroupIndex
from upweight.forecast.features import encode_features
from upweight.forecast.frequency import Frequency
from upweight.steps.recipe import Recipe


@dataclass(frozen=True)
class FutureRows:
    """The open steps after each series' origin, with the series in the order of their keys."""

    series: Ints
    leads: Ints  # (series, horizon): the steps after the origin, from 0, counting closed ones
    keys: pl.DataFrame  # the time and group of each series and lead

    @classmethod
    def from_origins(
        cls,
        origins: Ints,
        horizon: int,
        frequency: Frequency,
        groups: GroupIndex,
        schema: pl.Schema,
    ) -> Self:
        """List the rows after each series' entry in `origins`, with the dtypes in `schema`."""
        series, time_axis = sort_series(groups), frequency.time_axis
        distinct, indices = np.unique(origins[series], return_inverse=True)
        steps, row_series = frequency.find_future_steps(distinct, horizon), series.repeat(horizon)
        dtype = schema[time_axis.name]
        if len(frequency.phases):
            times = time_axis.to_times(
                frequency.to_ticks(steps[indices].ravel(), row_series), dtype
            )
        else:
            times = time_axis.to_times(frequency.to_ticks(steps.ravel()), dtype)
            times = times.gather(np.add.outer(indices * horizon, np.arange(horizon)).ravel())
        keys = (key.cast(schema[key.name]).gather(row_series) for key in groups.keys)
        return cls(series, (steps - distinct[:, None] - 1)[indices], pl.DataFrame([times, *keys]))

    def encode_features(
        self, inputs: pl.DataFrame, recipe: Recipe, encoder: FeatureEncoder, lead_count: int
    ) -> Floats:
        """Return the (series, lead, feature) values of `keys` with their `inputs`; 0 if closed."""
        x = np.zeros((len(self.series), lead_count, encoder.column_count))
        if not recipe.features:
            return x
        rows = recipe.transform(inputs, horizon=True).frame
        counts = np.zeros(rows.height, np.int64)
        encoded = encode_features(encoder, rows.clear(), np.empty(0), rows, counts)
        for (name, category), count in encoded.unseen_counts.items():
            warn(
                f"{format_value(name)} is {format_value(category)} in "
                f"{format_count(count, 'row')}. That level is new, and got the average effect."
            )
        x[np.arange(len(x))[:, None], self.leads] = encoded.query_x.reshape(*self.leads.shape, -1)
        return x

    def select_leads(self, outputs: Floats, indices: Ints | slice = slice(None)) -> Floats:
        """Drop the closed steps from the (series, lead, value) `outputs` of `series[indices]`."""
        if outputs.shape[1] == self.leads.shape[1]:
            return outputs
        return np.asarray(outputs[np.arange(len(outputs))[:, None], self.leads[indices]])


def sort_series(groups: GroupIndex) -> Ints:
    """Return the series indices in the order of their group keys."""
    if not (keys := groups.keys).width:
        return np.zeros(1, dtype=np.int64)
    if keys.width == 1:  # avoids a query
        return keys.to_series().arg_sort().to_numpy().astype(np.int64)
    return keys.select(pl.arg_sort_by(keys.columns)).to_series().cast(pl.Int64).to_numpy()
