"""Commands give the same output when their libraries import lazily, and import less."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
from upweight.cli import main
assert main() == 0
print(*sys.modules, file=sys.stderr)
"""


@pytest.mark.parametrize(
    "command",
    [
        "drift sales.csv --time day --target units --group store",
        "track sales.csv --time day --group store --x unit_price --y units",
    ],
)
def test_command_imports_few_library_modules(command, run):
    arguments = [sys.executable, "-c", SCRIPT, *command.split()]
    process = subprocess.run(arguments, capture_output=True, text=True, check=True)

    assert process.stdout == run(command).out
    assert not {"polars.sql", "scipy.optimize._linprog", "scipy.sparse.linalg"} & {
        *process.stderr.split()
    }
