"""The latest values and exponential means of several series, for each integer key."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.base.jit import kernel
from upweight.base.stored import ShapeChecker, stored

_DELAY_TOLERANCE = 1e-9  # relative; fractional ticks do not subtract exactly


class Lookups(NamedTuple):
    """Keys to look up, each after its first `known_counts` new observations, which ascend."""

    keys: Ints
    known_counts: Ints


@stored
@dataclass
class KeyedHistory:
    """For each key and series: `lag_count` latest values, then one mean per smoothing rate.

    The n-th value v of a key changes a mean m by max(rate, 1 / n) * (v - m). NaN is skipped.
    An observation stays pending until a later one's origin, its tick minus the delay, includes it.
    """

    lag_count: int
    rates: Floats
    keys: Ints = field(default_factory=lambda: np.zeros(0, dtype=np.int64))  # sorted
    # (keys, series, statistics + 1). The last entry is the value count.
    state: Floats = field(default_factory=lambda: np.zeros((0, 0, 0)))
    pending_ticks: Floats = field(default_factory=lambda: np.zeros(0))
    pending_keys: Ints = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    pending_values: Floats = field(default_factory=lambda: np.zeros((0, 0)))

    def process_observations(
        self, ticks: Floats, keys: Ints, values: Floats, delay: float, queries: Lookups
    ) -> Floats:
        """Add observations, and look up each of them at its own origin, and then `queries`.

        Parameters
        ----------
        ticks, keys : (observations,)
            In time order, after all earlier observations. With none, nothing changes.
        values : (series, observations)
        delay
            The ticks after which an observation is known.
        queries
            Further keys to look up.

        Returns
        -------
        (series, statistics, observations + queries)
            NaN where the key has too few values.
        """
        series_count, pending_count = len(values), len(self.pending_keys)
        depth = self.lag_count + len(self.rates)
        all_keys = self.pending_keys
        all_values = self.pending_values.reshape(pending_count, series_count)
        if not len(keys):  # every query has the same origin, so look up each key once
            query_keys, query_index = queries.keys, None
            if len(query_keys) > 1:
                query_keys, query_index = np.unique(query_keys, return_inverse=True)
            unique_keys, index = np.unique(np.append(query_keys, all_keys), return_inverse=True)
            state = np.full((len(unique_keys), series_count, depth + 1), np.nan)
            if (is_stored := (stored_index := self._find_indices(unique_keys)) >= 0).any():
                state[is_stored] = self.state[stored_index[is_stored]]
            query_keys, pending_index = index[: len(query_keys)], index[len(query_keys) :]
            lookups = Lookups(query_keys, np.full(len(query_keys), pending_count))
            out = np.empty((series_count, depth, len(query_keys)))
            all_values = np.ascontiguousarray(all_values)
            _replay_observations(state, pending_index, all_values, self.rates, lookups, out, 0)
            return out if query_index is None else out.take(query_index, axis=2)

        all_ticks = np.concatenate([self.pending_ticks, ticks])
        all_keys = np.concatenate([all_keys, keys])
        all_values = np.ascontiguousarray(np.concatenate([all_values, values.T]))
        known_counts = all_ticks.searchsorted(ticks - delay * (1 - _DELAY_TOLERANCE))
        if (index := self._find_indices(all_keys)).min() < 0:
            self._add_keys(all_keys[(index < 0) & ~np.isnan(all_values).all(axis=1)], series_count)
            index = self._find_indices(all_keys)
        state, observations = self.state, (index, all_values, self.rates)
        out = np.empty((series_count, depth, len(keys) + len(queries.keys)))
        if len(queries.keys):  # they may know observations that stay pending, so undo this pass
            changed = slice(None) if len(state) <= len(index) else index
            initial_state = state[changed].copy()
            lookups = Lookups(
                self._find_indices(queries.keys), queries.known_counts + pending_count
            )
            _replay_observations(state, *observations, lookups, out, len(keys))
            state[changed] = initial_state
        lookups = Lookups(index[pending_count:], known_counts)
        _replay_observations(state, *observations, lookups, out, 0)
        pending = slice(known_counts[-1], None)
        self.pending_ticks, self.pending_keys = all_ticks[pending].copy(), all_keys[pending].copy()
        self.pending_values = all_values[pending].copy()
        return out

    def _find_indices(self, keys: Ints) -> Ints:
        """Return the index of each of `keys` in `self.keys`, or -1."""
        if not len(self.keys):
            return np.full(len(keys), -1)
        indices = self.keys.searchsorted(keys)
        return np.where(self.keys.take(indices, mode="clip") == keys, indices, -1)

    def _add_keys(self, new_keys: Ints, series_count: int) -> None:
        """Give each distinct key of `new_keys`, none of which is stored, an empty state."""
        shape = series_count, self.lag_count + len(self.rates) + 1
        old_state = self.state.reshape(len(self.keys), *shape)
        if not len(new_keys):
            self.state = old_state
            return
        new_keys = np.sort(new_keys)
        keys = np.concatenate([self.keys, new_keys[find_run_offsets(new_keys)[:-1]]])
        keys.sort(kind="stable")
        self.state = np.full((len(keys), *shape), np.nan)
        self.state[keys.searchsorted(self.keys)] = old_state
        self.keys = keys

    def check_shapes(self, shapes: ShapeChecker) -> None:
        shapes.expect_index(self.lag_count - 1, 3)
        shapes.expect(self.rates, self.rates.size)
        shapes.expect(self.pending_ticks, len(self.pending_keys))


@kernel
def _replay_observations(
    state: Floats,
    keys: Ints,
    values: Floats,
    rates: Floats,
    lookups: Lookups,
    out: Floats,
    first_lookup: int,
) -> None:
    """Interleave updates of `state` (keys, series, statistics + 1) with copies of it to `out`.

    `values` has shape (observations, series), and `out` has (series, statistics, lookups). Key -1
    has no state, and so only NaN values.
    """
    series_count, depth = out.shape[:2]
    lag_count, applied_count = depth - len(rates), 0
    for lookup in range(len(lookups.keys)):
        while applied_count < lookups.known_counts[lookup]:
            for series in range(series_count):
                value = values[applied_count, series]
                if np.isnan(value):
                    continue
                entry = state[keys[applied_count], series]
                count = entry[depth] = entry[depth] + 1 if entry[depth] > 0 else 1.0
                for lag in range(lag_count - 1, 0, -1):
                    entry[lag] = entry[lag - 1]
                entry[0] = value
                for k in range(lag_count, depth):
                    mean = entry[k] if count > 1 else value
                    entry[k] = mean + max(rates[k - lag_count], 1 / count) * (value - mean)
            applied_count += 1
        key, point = lookups.keys[lookup], np.uintp(first_lookup + lookup)
        for series in range(series_count):
            for k in range(depth):
                out[series, k, point] = state[key, series, k] if key >= 0 else np.nan
