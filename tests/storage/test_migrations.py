"""Released files migrate to the current classes. Loading runs no kernel, so this is quick."""

from zipfile import ZipFile

import pytest
from saved import make

import upweight as uw

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

FIXTURES = sorted(make.SAVED_DIRECTORY.glob("*/*.uw"))


@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_released_file_loads_and_saves(path, tmp_path):
    first, second = tmp_path / "first.uw", tmp_path / "second.uw"
    uw.load(path, trusted=[make.Center]).save(first)
    uw.load(first, trusted=[make.Center]).save(second)

    with ZipFile(first) as expected, ZipFile(second) as actual:
        assert actual.read("upweight.json") == expected.read("upweight.json")
