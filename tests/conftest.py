"""Fixtures that several files share."""

from types import SimpleNamespace

import pytest

# Collecting its doctests would import it twice, and declare its stored class twice.
collect_ignore = ["custom_experts.py"]


def pytest_addoption(parser):
    parser.addoption("--refresh-docs", action="store_true", help="Rewrite the manual's outputs.")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a directory that holds sales.csv, and checks its exit status."""
    from commands import SALES

    from upweight.cli import main

    monkeypatch.chdir(tmp_path)
    SALES.write_csv("sales.csv")

    def run(line, *arguments, status=0):
        actual_status = main([*line.split(), *arguments])
        out, err = capsys.readouterr()
        assert actual_status == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def without_structure(monkeypatch):
    """Omits the structure stage, which would mask the effect of an earlier stage."""
    from upweight.models.structured import StructuredModel

    monkeypatch.setattr(StructuredModel, "create", lambda model, *_: model)
