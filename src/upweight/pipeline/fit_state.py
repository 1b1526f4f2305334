"""Everything that a fit consists of."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from upweight.base.arrays import Floats
from upweight.base.stored import private_rows
from upweight.pipeline.input_ranges import InputRanges, create_empty_ranges
from upweight.pipeline.learner import Learner
from upweight.pipeline.spec import WorkflowSpec
from upweight.steps.recipe import Recipe
lazy from upweight.pipeline.exact_fit import WeightedRows
lazy from upweight.pipeline.open_rows import OpenRows


@dataclass(frozen=True, eq=False, repr=False)
class FitState:
    """A learner with its recipe and bookkeeping. Only the training loop changes the learner."""

    workflow: WorkflowSpec
    recipe: Recipe
    learner: Learner
    time_dtype: pl.DataType
    last_label_ticks: Floats = field(default_factory=lambda: np.empty(0))  # by group index
    training_row_count: int = 0
    excluded_counts: dict[str, int] = field(default_factory=dict)  # by reason
    leaking_columns: tuple[str, ...] = ()
    short_history_groups: list[str] = field(default_factory=list)  # with no training row yet
    last_arrival_ticks: Floats = field(default_factory=lambda: np.empty(0))  # under `label_time`
    max_lateness: float = 0.0  # see `Watermark`
    input_ranges: InputRanges | None = field(default_factory=create_empty_ranges)  # not in format 1
    open_rows: OpenRows | None = field(default=None, metadata=private_rows())
    # For exact standard errors: the rows of an in-memory fit with an explicit decay.
    weighted_rows: WeightedRows | None = field(default=None, metadata={"saved": False})
