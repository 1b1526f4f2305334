"""Validate scikit-learn trees and SciPy splines, whose compiled code does not check bounds."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np

from upweight.storage.registry import get_qualified_name


def iterate_components(estimator: Any) -> Iterator[tuple[Any, int]]:
    """Yield each object reachable from `estimator`, with its nearest owner's `n_features_in_`."""
    stack, visited = [(estimator, 0)], set()
    while stack:
        value, feature_count = stack.pop()
        if id(value) not in visited:
            visited.add(id(value))
            yield value, feature_count
            feature_count = _get_attributes(value).get("n_features_in_", feature_count)
            stack += [(child, feature_count) for child in _get_children(value)]


def validate_components(estimator: Any) -> None:
    """Raise ValueError if a component of `estimator` would index outside its arrays."""
    for value, feature_count in iterate_components(estimator):
        if validate := VALIDATORS.get(get_qualified_name(type(value))):
            validate(value, feature_count)


def _get_attributes(value: Any) -> dict[str, Any]:
    return {} if isinstance(value, type | ModuleType) else getattr(value, "__dict__", {})


def _get_children(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    if isinstance(value, list | tuple | set):
        return list(value)
    return list((value if isinstance(value, dict) else _get_attributes(value)).values())


def _validate_tree(tree: Any, feature_count: int) -> None:
    _check_tree_bounds(0 < tree.node_count <= tree.capacity)
    splits = np.flatnonzero(tree.children_left != -1)
    children = np.array([tree.children_left, tree.children_right])[:, splits]
    _validate_splits(splits, children, tree.node_count, tree.feature[splits], feature_count)


def _validate_histogram_tree(tree: Any, feature_count: int) -> None:
    splits = np.flatnonzero(tree.nodes["is_leaf"] == 0)
    nodes = tree.nodes[splits]
    children = np.array([nodes["left"], nodes["right"]])
    _validate_splits(splits, children, len(tree.nodes), nodes["feature_idx"], feature_count)
    bitsets = nodes["bitset_idx"][nodes["is_categorical"] != 0]
    _check_tree_bounds((bitsets < len(tree.raw_left_cat_bitsets)).all())


def _validate_splits(
    splits: Any, children: Any, node_count: int, features: Any, feature_count: int
) -> None:
    # Children follow their parent, so every path terminates.
    _check_tree_bounds(node_count > 0 and ((splits < children) & (children < node_count)).all())
    _check_tree_bounds(((features >= 0) & (features < feature_count)).all())


def _check_tree_bounds(is_valid: Any) -> None:
    if not is_valid:
        raise ValueError("a tree points outside its nodes or features")


def _validate_spline(spline: Any, feature_count: int) -> None:
    """A B-spline of degree k with n knots needs n - k - 1 > k coefficients."""
    if not 0 <= spline.k < len(spline.t) - spline.k - 1 <= len(spline.c):
        raise ValueError("a spline has too few knots or coefficients for its degree")


# The types that are trusted because they are validated.
VALIDATORS = {
    "sklearn.tree._tree.Tree": _validate_tree,
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor": _validate_histogram_tree,
    "scipy.interpolate._bsplines.BSpline": _validate_spline,
    "scipy.interpolate._bsplines._BSpline": _validate_spline,
}
