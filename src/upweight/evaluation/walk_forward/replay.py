"""Outputs that a second pass computes on demand, so that a backtest need keep no fits."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from upweight.base.arrays import Ints, find_run_offsets
from upweight.base.errors import Arg, DataError, UpweightWarning
from upweight.data.frames import concat_columns
from upweight.evaluation.walk_forward.base import BacktestChunk
from upweight.evaluation.walk_forward.label_queue import ReleasedRows
from upweight.evaluation.walk_forward.records import ModelRun
from upweight.evaluation.walk_forward.runner import WalkForwardRunner
from upweight.online.expert_losses import HalfLifeLosses
from upweight.pipeline.coefficients import TermMap, build_term_table, estimate_from_moments
from upweight.pipeline.predictions import QueryRows
from upweight.workflow.workflow import Workflow

_HALF_LIFE_PATH_ORIGINS = 400


class _Paths(NamedTuple):
    coefficients: pl.DataFrame
    half_lives: pl.DataFrame


@dataclass(frozen=True)
class BacktestReplay:
    """Repeats the backtest of `workflow`, or of a variant of it, over the same chunks."""

    workflow: Workflow
    iterate_chunks: Callable[[], Iterable[BacktestChunk]]
    compute_losses: Callable[[Workflow], HalfLifeLosses | None]
    _cache: dict[int | None, _Paths] = field(default_factory=dict)

    def attach_to_run(self, run: ModelRun, losses: HalfLifeLosses | None) -> ModelRun:
        """Return `run` with its on-demand outputs. `losses` are those of the first pass."""
        if self.workflow.model not in ("linear", "blend"):
            return run
        is_adaptive = self.workflow.decay == "auto"
        return replace(
            run,
            get_expert_losses=(lambda: losses) if is_adaptive else self._compute_grid_losses,
            get_coefficients=self.get_coefficients,
            get_half_life_path=self.get_half_life_path if is_adaptive else None,
        )

    def get_coefficients(self, max_origins: int | None = None) -> pl.DataFrame:
        """Return those of each origin's predicted groups, or of all groups at `max_origins`."""
        return self._get_paths(max_origins).coefficients

    def get_half_life_path(self) -> pl.DataFrame:
        return self._get_paths(_HALF_LIFE_PATH_ORIGINS).half_lives

    def _compute_grid_losses(self) -> HalfLifeLosses | None:
        with warnings.catch_warnings(action="ignore", category=UpweightWarning):
            return self.compute_losses(replace(self.workflow, decay="auto", model="linear"))

    def _get_paths(self, max_origins: int | None) -> _Paths:
        if max_origins not in self._cache:
            if not (parts := list(self._iterate_paths(max_origins))):
                raise DataError(
                    "No predicted row's group had a label yet, so each got the pooled fit.",
                    hint=t"For that fit's coefficients, backtest with {Arg('per_group', False)}.",
                )
            coefficients = pl.concat((part.coefficients for part in parts), how="diagonal")
            half_lives = pl.concat(part.half_lives for part in parts)
            # An origin whose rows span two chunks was described in both.
            self._cache[max_origins] = _Paths(
                coefficients.unique(coefficients.columns[:-3], keep="first", maintain_order=True),
                half_lives.unique(self.workflow.time, keep="first", maintain_order=True),
            )
        return self._cache[max_origins]

    def _iterate_paths(self, max_origins: int | None) -> Iterator[_Paths]:
        workflow, runner, first_column_count = replace(self.workflow, model="linear"), None, None
        for chunk in self.iterate_chunks():
            runner = runner or WalkForwardRunner.from_first_chunk(
                workflow, chunk, standard_errors=True, lead_bucket_count=1
            )
            released, _ = runner.release_rows(chunk.training, chunk.origins)
            learner, time_axis, features = (
                runner.learner,
                chunk.recipe.time_axis,
                chunk.recipe.features,
            )
            origin, group = _select_cells(runner, chunk, released, max_origins)
            times = chunk.origins.get_times(time_axis, chunk.table.frame[workflow.time].dtype)
            keys = times.to_frame()[origin]
            keys = keys.hstack(learner.groups.keys[group]) if workflow.per_group else keys
            nulls = pl.DataFrame(
                [pl.repeat(None, len(group), eager=True).alias(n) for n in features]
            )
            known_counts, lead = released.known_counts[origin], np.zeros(len(group))
            queries = QueryRows(nulls, group, known_counts, lead, include_terms=True)
            for result in runner.process_queries(released, queries):
                if (batch_keys := keys[result.query_slice]).is_empty():
                    continue
                learner = runner.trained_learner
                if first_column_count is None:
                    first_column_count = result.first_query_column_count
                term_map = TermMap.from_encoder(
                    learner.encoder, features, result.affine_maps, first_column_count
                )
                parts = [estimate_from_moments(terms, term_map) for terms in result.output.terms]
                term_keys, names, terms = build_term_table(
                    batch_keys, chunk.target, term_map, parts
                )
                columns = {
                    "estimate": terms.values,
                    "std_error": terms.std_errors,
                    "degrees": terms.degrees_of_freedom,
                }
                ticks = result.output.terms[0].half_life * learner.timeline.sampling_interval
                half_lives = time_axis.to_durations(ticks, "half_life").to_frame()
                yield _Paths(
                    concat_columns(
                        term_keys, names.hstack(pl.DataFrame(columns, nan_to_null=True))
                    ),
                    concat_columns(batch_keys.select(workflow.time), half_lives),
                )


def _select_cells(
    runner: WalkForwardRunner, chunk: BacktestChunk, released: ReleasedRows, max_origins: int | None
) -> tuple[Ints, Ints]:
    """Return the origin and group indices to describe, sorted by origin and then group key."""
    origins, groups = chunk.origins, runner.learner.groups
    origin = np.arange(len(origins.ticks))
    origin_by_row = origins.broadcast_to_rows(origin)
    if max_origins is not None:
        starts = find_run_offsets(chunk.table.ticks[origins.first_row :])[:-1]
        times = np.rint(np.linspace(origins.total_time_count - 1, 0, max_origins)).astype(np.int64)
        times -= origins.previous_time_count
        origin = np.unique(origin_by_row[starts[times[(times >= 0) & (times < len(starts))]]])
    if not runner.workflow.per_group:
        return origin, np.zeros_like(origin)
    key_order = groups.get_indices(groups.keys.sort(runner.workflow.roles.group))
    if max_origins is None:
        group = groups.get_indices(chunk.queries.frame[origins.first_row :])
        cells = origin_by_row * len(groups) + np.append(np.argsort(key_order), 0)[group]
        origin, key_rank = np.divmod(np.unique(cells[group >= 0]), len(groups))
        group = key_order[key_rank]
    else:
        origin, group = origin.repeat(len(groups)), np.tile(key_order, len(origin))
    is_known = group <= released.latest_groups[origin]
    return origin[is_known], group[is_known]
