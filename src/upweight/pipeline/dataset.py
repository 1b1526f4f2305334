"""Validate and sort an input table, and select the rows that a model trains on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import polars as pl

from upweight.base.arrays import (
    Bools,
    Floats,
    Ints,
    argsort_values,
    argsort_within_runs,
    find_run_offsets,
    to_kernel_array,
)
from upweight.base.errors import Arg, DataError, Message, warn
from upweight.base.executor import Client
from upweight.base.parallel import run_pair
from upweight.base.stored import stored
from upweight.data.frames import (
    Frame,
    check_columns_exist,
    check_finite,
    check_not_empty,
    check_row_values,
    get_column_names,
    is_non_string_categorical,
    is_pandas,
    to_float_array,
    to_polars,
)
from upweight.data.label_times import read_arrival_ticks
from upweight.data.leakage import find_leak, format_leak_warning
from upweight.data.parquet_reader import scan_parquet_source, translate_read_errors
from upweight.data.roles import Roles
from upweight.data.target import Target
from upweight.data.time_axis import TimeAxis
from upweight.pipeline.input_ranges import InputRanges
from upweight.pipeline.spec import WorkflowSpec
from upweight.steps.recipe import Recipe, RecipeOutput
lazy from upweight.data.chunks import ChunkedTable

MIN_PARALLEL_ROWS = 100_000  # for a single pass over a table
_FINGERPRINT_POSITIONS = np.linspace(1, 0, 32)  # as fractions of the row count
_EXCLUSION_REASONS = ("no label", "too little history", "zero weight")


@dataclass(frozen=True)
class SortedTable:
    """A table in time order. Checks read `input_frame`, so errors give the user's row indices."""

    input_frame: pl.DataFrame
    frame: pl.DataFrame
    input_indices: Ints | None  # each row's index in `input_frame`; None if that was sorted
    ticks: Floats
    time_axis: TimeAxis
    task: str | None  # as declared, or "classification" for a numeric pandas categorical
    arrivals: Floats | None = None  # under `label_time`, the tick at which each label is known
    _encoded_labels: list[Any] = field(default_factory=list, init=False)  # a target, and its labels

    @classmethod
    def from_frame(
        cls,
        spec: WorkflowSpec,
        data: Frame,
        time_axis: TimeAxis | None = None,
        *,
        roles_only: bool = False,
    ) -> Self:
        """Select, validate and sort the columns that `spec` reads, or only those with a role."""
        spec = replace(spec, features=(), steps=()) if roles_only else spec
        roles, available = spec.roles, get_column_names(data)
        required, selected = _select_columns(spec, available)
        if isinstance(data, pl.LazyFrame):  # the other columns may not fit in memory
            check_columns_exist(available, required)
            with translate_read_errors():
                data = data.drop(set(available) - set(selected)).collect()
        frame = to_polars(
            data, selected, [*roles.key_columns, roles.target], keep_nan=not spec.steps
        )
        check_columns_exist(frame.columns, required)
        if unused := set(frame.columns) - set(selected):
            frame = pl.DataFrame([column for column in frame if column.name not in unused])
        check_not_empty(frame)
        time_axis = time_axis or TimeAxis.from_times(frame[roles.time])
        ticks, _ = run_pair(
            partial(time_axis.to_ticks, frame[roles.time]),
            partial(check_finite, frame),
            frame.height > MIN_PARALLEL_ROWS,
        )
        if roles.label_delay is not None:
            time_axis.parse_duration(roles.label_delay, "label_delay")
        task = spec.declared_task
        if not task and is_pandas(data) and roles.target in data:
            task = "classification" if is_non_string_categorical(data[roles.target]) else None
        arrivals = read_arrival_ticks(frame, ticks, roles, time_axis)
        if (ticks[1:] >= ticks[:-1]).all():
            return cls(frame, frame, None, ticks, time_axis, task, arrivals)
        order = argsort_values(ticks)
        arrivals = None if arrivals is None else arrivals[order]
        return cls(frame, frame[order], order, ticks.take(order), time_axis, task, arrivals)

    def hide_labels(self, target_name: str, max_arrival: float) -> pl.DataFrame:
        """Return `frame`, with nulls for the labels that arrive after the tick `max_arrival`."""
        if self.arrivals is None:
            return self.frame
        is_known = pl.Series(self.arrivals <= max_arrival)
        return self.frame.with_columns(pl.when(is_known).then(target_name).alias(target_name))

    def sort_values(self, values: Floats) -> Floats:
        """Reorder per-row values from input order to time order."""
        return values if self.input_indices is None else values[self.input_indices]

    def encode_labels(self, target: Target) -> Floats:
        """Return the labels in time order. The array is shared by all calls with this `target`."""
        if not (self._encoded_labels and self._encoded_labels[0] is target):
            labels = self.sort_values(target.encode_labels(self.input_frame[target.name]))
            self._encoded_labels[:] = target, labels
        return np.asarray(self._encoded_labels[1])

    def read_case_weights(self, roles: Roles) -> tuple[Floats | None, Floats | None]:
        """Return the importance and frequency weights, each None if it has no column."""
        importance, frequency = (
            self.sort_values(_read_weights(self.input_frame[name], is_frequency))
            if name is not None
            else None
            for name, is_frequency in ((roles.importance, False), (roles.frequency, True))
        )
        return importance, frequency


