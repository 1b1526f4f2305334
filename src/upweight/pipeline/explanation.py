"""Split predictions into additive terms, by querying the model as a black box.

`upweight explain` computes them for a saved fit or forecaster.

| Target | A row's contributions sum to |
| --- | --- |
| A number, or a forecast | The prediction |
| Poisson, gamma, Tweedie, or `target_transform="log"` | Its logarithm |
| Two classes | The log odds of the class in `class` |
| More classes | For each class, its log probability less the mean over classes |

The terms are:

- **A feature**: The effect of its distance from a typical value: the training mean, or a 0/1
  feature's more frequent value. A category is compared with the average level.
- **`(Intercept)`**: The base model's prediction for typical features, at the row's lead.
- **`(group)`**: What the group's own level adds.
- **`(calendar)`, `(recent errors)`**: What the calendar and autoregressive experts add.
- **`(trees)`**: What a blend's trees add for typical features.
- **`(exposure)`**: The logarithm of the exposure.
- **`(recent level)`, `(trend and season)`**: In a forecast: the mean of the last cycle, and the
  rest of the forecast for the series' recent feature means.

With `f` the link of the prediction and `r` the row with typical features, the features get the
Shapley values of `f(x) - f(r)`. They are averaged over pairs of opposite orderings: one pair for a
linear model, two for a forecast, and eight for trees and estimators. The sum is exact, and so is
the split unless three features interact. Under an explicit decay, a linear term is `slope*(x-r)`.
With `p` features, each pair costs `2(p + 1)` predictions per row, except where a linear model's
slopes already add up to the prediction. Contributions describe the model,
not causes: correlated features can have large ones that cancel.

A learned decay forgets less at longer leads. `fit.coefficients(lead="30d")` gives the linear
coefficients there, and `fit.summary()["lead"]` is the lead that the summary and the default
coefficients describe. Coefficients leave out the other experts, so only contributions add up to the
prediction.
"""

from dataclasses import dataclass, replace

import numpy as np

from upweight.base.arrays import Bools, Floats, Ints
from upweight.base.buffers import allocate_reusable
from upweight.data.categories import UNSEEN_CODE
from upweight.data.reference_rows import (
    build_reference_rows,
    list_feature_names,
    map_columns_to_features,
)
from upweight.ensemble.stacking import StackedModel
from upweight.families.vectorized import compute_link
from upweight.models.structured import StructuredModel
from upweight.numerics.shapley import compute_shapley_values
from upweight.online.base import Ablation, OnlineModel, QueryBatch, TrainingBatch
from upweight.online.timeline import LEAD_BUCKET_COUNT
from upweight.pipeline.coefficients import INTERCEPT
from upweight.pipeline.fit_state import FitState
lazy from upweight.models.blend import BlendModel
lazy from upweight.models.boosting.model import BoostedBlend
lazy from upweight.models.multiclass import MulticlassModel
lazy from upweight.models.random_effects import RandomEffectsModel

GROUP, CALENDAR, RECENT_ERRORS = "(group)", "(calendar)", "(recent errors)"
TREES, EXPOSURE = "(trees)", "(exposure)"
_NONLINEAR_PAIR_COUNT = 8  # of orderings, for trees and estimators
_MIN_PROBABILITY = 1e-300
_STEP_FRACTION, _STEP_SAMPLE_SIZE = 1 / 16, 64  # of the median distance from the typical value
_SUM_TOLERANCE = 1e-12  # relative


