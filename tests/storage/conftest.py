"""Fits and saved files that the storage tests share."""

import pytest
from archives import ROWS, fit_workflow
from saved import make


@pytest.fixture(scope="session")
def fits():
    """One fit for each kind of model."""
    return {case: make.fit_case(case) for case in make.MODEL_CASES}


@pytest.fixture(scope="session")
def saved_directory(fits, tmp_path_factory):
    """A directory with a file for each of `fits`."""
    directory = tmp_path_factory.mktemp("saved")
    for case, fit in fits.items():
        fit.save(directory / f"{case}.uw")
    return directory


@pytest.fixture
def path(tmp_path):
    """The path of a small saved fit."""
    fit_workflow(ROWS, decay=10).save(tmp_path / "fit.uw")
    return tmp_path / "fit.uw"