@stored
@dataclass(frozen=True)
class TrainingRows:
    """The rows that a model trains on, in time order, with the features that the steps built."""

    frame: pl.DataFrame
    ticks: Floats
    y: Floats  # after the target transform, and per unit of exposure
    weight: Floats | None  # importance * frequency * the exposure's weight
    frequency: Floats | None
    exposure: Floats | None = None
    arrivals: Floats | None = None  # as in `SortedTable`
    is_outlier: Bools | None = None  # as in `TrainingBatch`
    fingerprint: pl.DataFrame | None = None  # a copy of some rows, to detect later mutation

    @classmethod
    def from_table(
        cls,
        table: SortedTable,
        features: pl.DataFrame,
        has_history: Bools,
        roles: Roles,
        target: Target,
    ) -> tuple[TrainingRows, dict[str, int]]:
        """Return the usable rows, and the number excluded for each reason."""
        y = table.encode_labels(target)
        weight, frequency = table.read_case_weights(roles)
        if frequency is not None:
            weight = frequency if weight is None else weight * frequency
        exposure = None
        if target.exposure:
            exposure = table.sort_values(target.read_exposure(table.input_frame))
            y, weight = target.convert_to_rates(y, weight, exposure)
        is_labelled = ~np.isnan(y)
        is_complete = is_labelled & has_history
        is_used = is_complete if weight is None else is_complete & (weight > 0)
        counts = [len(y), *(int(np.count_nonzero(m)) for m in (is_labelled, is_complete, is_used))]
        excluded = {key: counts[i] - counts[i + 1] for i, key in enumerate(_EXCLUSION_REASONS)}
        rows = cls(
            features,
            table.ticks,
            np.log(y) if target.is_log else y,
            weight,
            frequency,
            exposure,
            table.arrivals,
        )
        return rows if counts[-1] == len(y) else rows[np.flatnonzero(is_used)], excluded

    @classmethod
    def concatenate(cls, parts: Sequence[TrainingRows]) -> TrainingRows:
        """Concatenate `parts`, keeping the columns that they all have."""
        parts = [part for part in parts if len(part)] or parts[-1:]
        if len(parts) == 1:
            return parts[0]
        names = [n for n in parts[0].frame.columns if all(n in part.frame for part in parts)]
        weight, frequency = map(np.concatenate, zip(*(p.get_weights() for p in parts), strict=True))
        arrivals = [part.arrivals for part in parts if part.arrivals is not None]
        exposures = [part.exposure for part in parts if part.exposure is not None]
        return cls(
            pl.concat([part.frame[names] for part in parts], how="vertical_relaxed"),
            np.concatenate([part.ticks for part in parts]),
            np.concatenate([part.y for part in parts]),
            weight if any(part.weight is not None for part in parts) else None,
            frequency if any(part.frequency is not None for part in parts) else None,
            np.concatenate(exposures) if exposures else None,
            np.concatenate(arrivals) if arrivals else None,
        )

    def __len__(self) -> int:
        return len(self.ticks)

    def __getitem__(self, index: slice | Ints) -> TrainingRows:
        optional = self.weight, self.frequency, self.exposure, self.arrivals
        weight, frequency, exposure, arrivals = (None if a is None else a[index] for a in optional)
        return TrainingRows(
            self.frame[index],
            self.ticks[index],
            self.y[index],
            weight,
            frequency,
            exposure,
            arrivals,
            None if self.is_outlier is None else self.is_outlier[index],
        )

    def get_weights(self) -> tuple[Floats, Floats]:
        """Return `weight` and `frequency` as writable arrays, with ones in place of None."""
        weight, frequency = (
            np.ones(len(self)) if values is None else to_kernel_array(values)
            for values in (self.weight, self.frequency)
        )
        return weight, frequency

    def with_frame(self, frame: pl.DataFrame) -> Self:
        return replace(self, frame=frame)

    def with_fingerprint(self) -> Self:
        """Prepare to retain the rows uncopied, although they may be a view of the user's array."""
        return replace(self, fingerprint=self._sample_rows()) if self.fingerprint is None else self

    def check_unchanged(self) -> None:
        """Raise `DataError` if the rows no longer match their fingerprint."""
        if self.fingerprint is not None and not self.fingerprint.equals(self._sample_rows()):
            raise DataError(
                "The rows of this fit have been overwritten, and it still needs them.",
                "Their frame shares its memory with a NumPy array that was edited later.",
                hint="Fit again, on a frame made from a copy of the array.",
            )

    def _sample_rows(self) -> pl.DataFrame:
        return self.frame[pl.Series((_FINGERPRINT_POSITIONS * (len(self) - 1)).astype(np.uint32))]


EMPTY_ROWS = TrainingRows(pl.DataFrame(), np.empty(0), np.empty(0), None, None)


