"""Estimators that skops alone cannot save, and estimators from another scikit-learn version."""

import io
import zipfile

import numpy as np
import pytest
import sklearn
from archives import ROWS, expect_error, fit_workflow, read_members, write_members
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer, StandardScaler

import upweight as uw
from upweight import storage

TRAINING_ROWS, NEW_ROWS = ROWS[:-3], ROWS[-3:]


def make_routed_pipeline():
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=False)
        return make_pipeline(scaler, Ridge().set_fit_request(sample_weight=True))


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: make_pipeline(SplineTransformer(), Ridge()),
        lambda: make_pipeline(SplineTransformer(degree=2, extrapolation="periodic"), Ridge()),
        make_routed_pipeline,
        lambda: make_routed_pipeline()[-1],
    ],
    ids=["spline", "periodic spline", "routed pipeline", "routed estimator"],
)
@pytest.mark.parametrize("decay", [20, "auto"])
def test_estimator_round_trips_without_trusted_argument(make_model, decay, path):
    fit = fit_workflow(TRAINING_ROWS, model=make_model(), decay=decay)
    fit.save(path)
    uw.load(path).save(path)

    assert uw.load(path).predict(NEW_ROWS).equals(fit.predict(NEW_ROWS))


def test_save_preserves_metadata_requests_and_original_estimator(path):
    model = make_routed_pipeline()[-1]
    storage.save(uw.load(path), path, {"model": model})
    loaded = storage.load_with_extra(path)[1]["model"]

    assert model._metadata_request.owner is model
    assert sklearn.clone(loaded).get_metadata_routing().fit.requests == {"sample_weight": True}


def test_save_rejects_spline_with_too_few_coefficients(path):
    transformer = SplineTransformer().fit(ROWS["x0", "x1"])
    transformer.bsplines_[0].c = transformer.bsplines_[0].c[:2]

    with expect_error("spline has too few"):
        storage.save(uw.load(path), path, {"model": transformer})


def save_with_other_version(path, old, new):
    """Save a Ridge fit as if from scikit-learn 0.99.0, in whose schema `old` was `new`."""
    fit = fit_workflow(TRAINING_ROWS, model=Ridge(), decay=20)
    fit.save(path)
    members = read_members(path)
    for name in [name for name, data in members.items() if data.startswith(b"PK\3\4")]:
        parts, buffer = read_members(io.BytesIO(members[name])), io.BytesIO()
        schema = parts["schema.json"].decode().replace(sklearn.__version__, "0.99.0")
        with zipfile.ZipFile(buffer, "w") as file:
            for part, data in (parts | {"schema.json": schema.replace(old, new)}).items():
                file.writestr(part, data)
        members[name] = buffer.getvalue()
    write_members(path, members)
    return fit


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize(
    ("old", "new"),
    [('"Ridge"', '"RemovedRidge"'), ("._ridge", "._moved"), ('"intercept_"', '"offset_"')],
    ids=["removed class", "moved module", "renamed attribute"],
)
def test_incompatible_estimator_error_names_both_versions(old, new, path):
    save_with_other_version(path, old, new)

    with expect_error(f"scikit-learn '0.99.0'.*'{sklearn.__version__}'"):
        uw.load(path)


def test_compatible_estimator_from_other_version_loads_with_warning(path):
    fit = save_with_other_version(path, "", "")
    with pytest.warns(sklearn.exceptions.InconsistentVersionWarning):
        loaded = uw.load(path)

    assert loaded.predict(NEW_ROWS).equals(fit.predict(NEW_ROWS))


def test_column_selectors_load_without_trust(tmp_path):
    transformer = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include=np.number)),
        ("drop", make_column_selector("^none", dtype_include=[object, "category", bool])),
    )
    fit = fit_workflow(ROWS, model=make_pipeline(transformer, Ridge()))
    fit.save(tmp_path / "model.fit")
    assert uw.load(tmp_path / "model.fit").predict(ROWS).equals(fit.predict(ROWS))
