"""A fit's trained booster or estimator, for use outside upweight.

`get_estimator` returns a LightGBM booster for `model="trees"`, or a fitted copy of your own
estimator. It reads the numeric features, then the categorical ones: codes in order of first
appearance for the booster, and indicators in sorted order for an estimator without a
`ColumnTransformer`. Under `decay="auto"` it is the model of the summary's half-life, without the
corrections that `predict` adds. A blend, or `per_group=True`, has no single estimator.
"""

import re
from copy import deepcopy
from typing import Any

import numpy as np
lazy import lightgbm

from upweight.base.errors import Arg, ParameterError
from upweight.models.estimators.trees import BoostedTrees
from upweight.online.base import iterate_models
from upweight.pipeline.fit_state import FitState
lazy from upweight.models.retraining.model import RetrainedModel


def export_estimator(fit: FitState) -> Any:
    """Return the result of `Fit.get_estimator`."""
    parts = (each for each in iterate_models(fit.learner.model) if isinstance(each, RetrainedModel))
    model = next(parts, None)
    if model is None or fit.workflow.model_name == "blend":
        raise ParameterError(
            t"{Arg('model', fit.workflow.model_name)} has no single booster or estimator.",
            hint=t"Fit with {Arg('model', 'trees')} or a scikit-learn estimator, or read the "
            t"fit's coefficients.",
        )
    if fit.workflow.per_group:
        raise ParameterError(
            t"{Arg('per_group', True)} trains one estimator for each group.",
            hint="Fit the rows of one group, or pool the groups.",
        )
    trained = model.checkpoints.latest_models
    assert trained is not None
    count = 1 + int(np.argmin(np.abs(1 / trained.half_lives - 1 / model.get_effective_window()[0])))
    fits = trained.pooled[:count]
    if isinstance(fits[0], BoostedTrees):
        return _merge_stages(fits, trained.view.names)
    return deepcopy(fits[-1].estimator)


def _merge_stages(stages: list[BoostedTrees], names: list[str]) -> Any:
    """Return one booster with the trees of all `stages`, in the target's units."""
    trees: list[str] = []
    output_count = stages[0].class_count if stages[0].class_count > 2 else 1
    for stage in stages:
        body = stage.model_text.partition("end of trees")[0]
        for index, tree in enumerate(re.split(r"(?m)^Tree=\d+\n", body)[1:]):
            shift = stage.center * (index < output_count)
            for key in "leaf_value", "internal_value":
                before, _, rest = tree.partition(f"\n{key}=")
                line, _, after = rest.partition("\n")
                values = (repr(shift + stage.scale * float(each)) for each in line.split())
                tree = f"{before}\n{key}={' '.join(values)}\n{after}"
            trees.append(f"Tree={len(trees)}\n{tree}")
    header = stages[0].model_text.partition("tree_sizes=")[0]
    if names:  # LightGBM separates names by spaces
        line = "feature_names=" + " ".join(re.sub(r"\s", "_", name) for name in names)
        header = re.sub(r"(?m)^feature_names=.*", lambda _: line, header)
    return lightgbm.Booster(model_str=f"{header}\n{''.join(trees)}end of trees\n")
