"""What an explicit decay allows while the rows are in memory: exact GLM fits and row errors."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from upweight.base.arrays import Floats, Ints, find_run_offsets
from upweight.base.errors import format_count, warn
from upweight.data.time_axis import TimeAxis
from upweight.decay import Decay
from upweight.online.base import OnlineModel, iterate_models
from upweight.pipeline.coefficients import TermEstimates, TermMap
from upweight.pipeline.dataset import TrainingRows
from upweight.pipeline.learner import Learner, create_encoder
from upweight.steps.recipe import Recipe
lazy from upweight.inference.sandwich import compute_sandwich
lazy from upweight.models.composite import ConvergedGlm
lazy from upweight.models.deferred import DeferredModel
lazy from upweight.models.glm_solver import fit_glm
lazy from upweight.models.multinomial_solver import fit_multinomial


@dataclass(frozen=True)
class WeightedRows:
    """Training rows with their group indices and their weights as of the last time."""

    rows: TrainingRows
    group: Ints
    per_group: bool
    decay: object
    time_axis: TimeAxis

    @cached_property
    def model_index(self) -> Ints:
        return self.group if self.per_group else np.zeros_like(self.group)

    @cached_property
    def frequency(self) -> Floats:
        return self.rows.get_weights()[1]

    @cached_property
    def weights(self) -> Floats:
        """Decay times importance, scaled to a maximum of 1 within each model."""
        rows = self.rows
        logs = np.zeros(len(rows)) if rows.weight is None else np.log(rows.weight / self.frequency)
        if isinstance(self.decay, Decay):
            logs += self.decay.compute_log_weights(rows.ticks[-1] - rows.ticks, self.time_axis)
        if not self.per_group:
            return np.asarray(np.exp(logs - logs.max()))
        maxima = np.full(self.model_index.max() + 1, -1e300)
        np.maximum.at(maxima, self.model_index, logs)
        return np.asarray(np.exp(logs - maxima[self.model_index]))

    def check_effective_size(self, learner: Learner) -> list[str]:
        """Warn if a model has under two effective rows per term, and return the warnings."""
        term_count, transform = 1 + learner.encoder.column_count, learner.affine_transform
        if transform and transform.maps:
            term_count += int(transform.maps.is_retained[-1].sum()) - len(transform.column_indices)
        if isinstance(learner.model, DeferredModel):
            sizes = np.array([learner.model.effective_size])
        else:
            sums = np.bincount(self.model_index, self.weights * self.frequency)
            squares = np.bincount(self.model_index, self.weights**2 * self.frequency)
            sizes = sums**2 / np.maximum(squares, 1e-300)
        messages = []
        if empty_count := int((sizes == 0).sum()):
            groups = format_count(empty_count, "group")
            messages.append(f"No row has any weight in {groups}: the pooled fit is used.")
        if len(small := sizes[(sizes > 0) & (sizes < 2 * term_count)]):
            scope = f"In {format_count(len(small), 'group')}, the" if len(sizes) > 1 else "The"
            messages.append(
                f"{scope} weights leave {'as few as ' * (len(small) > 1)}{small.min():.3g} "
                f"effective rows for {format_count(term_count, 'term')}. The fit will follow "
                "noise, and a high weighted R-squared means nothing. Use a slower decay or fewer "
                "features."
            )
        for message in messages:
            warn(message)
        return messages

    def iterate_models(
        self, recipe: Recipe, term_map: TermMap
    ) -> Iterator[tuple[int, Ints | slice, Floats]]:
        """Yield each model's index, its rows with positive weight, and their term values."""
        frame, offsets = self.rows.frame, find_run_offsets(self.rows.ticks)
        encoder, matrix = create_encoder(frame, recipe), term_map.matrix[0]
        x = encoder.encode(frame, offsets, self.frequency, frame.clear(), self.group[:0]).x
        if term_map.shift.any() or not np.array_equal(matrix, np.eye(len(matrix))):
            x = (matrix.T @ x.T).T + term_map.shift[0]
        if not self.per_group:  # weights increase with time, so the zeros come first
            first_row = int(np.argmax(self.weights > 0))
            yield 0, slice(first_row, None), x[first_row:]
            return
        order = np.argsort(self.model_index, kind="stable")
        boundaries = find_run_offsets(self.model_index[order])[1:-1]
        for index, rows in enumerate(np.split(order, boundaries)):
            if len(rows := rows[self.weights[rows] > 0]):
                yield index, rows, x[rows]


