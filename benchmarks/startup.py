"""The first run in a new environment, and a later command on a small table, as whole processes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from benchmarks.core import run_polars_online
from benchmarks.harness import Comparison, measure_interleaved, measure_seconds
from benchmarks.tables import make_drifting_table


def run_comparisons() -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as directory:
        # Installing a package compiles its bytecode, which a source tree may lack.
        environment = os.environ | {
            "NUMBA_CACHE_DIR": f"{directory}/kernels",
            "PYTHONPYCACHEPREFIX": f"{directory}/bytecode",
            "PYTHONDONTWRITEBYTECODE": "",
        }

        def run_python(*arguments: str, **variables: str) -> None:
            command, variables = [sys.executable, *arguments], environment | variables
            subprocess.run(command, cwd=directory, env=variables, check=True, capture_output=True)

        def run_cold_demo() -> None:
            run_python("-m", "upweight", "demo", NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=directory))

        import_libraries = partial(run_python, "-c", "import pandas, sklearn.linear_model")
        demo_seconds, import_seconds = measure_interleaved(
            run_cold_demo, import_libraries, budget=10
        )
        yield Comparison(
            "demo, empty kernel cache",
            "import sklearn, pandas",
            demo_seconds,
            import_seconds,
            1 / 5,
        )

        table = make_drifting_table(1000, 10)
        table.write_parquet(f"{directory}/table.parquet")
        command = "-m upweight backtest table.parquet --time time --target y"
        peer_code = "import polars_online, polars; polars.read_parquet('table.parquet')"
        command_seconds, peer_seconds = measure_interleaved(
            partial(run_python, *command.split()), partial(run_python, "-c", peer_code), budget=4
        )
        peer_seconds += measure_seconds(partial(run_polars_online, table))
        yield Comparison(
            "backtest command, 1,000 rows", "polars-online", command_seconds, peer_seconds, 1 / 1.5
        )
