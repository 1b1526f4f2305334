"""Train-test splits without leakage: by time, or by whole groups.

Each function holds out different rows.

- **`by_time(data, time, at=...)` or `test=0.25`**: Rows from `at` on, or that share of the distinct
  times. With `label_delay=`, rows whose labels would not have arrived are on neither side.
  `uw.evaluate` holds such labels back by itself, so leave it out there.
- **`by_group(data, group, test=0.25, seed=0)` or `test=[...]`**: Whole groups. The draw does not
  depend on row order.
- **`group_folds(data, group, folds=5, seed=0)`**: Every group once, as a list of splits.

A split unpacks as `train, test`, in the kind of frame that came in, and has their positions in
`train_rows` and `test_rows`. Held-out groups test new subjects over the same period. They do not
test the future; a backtest does.

`WalkForward` is the backtest's split as a scikit-learn `cv`. It takes each row's time, so rows need
not be sorted and no time is on both sides. Its arguments are `start`, `label_delay`, and either
`every` or `folds`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.errors import (
    Arg,
    DataError,
    ParameterError,
    PerInterface,
    format_count,
    format_list,
    format_value,
)
from upweight.data.durations import Duration
from upweight.data.frames import (
    Frame,
    check_columns_exist,
    check_not_empty,
    is_pandas,
    to_polars,
    to_series,
)
from upweight.data.roles import GroupIndex, check_literal_names, normalize_column_names
from upweight.data.time_axis import TimeAxis
from upweight.evaluation.walk_forward.origins import compute_label_cutoffs, find_latest_origins
from upweight.steps.base import validate_count

__all__ = ["Split", "WalkForward", "by_group", "by_time", "group_folds"]

_TEST = PerInterface(python="test", cli="--hold-out")


@dataclass(frozen=True, repr=False, eq=False)
class Split:
    """Row indices into shared data. It unpacks as `train, test`, each in the data's own order."""

    data: Frame
    train_rows: Ints
    test_rows: Ints

    @property
    def train(self) -> Frame:
        return self._select_rows(self.train_rows)

    @property
    def test(self) -> Frame:
        return self._select_rows(self.test_rows)

    def _select_rows(self, row_indices: Ints) -> Frame:
        is_contiguous = (
            len(row_indices) and row_indices[-1] - row_indices[0] == len(row_indices) - 1
        )
        rows = slice(row_indices[0], row_indices[-1] + 1) if is_contiguous else row_indices
        return self.data.iloc[rows] if is_pandas(self.data) else self.data[rows]

    def __iter__(self) -> Iterator[Frame]:
        return iter((self.train, self.test))

    def __repr__(self) -> str:
        sizes = len(self.train_rows), len(self.test_rows), len(self.data)
        return "<Split: {:,} train, {:,} test, of {:,} rows>".format(*sizes)


def by_time(
    data: Frame,
    time: str,
    *,
    at: Any = None,
    test: float | None = None,
    label_delay: Duration | None = None,
) -> Split:
    """Split a table at a time. No timestamp is on both sides.

    Parameters
    ----------
    data : polars or pandas frame
    time : str
        The time column.
    at : time, optional
        The first time of the test rows.
    test : float, default 0.25
        The fraction of the distinct timestamps to test on, if `at` is not given.
    label_delay : duration, optional
        Rows whose labels would not have arrived by the first test time are on neither side.
        `uw.evaluate` does not need this: it excludes them itself.

    Returns
    -------
    Split

    Raises
    ------
    ParameterError
        If both `at` and `test` are given, or one side would be empty.

    Examples
    --------
    >>> by_time(pl.DataFrame({"t": [1, 1, 1, 2, 3, 3]}), "t", at=3)
    <Split: 4 train, 2 test, of 6 rows>
    """
    data, rows = _read_columns(data, [time])
    time_axis = TimeAxis.from_times(rows[time])
    ticks = time_axis.to_ticks(rows[time])
    if at is not None and test is not None:
        raise ParameterError(
            t"{Arg('at', at)} and {Arg('test', test)} conflict.", hint="Remove one."
        )
    if at is None:
        unique_times = np.unique(ticks)
        origin = unique_times[
            -_count_test_items(0.25 if test is None else test, len(unique_times), "time")
        ]
    else:
        origin = time_axis.parse_tick(at, "at")
    is_train = ticks < origin
    if label_delay is not None:
        is_train = ticks <= _compute_label_cutoffs(
            time_axis, rows[time], np.array([origin]), label_delay
        )
    if not is_train.any() or ticks.max() < origin:
        raise ParameterError(
            f"That split leaves no rows to {'test' if is_train.any() else 'train'} on.",
            f"{format_value(time)} runs from {rows[time].min()!s} to {rows[time].max()!s}.",
            hint=t"Pass {Arg('at')} between them, late enough for some labels to have arrived.",
        )
    return Split(data, np.flatnonzero(is_train), np.flatnonzero(ticks >= origin))


