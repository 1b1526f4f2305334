"""Coefficients and standard errors of user-facing terms, from a model's running moments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl

from upweight.base.arrays import Bools, Floats
from upweight.data.encoder import FeatureEncoder
from upweight.data.frames import make_unique_name
from upweight.data.target import Target
from upweight.inference.estimates import CoefficientEstimates
from upweight.numerics.ldl import PIVOT_TOLERANCE
from upweight.steps.affine import AffineMaps
lazy from upweight.inference.influence import Influence
lazy from upweight.inference.online_sandwich import SandwichComponents

INTERCEPT = "(Intercept)"
RUNNING_SANDWICH = "running sandwich"


@dataclass(frozen=True)
class TermMap:
    """The terms as `x @ matrix + shift` of the encoder's columns, in one or more versions."""

    names: list[str]  # the intercept, then each term
    matrix: Floats  # (versions, columns, terms)
    shift: Floats  # (versions, terms)
    is_kept: Bools  # (versions, terms)

    @classmethod
    def from_encoder(
        cls,
        encoder: FeatureEncoder,
        features: list[str],
        maps: AffineMaps | None,
        first_column_count: int | None = None,
    ) -> Self:
        """Order the terms as `features`, followed by the outputs of the affine steps' `maps`.

        Reference categories are chosen among the first `first_column_count` columns, so that a
        coefficient path keeps those of its first origin.
        """
        column_count = encoder.column_count
        identity = np.eye(column_count)
        # For each feature, its terms as (name, loadings, constant).
        feature_terms: dict[str, list[tuple[str, Floats, float]]] = {}
        mapped_columns = []
        for index, numeric in enumerate(encoder.numeric_features):
            feature_terms[numeric.name] = []
            if maps and numeric.kind == "numbers":
                mapped_columns.append(index)
            else:
                feature_terms[numeric.name].append((numeric.name, identity[index], numeric.offset))
        for feature in encoder.categorical_features:
            columns = dict(zip(feature.categories[1:], feature.column_indices, strict=False))
            categories = feature.get_display_order(
                column_count if first_column_count is None else first_column_count
            )
            complement = -identity[feature.column_indices].sum(axis=0)
            feature_terms[feature.name] = [
                (f"{feature.name}_{category}", identity[columns[category]], 0.0)
                if category in columns
                else (f"{feature.name}_{category}", complement, float(feature.opponent is None))
                for category in categories[1:]
            ]
        terms = [term for name in features for term in feature_terms.get(name, ())]
        version_count, output_names = (len(maps.matrix), maps.names) if maps else (1, [])
        matrix = np.zeros((version_count, column_count, len(terms) + len(output_names)))
        shift = np.zeros((version_count, matrix.shape[2]))
        is_kept = np.ones(shift.shape, dtype=bool)
        for index, (_, loadings, constant) in enumerate(terms):
            matrix[:, :, index], shift[:, index] = loadings, constant
        if maps:
            matrix[:, mapped_columns, len(terms) :] = maps.matrix
            shift[:, len(terms) :], is_kept[:, len(terms) :] = maps.shift, maps.is_retained
        names = {INTERCEPT: None}
        for name in [*(term[0] for term in terms), *output_names]:
            names[make_unique_name(name, names) if name in names else name] = None
        return cls(list(names), matrix, shift, is_kept)


@dataclass(frozen=True)
class TermEstimates:
    """Arrays of shape (queries, 1 + terms), intercept first. NaN marks an unidentified term."""

    values: Floats
    std_errors: Floats
    degrees_of_freedom: Floats

    def negate(self) -> TermEstimates:
        return TermEstimates(-self.values, self.std_errors, self.degrees_of_freedom)


def estimate_from_moments(terms: CoefficientEstimates, term_map: TermMap) -> TermEstimates:
    """Return the estimates of the terms in `term_map`, with online sandwich standard errors."""
    if terms.parts:
        return _estimate_parts(terms.parts, term_map)
    if terms.fallback:
        is_replaced, other = terms.fallback
        pair = (
            vars(estimate_from_moments(each, term_map)).values()
            for each in (other, replace(terms, fallback=None))
        )
        return TermEstimates(
            *(np.where(is_replaced[:, None], *arrays) for arrays in zip(*pair, strict=True))
        )
    components = terms.sandwich_components
    assert components is not None
    term_map = _select_known_columns(term_map, components)
    bread, matrix = components.bread, term_map.matrix
    scatter = matrix.mT @ bread.scatter[:, 1:, 1:] @ matrix
    inverse, is_identified = _invert_scatter(scatter)
    mean = (bread.mean[:, None, 1:] @ matrix)[:, 0] + term_map.shift
    if terms.estimates is None:
        slopes = (inverse @ (matrix.mT @ bread.scatter[:, 1:, :1]))[:, :, 0]
        intercept, is_reported = bread.mean[:, 0] - (slopes * mean).sum(axis=1), is_identified
    else:
        pseudo_inverse = _invert_scatter(matrix.mT @ matrix)[0] @ matrix.mT
        slopes = (pseudo_inverse @ terms.estimates[:, 1:, None])[:, :, 0]
        intercept = terms.estimates[:, 0] - (slopes * term_map.shift).sum(axis=1)
        is_reported = np.diagonal(scatter, axis1=1, axis2=2) > 0
    has_rows = (bread.weight_sum > 0)[:, None]
    values = np.column_stack([intercept, np.where(is_reported, slopes, np.nan)])
    influence = Influence.from_inverse(components, matrix, inverse, mean)
    if dependence := terms.dependence:
        influences = [influence]
        if dependence.undecayed:
            influences.append(_compute_influence(dependence.undecayed.components, term_map))
        variances, max_degrees = dependence.compute_variances(influences)
    else:
        variances, max_degrees = influence.compute_variances(), np.full(values.shape, np.inf)
    if terms.variance_factors is not None:
        variances = variances * terms.variance_factors[:, None]
    std_errors = np.sqrt(variances)
    std_errors[:, 1:][~is_identified] = np.nan
    degrees_of_freedom = np.maximum(components.effective_size - 1 - is_identified.sum(axis=1), 1.0)
    return TermEstimates(
        np.where(has_rows, values, np.nan),
        np.where(has_rows, std_errors, np.nan),
        np.minimum(degrees_of_freedom[:, None], max_degrees),
    )