def solve_exact_glm(learner: Learner, recipe: Recipe, weighted: WeightedRows) -> None:
    """Give the online GLM of `learner` its maximum-likelihood coefficients."""
    family, y, model = learner.target.family, weighted.rows.y, _find_converged_model(learner.model)
    term_map, class_count = learner.build_term_map(recipe.features), _count_classes(learner, y)
    shape = [int(weighted.model_index.max()) + 1] + [class_count] * (class_count > 2)
    solutions, is_separated = np.zeros((*shape, 1 + learner.encoder.column_count)), False
    for index, rows, x in weighted.iterate_models(recipe, term_map):
        weights, frequency = weighted.weights[rows], weighted.frequency[rows]
        fit = (
            fit_multinomial(x, y[rows], class_count, weights, frequency)
            if class_count > 2
            else fit_glm(family, x, y[rows], weights, frequency)
        )
        is_separated |= fit.is_separated
        values = fit.finite_coefficients
        solutions[index, ..., 0] = values[..., 0] + values[..., 1:] @ term_map.shift[0]
        solutions[index, ..., 1:] = values[..., 1:] @ term_map.matrix[0].T
    model.coefficients = solutions
    if is_separated:
        subject = "the classes" if family.is_classification else "some rows of zeros"
        warn(
            f"The features separate {subject} perfectly, so the coefficients have no finite "
            "optimum, and a small ridge penalty chose them. Use a slower decay or fewer features."
        )


def estimate_from_rows(
    estimates: list[TermEstimates],
    learner: Learner,
    recipe: Recipe,
    weighted: WeightedRows,
    method: str,
    lag: int | None,
) -> tuple[list[TermEstimates], str]:
    """Return `estimates` with sandwich errors from the training rows, and the method's name."""
    weighted.rows.check_unchanged()
    family, has_clusters = learner.target.family, bool(recipe.roles.group) and not learner.per_group
    results = [
        TermEstimates(estimate.values.copy(), *np.full((2, *estimate.values.shape), np.nan))
        for estimate in estimates
    ]
    method_names, class_count = set(), _count_classes(learner, weighted.rows.y)
    for index, rows, x in weighted.iterate_models(recipe, learner.build_term_map(recipe.features)):
        y, weights, frequency = (
            weighted.rows.y[rows],
            weighted.weights[rows],
            weighted.frequency[rows],
        )
        estimate_errors = partial(
            compute_sandwich,
            weights=weights,
            ticks=weighted.rows.ticks[rows],
            clusters=weighted.group[rows] if has_clusters else None,
            counts=None if weighted.rows.frequency is None else frequency,
            method=method,
            lag=lag,
        )
        if class_count > 2:
            fit = fit_multinomial(x, y, class_count, weights, frequency)
            for result, values in zip(results, fit.coefficients, strict=True):
                result.values[index] = values
            for class_index, term, influence in (
                () if fit.is_separated else fit.iterate_influences()
            ):
                result, sandwich = results[class_index], estimate_errors(x[:, :0], influence)
                result.std_errors[index, [term]] = sandwich.std_errors
                result.degrees_of_freedom[index, [term]] = sandwich.degrees_of_freedom
                method_names.add(sandwich.method)
            continue
        [result] = results
        values, variances = result.values[index], None
        if not family.is_quadratic:
            glm = fit_glm(family, x, y, weights, frequency)
            values[:] = glm.coefficients
            if glm.is_separated:
                continue
            gradient, hessian = family.compute_gradient_hessian(y, glm.predict_mean(x))
            hessian = family.compute_observed_hessian(gradient, hessian)
            residuals, variances = -gradient, np.broadcast_to(hessian, len(x))
        is_identified = ~np.isnan(values)
        identified_x = x if is_identified.all() else x[:, is_identified[1:]]
        if family.is_quadratic:  # differences from the last row avoid cancellation
            residuals = y - (identified_x - identified_x[-1]) @ values[is_identified][1:]
            residuals -= np.average(residuals, weights=weights * frequency)
        sandwich = estimate_errors(identified_x, residuals, variances=variances)
        result.std_errors[index, is_identified] = sandwich.std_errors
        result.degrees_of_freedom[index, is_identified] = sandwich.degrees_of_freedom
        method_names.add(sandwich.method)
    return results, method_names.pop() if len(method_names) == 1 else method


def _count_classes(learner: Learner, y: Floats) -> int:
    """Return the number of classes that the model has seen, or zero for regression."""
    return 0 if learner.target.classes is None else int(y.max()) + 1


def _find_converged_model(model: OnlineModel) -> ConvergedGlm:
    """Return the first GLM. A pooled fallback comes later, and keeps its online solution."""
    return next(part for part in iterate_models(model) if isinstance(part, ConvergedGlm))