def by_group(data: Frame, group: str | Sequence[str], *, test: Any = 0.25, seed: int = 0) -> Split:
    """Hold out whole groups. The random draw does not depend on row order.

    Parameters
    ----------
    data : polars or pandas frame
    group : str or list of str
        The group columns.
    test : float or list
        A fraction of the groups to draw, or their keys (tuples, for several columns).
    seed : int

    Returns
    -------
    Split

    Raises
    ------
    ParameterError
        If `test` names an unknown group, or one side would be empty.

    Examples
    --------
    >>> by_group(pl.DataFrame({"store": list("aabbbc")}), "store", test=["b"])
    <Split: 3 train, 3 test, of 6 rows>
    """
    data, groups, group_indices = _index_groups(data, group)
    if isinstance(test, Real):
        test_groups = _draw_permutation(len(groups), seed)[
            : _count_test_items(test, len(groups), "group")
        ]
    else:
        test_groups = _look_up_groups(groups, [test] if isinstance(test, str) else list(test))
    return _create_split(data, np.isin(np.arange(len(groups)), test_groups)[group_indices])


def group_folds(
    data: Frame, group: str | Sequence[str], *, folds: int = 5, seed: int = 0
) -> list[Split]:
    """Return splits that hold out every group once. Fold sizes differ by at most one group.

    Parameters
    ----------
    data : polars or pandas frame
    group : str or list of str
        The group columns.
    folds : int
    seed : int

    Returns
    -------
    list of Split

    Raises
    ------
    ParameterError
        If `folds` is under 2, or above the number of groups.

    Examples
    --------
    >>> group_folds(pl.DataFrame({"store": list("aabbcc")}), "store", folds=3)[0]
    <Split: 4 train, 2 test, of 6 rows>
    """
    data, groups, group_indices = _index_groups(data, group)
    validate_count("folds", folds)
    if not 2 <= folds <= len(groups):
        raise ParameterError(
            t"{Arg('folds', folds)} is invalid for {format_count(len(groups), 'group')}.",
            hint="Ask for at least two folds, and no more than there are groups.",
        )
    fold = (_draw_permutation(len(groups), seed) % folds)[group_indices]
    return [_create_split(data, fold == k) for k in range(folds)]


class WalkForward:
    """The walk-forward split, for scikit-learn's `cv=`.

    Each fold trains on the labels known at its origin, and tests on the rows up to the next.

    Parameters
    ----------
    times : array-like
        The time of each row of X.
    start : time, optional
        The first origin. By default, the median timestamp.
    every : duration, optional
        Origins are `start + k * every`.
    folds : int
        Without `every`, the number of folds among the timestamps from `start` on.
    label_delay : duration, optional
        How late labels arrive. Omitting a real delay leaks future labels.

    Raises
    ------
    ParameterError
        If `start` leaves no rows to train or test on.

    Examples
    --------
    >>> for train, test in WalkForward([1, 1, 2, 3, 4, 4], start=3, every=1).split():
    ...     print(train, test)
    [0 1 2] [3]
    [0 1 2 3] [4 5]
    """

    def __init__(
        self,
        times: Any,
        *,
        start: Any = None,
        every: Duration | None = None,
        folds: int = 5,
        label_delay: Duration | None = None,
    ) -> None:
        validate_count("folds", folds)
        column = to_series(times, "times")
        check_not_empty(column.to_frame())
        time_axis = TimeAxis.from_times(column)
        self._ticks = time_axis.to_ticks(column)
        self._origins = _compute_origins(time_axis, column, start, every, folds)
        self._label_cutoffs = _compute_label_cutoffs(time_axis, column, self._origins, label_delay)
        if not (len(self._origins) and np.isfinite(self._label_cutoffs[0])):
            raise ParameterError(
                f"That start leaves no rows to {'train' if len(self._origins) else 'test'} on.",
                f"The times run from {column.min()!s} to {column.max()!s}.",
                hint=t"Pass {Arg('start')} between them, late enough for some labels to have "
                t"arrived.",
            )

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return len(self._origins)

    def split(
        self, X: Any = None, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[Ints, Ints]]:
        """Yield the indices of each fold's training rows and test rows."""
        if X is not None and (size := np.shape(X)[0]) != len(self._ticks):
            raise DataError(
                f"X has {format_count(size, 'row')}, but there are "
                f"{format_count(len(self._ticks), 'time')}.",
                hint="Make the WalkForward from the times of exactly these rows.",
            )
        ticks, ends = self._ticks, [*self._origins[1:], np.inf]
        for label_cutoff, origin, end in zip(self._label_cutoffs, self._origins, ends, strict=True):
            yield (
                np.flatnonzero(ticks <= label_cutoff),
                np.flatnonzero((ticks >= origin) & (ticks < end)),
            )

    def __repr__(self) -> str:
        folds, rows = (
            format_count(len(self._origins), "fold"),
            format_count(len(self._ticks), "row"),
        )
        return f"<WalkForward: {folds} over {rows}>"


