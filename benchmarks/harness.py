"""Timing and peak memory, always beside a peer in the same run."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import polars as pl

EXTERNAL_PYTHON = os.environ.get("UPWEIGHT_PEER_PYTHON") or str(
    Path(__file__).parents[1] / ".venv-peers-3.14" / "bin" / "python"
)
_MIN_ROUND_SECONDS = 0.05  # seconds; a quicker job is repeated
_PAUSE_SECONDS = 0.1  # BLAS threads go on spinning after a job, and would slow the next


@dataclass(frozen=True)
class Comparison:
    """One job, measured for upweight and for a peer (or a budget), in the same unit."""

    job: str
    peer: str
    upweight_cost: float
    peer_cost: float
    target: float  # the least acceptable `peer_cost / upweight_cost`
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return self.peer_cost / self.upweight_cost


def measure_seconds(
    function: Callable[[], object], *, warm: bool = True, budget: float = 1.5
) -> float:
    return measure_interleaved(function, warm=warm, budget=budget)[0]


def measure_interleaved(
    *jobs: Callable[[], object], warm: bool = True, budget: float = 1.5
) -> list[float]:
    """Return each job's best time. Interleaving exposes all jobs to the same machine load.

    There are up to seven rounds, or fewer once `budget` seconds are spent on each job.
    """
    for function in jobs if warm else ():
        function()
    best, end = [float("inf")] * len(jobs), time.perf_counter() + budget * len(jobs)
    for _ in range(7):
        for index, function in enumerate(jobs):
            time.sleep(_PAUSE_SECONDS * (len(jobs) > 1))
            round_end = time.perf_counter() + _MIN_ROUND_SECONDS
            while (start := time.perf_counter()) < round_end:
                function()
                best[index] = min(best[index], time.perf_counter() - start)
        if time.perf_counter() > end:
            break
    return best


def has_external_peers() -> bool:
    """Return whether the interpreter of `run_external_peer` is installed."""
    return shutil.which(EXTERNAL_PYTHON) is not None


@contextmanager
def start_external_peer(
    job: str, table: pl.DataFrame
) -> Iterator[tuple[Callable[[], object], pl.DataFrame]]:
    """Yield a function that reruns a function of `external_peers.py`, and its first output."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "in.parquet"), Path(directory, "out.parquet")
        table.write_parquet(input_path)
        script = Path(__file__).with_name("external_peers.py")
        command = [EXTERNAL_PYTHON, script, job, input_path, output_path]
        with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

            def run_job() -> None:
                process.stdin.write(b"\n")
                if not process.stdout.readline():
                    raise subprocess.CalledProcessError(process.wait(), command)

            run_job()
            yield run_job, pl.read_parquet(output_path)


def run_external_peer(job: str, table: pl.DataFrame) -> tuple[float, pl.DataFrame]:
    """Return the warm time and the output of a function of `external_peers.py`."""
    with start_external_peer(job, table) as (run_job, output):
        return measure_seconds(run_job, warm=False), output


def measure_peak_megabytes(code: str) -> float:
    """The peak resident memory of a fresh Linux process that runs `code`."""
    report = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    process = subprocess.run(
        [sys.executable, "-c", code + report], check=True, capture_output=True, text=True
    )
    return int(process.stdout.split()[-1]) / 1024