def compute_r_squared(terms: CoefficientEstimates, term_map: TermMap) -> Floats:
    """Return the weighted in-sample R-squared for each query."""
    assert terms.sandwich_components is not None
    term_map = _select_known_columns(term_map, terms.sandwich_components)
    terms = replace(terms, dependence=None, fallback=None)
    slopes = np.nan_to_num(estimate_from_moments(terms, term_map).values[:, 1:, None])
    # The residual, as loadings on (y, x).
    residual = np.concatenate([np.ones((len(slopes), 1, 1)), -(term_map.matrix @ slopes)], axis=1)
    assert terms.sandwich_components is not None
    scatter = terms.sandwich_components.bread.scatter
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(1 - (residual.mT @ scatter @ residual)[:, 0, 0] / scatter[:, 0, 0])


def build_term_table(
    keys: pl.DataFrame, target: Target, term_map: TermMap, estimates: list[TermEstimates]
) -> tuple[pl.DataFrame, pl.DataFrame, TermEstimates]:
    """Flatten each model's `estimates` to one row per key, class and kept term.

    Return the repeated keys, the class and term names, and the flat estimates. With two classes,
    the terms give the log odds of the class that sorts last.
    """
    classes = None
    if target.classes is not None and not target.is_binary:
        order = target.get_display_order()
        if len(estimates) > 1:
            order = order[order < len(estimates)]
            estimates = [estimates[index] for index in order]
            classes = target.classes.gather(order)
        elif order[0] == 1:
            estimates = [estimates[0].negate()]
    shape = (len(estimates[0].values), len(estimates), len(term_map.names))
    is_kept = np.pad(term_map.is_kept, ((0, 0), (1, 0)), constant_values=True)[:, None, :]
    query_index, class_index, term_index = np.nonzero(np.broadcast_to(is_kept, shape))
    names = pl.DataFrame({"term": pl.Series(term_map.names)[term_index]})
    if classes is not None:
        names = names.insert_column(0, classes.gather(class_index).alias("class"))
    fields = zip(*((e.values, e.std_errors, e.degrees_of_freedom) for e in estimates), strict=True)
    flat = (np.stack(arrays, axis=1)[query_index, class_index, term_index] for arrays in fields)
    return keys[query_index] if keys.width else keys, names, TermEstimates(*flat)


def _estimate_parts(parts: Sequence[CoefficientEstimates], term_map: TermMap) -> TermEstimates:
    estimates, stop = [], 0
    for part in parts:
        queries = slice(stop, stop := stop + len(part.half_life))
        versions = queries if len(term_map.matrix) > 1 else slice(None)
        part_map = replace(
            term_map, matrix=term_map.matrix[versions], shift=term_map.shift[versions]
        )
        estimates.append(vars(estimate_from_moments(part, part_map)).values())
    return TermEstimates(*map(np.concatenate, zip(*estimates, strict=True)))


def _select_known_columns(term_map: TermMap, components: SandwichComponents) -> TermMap:
    """Drop the latest columns, which a complete-case model may not have seen."""
    return replace(term_map, matrix=term_map.matrix[:, : components.bread.mean.shape[1] - 1])


def _compute_influence(components: SandwichComponents, term_map: TermMap) -> Influence:
    bread, matrix = components.bread, term_map.matrix
    inverse, _ = _invert_scatter(matrix.mT @ bread.scatter[:, 1:, 1:] @ matrix)
    mean = (bread.mean[:, None, 1:] @ matrix)[:, 0] + term_map.shift
    return Influence.from_inverse(components, matrix, inverse, mean)


def _invert_scatter(scatter: Floats) -> tuple[Floats, Bools]:
    """Invert over the terms that are independent of earlier ones. Return zeros for the rest."""
    diagonal = np.diagonal(scatter, axis1=1, axis2=2)
    scale = np.sqrt(np.where(diagonal > 1e-290, diagonal, np.inf))
    correlation = scatter / scale[:, :, None] / scale[:, None, :]
    factor = _invert_cholesky(correlation) / scale[:, None, :]
    return factor.mT @ factor, np.diagonal(factor, axis1=1, axis2=2) > 0


def _invert_cholesky(matrix: Floats) -> Floats:
    """Return the inverse Cholesky factor by block recursion, with zeros for negligible pivots."""
    if not (half := matrix.shape[1] // 2):
        return np.asarray(np.where(matrix > PIVOT_TOLERANCE, matrix, np.inf) ** -0.5)
    factor = np.zeros_like(matrix)
    upper = factor[:, :half, :half] = _invert_cholesky(matrix[:, :half, :half])
    cross = upper @ matrix[:, :half, half:]
    lower = factor[:, half:, half:] = _invert_cholesky(matrix[:, half:, half:] - cross.mT @ cross)
    factor[:, half:, :half] = -lower @ cross.mT @ upper
    return factor
