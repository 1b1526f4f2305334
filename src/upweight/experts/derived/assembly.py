"""Assemble the experts of the structure stage, and of its baselines, from `Components`."""

from typing import NamedTuple

import numpy as np

from upweight.base.arrays import Floats, Ints
from upweight.base.buffers import allocate_reusable
from upweight.ensemble.expert_set import ExpertInfo
from upweight.experts.derived.learner import Components
from upweight.experts.derived.levels import HALF_LIVES
from upweight.families.base import Values

EXPERTS = (
    ExpertInfo("uncorrected", np.inf, is_baseline=True),
    ExpertInfo("corrected by calendar and curves", np.inf),
    ExpertInfo("autoregressive", np.inf),
    ExpertInfo("autoregressive, recent fit", np.inf),
    ExpertInfo("autoregressive, no drift", np.inf),
    ExpertInfo("calendar and curves", np.inf),
    ExpertInfo("calendar, curves and past trend", np.inf),
    ExpertInfo("calendar, curves and trend", np.inf),
    *(ExpertInfo("calendar, curves and level", half_life) for half_life in HALF_LIVES),
    *(ExpertInfo("calendar, curves, trend and level", half_life) for half_life in HALF_LIVES),
)
_STATIONARY_EXPERT, _FROZEN_EXPERT, _TREND_EXPERT, _FIRST_LEVEL_EXPERT = 5, 6, 7, 8
_FIRST_TREND_LEVEL_EXPERT = _FIRST_LEVEL_EXPERT + len(HALF_LIVES)
_DRIFT_EXPERTS = 1, 7, 8, 9, 10, 13, 14
# By expert: the index of the level mean, or the `AutoregressiveRegression` output, that it reads.
LEVEL_MEANS = frozendict({k: k % len(HALF_LIVES) for k in range(_FIRST_LEVEL_EXPERT, len(EXPERTS))})
REGRESSION_OUTPUTS, HOLIDAY_OUTPUT = frozendict({2: 0, 3: 1, 4: 3}), 4


class ExpertTerms(NamedTuple):
    """The terms of `EXPERTS` on the link scale: arrays of points, or vectors in a kernel."""

    base: Values
    undecayed: Values
    trending: Values  # the static prediction
    stationary: Values  # that without a trend
    frozen: Values  # that with the trend as of the latest residual
    has_trend: Values  # 1 where `trending` is not `stationary`, else 0
    offset: Values  # from `compute_offset`
    latest: Values  # the residual
    correlation: Values  # at the age of `latest`
    validity: Values  # as in `Components`


def compute_offset(holiday_effect: Values, latest: Values, correlation: Values) -> Values:
    """Return the expected residual. A persistent `latest` already holds the `holiday_effect`."""
    return (1 - correlation * correlation * correlation) * holiday_effect + correlation * latest


def compute_expert(expert: int, terms: ExpertTerms, own: Values) -> Values:
    """Return the linear predictor of `EXPERTS[expert]`, other than the first. Kernels call it too.

    `own` is the value that `LEVEL_MEANS` or `REGRESSION_OUTPUTS` selects, if any. Each expert from
    2 on moves towards the latest residual, so that all agree while errors are persistent.
    """
    base, undecayed, trending, stationary, frozen, has_trend, offset, latest, correlation, _ = terms
    if expert == 1:
        return base + (stationary - undecayed)
    is_trending = expert == _TREND_EXPERT or expert >= _FIRST_TREND_LEVEL_EXPERT
    values = (trending if is_trending else frozen) + offset
    if expert >= _FIRST_LEVEL_EXPERT:
        return values + (1 - correlation) * own
    if expert == _STATIONARY_EXPERT:
        return values + (1 - correlation) * (stationary - frozen)
    if expert > _STATIONARY_EXPERT:
        return values
    fallback = stationary + correlation * latest if expert == 4 else values
    regression = fallback + terms.validity * (base + own - fallback)
    return regression + has_trend * (values - regression) if expert == 4 else regression


class ExpertPredictions(NamedTuple):
    """Linear predictors of shape (experts, points)."""

    model: Floats  # as in `EXPERTS`, for each (lead bucket, row) and then each query
    # For the baselines of `StructureAggregators`, per row at lead bucket 0 and then per query:
    derived: Floats
    errors: Floats
    drift: Floats


def assemble_experts(
    components: Components,
    row_cell: Ints,
    bucket_count: int,
    undecayed: Floats,
    base: Floats,
) -> ExpertPredictions:
    """Add the components of each row's cell to the base model's linear predictors for that row.

    `undecayed` and `base` have one value per (lead bucket, row), and then one per query.
    """
    row_count, cell_count = len(row_cell), int(row_cell.max(initial=-1)) + 1
    point: Ints | slice = slice(None)
    shortest = cell = point_cell = point  # without rows, each component has one value per query
    if row_count:
        query = np.arange(len(base) - bucket_count * row_count)
        bucket_cell = np.arange(bucket_count)[:, None] * cell_count + row_cell
        point = np.append(bucket_cell, bucket_count * cell_count + query)
        point_cell = np.append(np.tile(row_cell, bucket_count), cell_count + query)
        # The points that have autoregressive components, and the index of those.
        shortest = np.append(np.arange(row_count), bucket_count * row_count + query)
        cell = np.append(row_cell, cell_count + query)

    trending, stationary = undecayed + components.static[:, point]
    means, latest = components.levels.means[:, point], components.levels.latest[point]
    holiday_effect = components.autoregressive[HOLIDAY_OUTPUT, point_cell]
    correlation = components.autocorrelation[point]
    terms = ExpertTerms(
        base,
        undecayed,
        trending,
        stationary,
        trending - components.extrapolation[point],
        trending != stationary,
        compute_offset(holiday_effect, latest, correlation),
        latest,
        correlation,
        0.0,
    )
    model = allocate_reusable(len(EXPERTS), len(base))
    model[0] = base
    for expert in 1, *range(_STATIONARY_EXPERT, len(EXPERTS)):
        model[expert] = compute_expert(expert, terms, means[LEVEL_MEANS.get(expert, 0)])
    model[2:_STATIONARY_EXPERT] = model[_FROZEN_EXPERT]  # longer leads have no autoregression

    terms = ExpertTerms._make([*(each[shortest] for each in terms[:-1]), components.validity[cell]])
    regressions, means = components.autoregressive[:, cell], means[:, shortest]
    for expert, output in REGRESSION_OUTPUTS.items():
        model[expert, shortest] = compute_expert(expert, terms, regressions[output])
    # The baselines are variants of the experts, without the trend or without the latest residual.
    stationary_terms = terms._replace(has_trend=0.0)
    independent = stationary_terms._replace(offset=holiday_effect[shortest], correlation=0.0)
    derived = [terms.stationary, compute_expert(4, independent, regressions[2])]
    with_error = terms.stationary + terms.correlation * terms.latest
    errors = [with_error, compute_expert(4, stationary_terms, regressions[3])]
    drift = [compute_expert(k, independent, means[LEVEL_MEANS.get(k, 0)]) for k in _DRIFT_EXPERTS]
    return ExpertPredictions(model, np.array(derived), np.array(errors), np.array(drift))
