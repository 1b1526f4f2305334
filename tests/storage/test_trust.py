"""Users' steps and estimators load only if their types are trusted."""

from dataclasses import dataclass
from typing import Any

import polars as pl
import pytest
import skops.io
from archives import ROWS, expect_error, fit_workflow, read_members, rewrite_document, write_members
from lightgbm import LGBMRegressor
from sklearn import clone, ensemble
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures
from tables import assert_close

import upweight as uw
from upweight import storage
from upweight.cli import main


@dataclass(frozen=True, repr=False)
class Center(uw.steps.Step):
    columns: str
    mean: Any = None

    def learn(self, rows, frequency):
        return self.changed(mean=rows[self.names[0]].mean())

    def apply(self, rows):
        return rows.select(distance=(pl.col(self.names) - self.mean).abs())


@pytest.mark.filterwarnings("ignore:59 rows")  # predicts the training rows
def test_user_step_loads_only_if_trusted(path):
    fit = fit_workflow(ROWS, steps=[Center("x0")])
    fit.save(path)
    with expect_error("'Center'.*trusted="):
        uw.load(path)
    with expect_error("trusted='Center' is invalid"):
        uw.load(path, trusted=["Center"])
    with expect_error("Center had 'columns', 'mean'"):
        uw.load(path, trusted=[dataclass(type("Center", (), {}))])

    assert uw.load(path, trusted=[Center]).predict(ROWS).equals(fit.predict(ROWS))


def halve(x):
    return x / 2


def test_unknown_estimator_component_loads_only_if_trusted(path):
    fit = fit_workflow(ROWS, model=make_pipeline(FunctionTransformer(halve), Ridge()), decay=20)
    fit.save(path)
    with expect_error(r"halve.*trusted="):
        uw.load(path)

    assert uw.load(path, trusted=[halve]).predict(ROWS).equals(fit.predict(ROWS))


@pytest.mark.filterwarnings("ignore:59 rows")  # predicts the training rows
def test_command_line_loads_trusted_class(path):
    fit = fit_workflow(ROWS, steps=[Center("x0")])
    fit.save(path)
    rows, out = path.parent / "rows.csv", path.parent / "out.csv"
    ROWS.write_csv(rows)
    command = ["predict", str(rows), "--fit", str(path), "--output", str(out)]

    assert main(command) != 0
    assert main([*command, "--trust", "no_such_module.Center"]) != 0
    assert main([*command, "--trust", f"{__name__}.Center"]) == 0
    assert_close(pl.read_csv(out), fit.predict(ROWS))


TREE_MODELS = [
    ensemble.RandomForestRegressor(2),
    ensemble.GradientBoostingRegressor(n_estimators=2),
    ensemble.HistGradientBoostingRegressor(max_iter=2),
    make_pipeline(PolynomialFeatures(), ensemble.BaggingRegressor(n_estimators=2, max_features=3)),
    LGBMRegressor(n_estimators=2, verbose=-1),
]


@pytest.mark.parametrize("model", TREE_MODELS, ids=lambda model: type(model).__name__)
def test_common_tree_models_are_trusted_by_default(model, path):
    fit = fit_workflow(ROWS, model=model, decay=20)
    fit.save(path)

    assert uw.load(path).predict(ROWS).equals(fit.predict(ROWS))


@pytest.mark.parametrize(("part", "value"), [(0, 0), (0, 10**6), (1, 10**6), (2, 2)])
@pytest.mark.parametrize("is_histogram", [False, True])
def test_load_rejects_tree_index_out_of_bounds(is_histogram, part, value, path):
    model = clone(TREE_MODELS[2 * is_histogram]).fit(ROWS["x0", "x1"].to_numpy(), ROWS["y"])
    if is_histogram:
        model._predictors[-1][0].nodes[("left", "right", "feature_idx")[part]][0] = value
    else:
        tree = model.estimators_[-1].tree_
        (tree.children_left, tree.children_right, tree.feature)[part][0] = value
    rewrite_document(path, extra={"dict": [["model", {"estimator": 999}]]})
    write_members(path, read_members(path) | {"parts/999": skops.io.dumps(model)})

    with expect_error("a tree points outside"):
        uw.load(path)


def test_failed_save_preserves_previous_file(path):
    before = path.read_bytes()
    with_lambda = make_pipeline(FunctionTransformer(lambda x: x), Ridge())
    with expect_error("Pipeline cannot be saved.*lambda"):
        fit_workflow(ROWS, model=with_lambda, decay=20).save(path)
    with expect_error("Center.mean contains a Expr"):
        storage.save(uw.load(path), path, {"step": Center("x0", pl.lit(1))})
    with expect_error("Only a fit.*Workflow"):
        storage.save(uw.Workflow(time="t", target="y"), path)
    with expect_error("Cannot write"):
        uw.load(path).save(path.parent / "absent" / "fit.uw")

    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