@dataclass(frozen=True)
class Explainer:
    """Splits the predictions of `queries`."""

    fit: FitState
    batch: TrainingBatch  # has no rows
    queries: QueryBatch

    def compute_terms(self) -> dict[str, Floats]:
        """Return each term's contributions, of shape (rows, outputs)."""
        names = list_feature_names(self.fit.learner.encoder)
        count = 1 if self.fit.workflow.model in ("linear", "convex") else _NONLINEAR_PAIR_COUNT
        terms: dict[str, Floats] = {}
        for index in range(count):
            reference = self._build_reference(index, count)
            reference_values, parts = self._split_stages(reference)
            if names and count == 1:
                parts += zip(names, self._split_linear(reference, reference_values), strict=True)
            elif names:
                parts += zip(names, self._split_features(reference, index), strict=True)
            for name, values in parts:
                terms[name] = terms[name] + values if name in terms else values
        return terms if count == 1 else {name: values / count for name, values in terms.items()}

    def _build_reference(self, index: int, count: int) -> QueryBatch:
        """Give a category its average effect, or for trees one level per stratum of its rows."""
        encoder, queries = self.fit.learner.encoder, self.queries
        x, codes = build_reference_rows(encoder, queries.x), []
        for position, feature in enumerate(encoder.categorical_features):
            code = UNSEEN_CODE
            if count > 1 and not feature.is_sparse:
                fractions = feature.category_counts.cumsum() / feature.category_counts.sum()
                stratum = np.random.default_rng(position).permutation(count)[index]
                code = int(np.searchsorted(fractions, (stratum + 0.5) / count))
                x[:, feature.column_indices] = 0
                if code and not feature.opponent:
                    x[:, feature.column_indices[code - 1]] = 1
            codes += [np.full(len(queries), code)] * len(feature.input_names)
        return replace(queries, x=x, codes=codes)

    def _split_linear(self, reference: QueryBatch, reference_values: Floats) -> Floats:
        """As `_split_features`, but from slopes in the rows where they add up to the prediction."""
        queries, encoder = self.queries, self.fit.learner.encoder
        numeric_count, values = len(encoder.numeric_features), self._predict_link(queries)
        effects = np.empty((len(list_feature_names(encoder)), *values.shape))
        distances = (queries.x[:, :numeric_count] - reference.x[:, :numeric_count]).T
        slopes = self._measure_slopes(reference, distances)
        np.multiply(slopes, distances[..., None], out=effects[:numeric_count])
        code_features = self._map_codes_to_features()
        for index, feature in enumerate(encoder.categorical_features, numeric_count):
            x, columns = reference.x.copy("F"), feature.column_indices
            x[:, columns] = queries.x[:, columns]
            pairs = zip(code_features, queries.codes, reference.codes, strict=True)
            codes = [actual if k == index else typical for k, actual, typical in pairs]
            effects[index] = self._predict_link(replace(queries, x=x, codes=codes))
            effects[index] -= reference_values
        errors = np.abs(effects.sum(axis=0) + reference_values - values)
        is_exact = errors <= _SUM_TOLERANCE * (np.abs(values) + np.abs(reference_values))
        if len(rows := np.flatnonzero(~is_exact.all(axis=1))):
            subset = replace(self, queries=_select_rows(queries, rows))
            effects[:, rows] = subset._split_features(_select_rows(reference, rows), 0)
        return effects

    def _measure_slopes(self, reference: QueryBatch, distances: Floats) -> Floats:
        """Return (features, rows or 1, outputs): finite differences, once per lead and model."""
        keys = reference.lead_bucket
        if self.fit.learner.per_group:
            keys = keys + (LEAD_BUCKET_COUNT + 1) * reference.group
        rows, inverse = np.zeros((2, 1), dtype=np.int64)
        if np.ptp(keys):
            _, rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
        sizes = np.sort(np.abs(distances[:, :: 1 + len(keys) // _STEP_SAMPLE_SIZE]))
        sizes = sizes[:, sizes.shape[1] // 2]
        steps = _STEP_FRACTION * np.where(sizes > 0, sizes, 1.0)
        probes = _select_rows(reference, np.tile(rows, 1 + len(steps)))
        columns, moved = (
            np.arange(len(steps))[:, None],
            np.arange(len(probes)).reshape(-1, len(rows)),
        )
        probes.x[moved[1:], columns] += steps[:, None]
        steps = probes.x[moved[1:], columns] - probes.x[moved[:1], columns]  # after rounding
        values = self._predict_link(probes)[moved]
        with np.errstate(invalid="ignore"):
            return np.asarray((values[1:] - values[0]) / steps[..., None]).take(inverse, axis=1)

    def _map_codes_to_features(self) -> list[int]:
        encoder = self.fit.learner.encoder
        features = enumerate(encoder.categorical_features, len(encoder.numeric_features))
        return [index for index, feature in features for _ in feature.input_names]

    def _predict_link(self, queries: QueryBatch) -> Floats:
        output = self.fit.learner.model.process_batch(self.batch, queries)
        return self._apply_link(output.prediction)

    def _split_features(self, reference: QueryBatch, pair_index: int) -> Floats:
        """Return the Shapley values, of shape (features, rows, outputs)."""
        encoder, queries = self.fit.learner.encoder, self.queries
        column_features = map_columns_to_features(encoder)
        code_features = self._map_codes_to_features()

        def evaluate(rows: slice, masks: Bools) -> Floats:
            def tile[Array: (Bools, Ints, Floats)](values: Array) -> Array:
                return np.tile(values[rows], len(masks))

            actual, typical = queries.x[rows].T, reference.x[rows].T
            x = allocate_reusable(len(actual), len(masks), actual.shape[1])
            for column, is_actual in enumerate(masks.T[column_features]):
                x[column, is_actual], x[column, ~is_actual] = actual[column], typical[column]
            codes = zip(code_features, queries.codes, reference.codes, strict=True)
            versions, group = queries.projection_version, tile(queries.group)
            points = replace(
                queries,
                x=np.asfortranarray(x.reshape(len(x), len(group)).T),
                group=group,
                available_row_count=tile(queries.available_row_count),
                lead_bucket=tile(queries.lead_bucket),
                projection_version=None if versions is None else tile(versions),
                codes=[np.where(masks[:, [k]], a[rows], b[rows]).ravel() for k, a, b in codes],
                ticks=None if queries.ticks is None else tile(queries.ticks),
                is_imputed=None if queries.is_imputed is None else tile(queries.is_imputed),
            )
            values = self._predict_link(points)
            return values.reshape(len(masks), -1, values.shape[1])

        shape = len(queries), len(list_feature_names(encoder))
        values = compute_shapley_values(evaluate, shape, encoder.column_count + 16, pair_index)
        return values.swapaxes(0, 1)

    def _split_stages(self, reference: QueryBatch) -> tuple[Floats, list[tuple[str, Floats]]]:
        """Return the model's output, and named differences of nested models that sum to it."""
        chain = [self.fit.learner.model]
        while children := chain[-1].get_children():
            chain.append(children[0])
        names = [self._get_stage_term(model) for model in chain]
        depth = max((index + 1 for index, name in enumerate(names) if name), default=0)
        levels = []
        for model, name in zip(chain[: depth + 1], names, strict=False):
            is_structured = isinstance(model, StructuredModel)
            queries = replace(reference, include_undecayed=is_structured)
            output = model.process_batch(self.batch, queries)
            levels.append((name or INTERCEPT, self._apply_link(output.prediction)))
            if is_structured:
                values = self._apply_link(output.ablations[Ablation.NO_AUTOREGRESSION])
                has_calendar = not self.fit.recipe.time_axis.is_numeric
                levels.append((CALENDAR if has_calendar else INTERCEPT, values))
        inner = [*(values for _, values in levels[1:]), np.zeros(1)]
        return levels[0][1], [(name, a - b) for (name, a), b in zip(levels, inner, strict=True)]

    def _get_stage_term(self, model: OnlineModel) -> str | None:
        """Return the term for what `model` adds to its first child. None means the intercept."""
        match model:
            case BoostedBlend() | BlendModel():
                return TREES
            case StructuredModel():
                return RECENT_ERRORS
            case StackedModel() | RandomEffectsModel() | MulticlassModel(class_stages=[_, *_]):
                return GROUP if self.fit.recipe.roles.group else RECENT_ERRORS
        return None

    def _apply_link(self, means: Floats) -> Floats:
        """Return (rows, outputs): the link, or centered log probabilities for over two classes."""
        if means.ndim > 1 and means.shape[1] > 2:
            logs = np.log(np.maximum(means, _MIN_PROBABILITY))
            return np.asarray(logs - logs.mean(axis=1, keepdims=True))
        means = means if means.ndim == 1 else means[:, 1:].sum(axis=1)
        return compute_link(self.fit.learner.target.family, means)[:, None]


def _select_rows(queries: QueryBatch, rows: Ints) -> QueryBatch:
    return replace(queries.select_rows(rows), include_undecayed=False)