def _compute_origins(
    time_axis: TimeAxis, times: pl.Series, start: Any, every: Duration | None, folds: int
) -> Floats:
    """Return the ticks of the origins that have rows to test."""
    unique_times = times.unique().sort()
    first_origin = (
        unique_times.slice(len(unique_times) // 2, 1)
        if start is None
        else time_axis.parse_time(start, "start")
    )
    ticks = time_axis.to_ticks(unique_times)
    if not len(test_ticks := ticks[ticks >= time_axis.to_ticks(first_origin)]):
        return test_ticks
    if every is None:
        return np.array(
            [
                fold_ticks[0]
                for fold_ticks in np.array_split(test_ticks, min(folds, len(test_ticks)))
            ]
        )
    return np.unique(find_latest_origins(test_ticks, first_origin, every, time_axis))


def _compute_label_cutoffs(
    time_axis: TimeAxis, times: pl.Series, origins: Floats, label_delay: Duration | None
) -> Floats:
    if label_delay is not None:
        time_axis.parse_duration(label_delay, "label_delay", allow_zero=True)
    unique_times = times.unique().sort()
    return compute_label_cutoffs(
        unique_times, time_axis.to_ticks(unique_times), origins, time_axis, label_delay
    )


def _read_columns(data: Frame, names: Sequence[str]) -> tuple[Frame, pl.DataFrame]:
    """Return the frame that the splits share, and its columns `names`."""
    rows = to_polars(data, names)
    check_columns_exist(rows.columns, names)
    check_literal_names(names)
    check_not_empty(rows)
    return data if is_pandas(data) else rows, rows


def _index_groups(data: Frame, group: str | Sequence[str]) -> tuple[Frame, GroupIndex, Ints]:
    if not (names := normalize_column_names(group, "group")):
        raise ParameterError(
            t"{Arg('group', group)} names no column.", hint="Name the column of subjects or series."
        )
    data, rows = _read_columns(data, names)
    groups = GroupIndex.from_frame(rows, names)
    return data, groups, groups.get_indices(rows)


def _count_test_items(fraction: Any, item_count: int, noun: str) -> int:
    """Round a fraction of the timestamps or groups, leaving at least one on each side."""
    if not (isinstance(fraction, Real) and 0 < float(fraction) < 1):
        raise ParameterError(
            t"{Arg('test', fraction)} is not a fraction between 0 and 1.",
            hint="For example 0.25." + (" To name groups, pass a list." if noun == "group" else ""),
        )
    if item_count < 2:
        raise DataError(f"There is only one {noun}, so it cannot be split.", hint="Add more rows.")
    return min(max(int(float(fraction) * item_count + 0.5), 1), item_count - 1)


def _draw_permutation(size: int, seed: int) -> Ints:
    if not (isinstance(seed, int | np.integer) and seed >= 0):
        raise ParameterError(
            parameter="seed", value=seed, expected="a non-negative integer", hint="For example 0."
        )
    return np.random.default_rng(seed).permutation(size)


def _look_up_groups(groups: GroupIndex, requested_keys: list[Any]) -> Ints:
    keys = groups.keys.rows() if groups.keys.width > 1 else groups.keys.to_series().to_list()
    group_indices = {key: index for index, key in enumerate(keys)}
    # A pandas category arrives as text, whatever its levels were.
    group_indices |= {str(key): index for key, index in group_indices.items()}
    indices = [
        group_indices.get(tuple(k) if isinstance(k, list) else k, group_indices.get(str(k)))
        for k in requested_keys
    ]
    if unknown_keys := [
        key for key, index in zip(requested_keys, indices, strict=True) if index is None
    ]:
        raise ParameterError(
            t"{_TEST} names groups that are not in {format_list(groups.keys.columns)}: "
            t"{format_list(unknown_keys)}.",
            f"The groups are {format_list(keys)}.",
        )
    if not 0 < len(set(indices)) < len(keys):
        raise ParameterError(
            t"{_TEST} names {'every' if indices else 'no'} group.",
            hint="Leave at least one on each side.",
        )
    return np.array(indices)


def _create_split(data: Frame, is_test: Bools) -> Split:
    return Split(data, np.flatnonzero(~is_test), np.flatnonzero(is_test))