@dataclass(frozen=True)
class TrainingChunk:
    """One input of the training loop: the training rows of a time range, and its bookkeeping."""

    rows: TrainingRows
    target: Target  # including any classes that this chunk adds
    excluded_counts: dict[str, int]  # by reason
    short_history_keys: pl.DataFrame | None  # the groups in which a row had too little history
    next_recipe: Recipe | None = None  # the recipe after this chunk, if it was computed
    is_compressed: bool = False  # whether `rows` only has the moments of the original rows
    removed_row_count: int = 0  # by compression
    input_ranges: InputRanges | None = None  # only in a fit or an update

    @classmethod
    def from_table(
        cls, recipe: Recipe, target: Target, table: SortedTable, output: RecipeOutput | None = None
    ) -> Self:
        """Select the training rows of `table`. `output` is that of the steps, if already run."""
        output, roles = output or recipe.transform(table.frame), recipe.roles
        rows, excluded_counts = TrainingRows.from_table(
            table, output.frame, output.has_history, roles, target
        )
        keys = find_short_history_keys(roles.group, table, output.has_history)
        return cls(rows, target, excluded_counts, keys)

    def with_input_ranges(self, recipe: Recipe, table: SortedTable) -> Self:
        """Return this chunk with the ranges of the inputs in the labelled rows of `table`."""
        frame, roles = table.frame, recipe.roles
        names = dict.fromkeys([*recipe.input_columns, *filter(None, [roles.exposure])])
        if self.excluded_counts["no label"]:
            frame = frame.filter(~np.isnan(table.encode_labels(self.target)))
        inputs = [name for name in names if name not in (*roles.key_columns, roles.target)]
        return replace(self, input_ranges=InputRanges.from_frame(frame, inputs))


def find_short_history_keys(
    group: Sequence[str], table: SortedTable, has_history: Bools
) -> pl.DataFrame | None:
    """Return the keys of the groups in which a row had too little history, or None."""
    if has_history.all() or not group:
        return None
    return table.frame.select(group).filter(~has_history).unique().sort(group)


def sort_by_group(rows: TrainingRows, group: Ints) -> tuple[TrainingRows, Ints]:
    """Sort the rows of each timestamp by group index, as per-group models require."""
    if not ((group[1:] < group[:-1]) & (rows.ticks[1:] == rows.ticks[:-1])).any():
        return rows, group
    order = argsort_within_runs(find_run_offsets(rows.ticks), group)
    return rows[order], group[order]


def plan_chunks(
    specs: Collection[WorkflowSpec],
    data: Frame,
    chunk_rows: int | None,
    client: Client,
    is_costly: bool = False,
) -> ChunkedTable | None:
    """Return the columns that `specs` read as chunks, or None to process them in memory."""
    is_in_memory = isinstance(data, pl.DataFrame) or is_pandas(data)
    if chunk_rows is None and client is None and is_in_memory:
        return None
    columns, time = list_read_columns(specs, scan_parquet_source(data)), next(iter(specs)).time
    return ChunkedTable.from_source(data, time, columns, chunk_rows, client, is_costly)


def list_read_columns(specs: Collection[WorkflowSpec], data: Frame) -> list[str]:
    """Return the columns that `specs` read, in the order of `data`, then any that it lacks."""
    available = get_column_names(data)
    selected = dict.fromkeys(name for spec in specs for name in _select_columns(spec, available)[1])
    missing = [name for name in selected if name not in available]
    return [name for name in available if name in selected] + missing


def find_leaking_columns(frame: pl.DataFrame, recipe: Recipe) -> tuple[str, ...]:
    """Return the features of `frame` that reconstruct the target."""
    derived = [name for name in recipe.features if name not in recipe.base_features]
    roles = recipe.roles
    return find_leak(
        frame, recipe.features, roles.target, group=roles.group, derived_features=derived
    )


def warn_of_leakage(columns: tuple[str, ...], recipe: Recipe) -> tuple[str, ...]:
    """Warn if there are any leaking `columns`, and return them."""
    if columns:
        warn(format_leak_warning(columns, recipe.roles.target))
    return columns


def check_leakage(frame: pl.DataFrame, recipe: Recipe) -> tuple[str, ...]:
    """Return the features of `frame` that reconstruct the target, and warn if there are any."""
    return warn_of_leakage(find_leaking_columns(frame, recipe), recipe)


def _select_columns(spec: WorkflowSpec, available: list[str]) -> tuple[list[str], list[str]]:
    """Return the columns that `spec` requires, and those that it reads given `available`."""
    roles = spec.roles
    required = [*roles.key_columns, roles.target, *roles.weight_columns, *(spec.features or ())]
    step_inputs = [name for step in spec.steps for name in step.names if name in available]
    return required, [*required, *(available if spec.features is None else step_inputs)]


def _read_weights(column: pl.Series, is_frequency: bool) -> Floats:
    values = to_float_array(column)
    check_row_values(column, np.isnan(values), "missing", "Give them a weight; 0 excludes a row.")
    check_row_values(column, values < 0, "negative", "Weights must be zero or more.")
    if is_frequency:
        hint = Message(t"Frequency weights count rows. For other weights, use {Arg('importance')}.")
        check_row_values(column, values % 1 != 0, "not a whole number", hint)
    return values
