"""The `compile` command.

Each feature compiles its kernels on first use, and says so. `upweight compile` compiles them all,
on every core, for an image build or a CI cache. Kernels are cached in the package's `__pycache__`,
in the user's cache directory if the install is read-only, or under `NUMBA_CACHE_DIR` if that is
set. If no location is writable, every run compiles. A cache can be copied elsewhere. It is specific
to the package's source and the CPU type: to share it among different machines, set `NUMBA_CPU_NAME`
to a common one, such as `x86-64-v3`, when compiling and when running.

Processes that share a cache compile each kernel once between them. The first run of the default
model compiles in a second Python process too, unless `UPWEIGHT_THREADS` is 1.
"""

import os
lazy from concurrent.futures import ProcessPoolExecutor
lazy from multiprocessing import get_context

from upweight.base.errors import FileError
from upweight.cli.messages import print_status
lazy from upweight.base.jit.cache import get_cache_directories
lazy from upweight.base.parallel import get_thread_count
lazy from upweight.base.progress import track_progress
lazy from upweight.cli.workloads import WORKLOADS, run_workload


def run_compile() -> None:
    """Compile every kernel now, so that no later run has to. For container images and CI."""
    for directory in get_cache_directories():
        try:
            directory.mkdir(parents=True, exist_ok=True)
        except OSError:
            continue
        if os.access(directory, os.W_OK):
            break
    else:
        raise FileError(
            f"The kernel cache {directory} is not writable.",
            path=directory,
            hint="Set NUMBA_CACHE_DIR to a writable directory, here and wherever upweight runs.",
        )
    # Numba compiles under one lock per process, so threads would not help.
    with (
        ProcessPoolExecutor(min(get_thread_count(), len(WORKLOADS)), get_context("spawn")) as pool,
        track_progress("Compiling", len(WORKLOADS)) as advance,
    ):
        for _ in pool.map(run_workload, WORKLOADS):
            advance(1)
    run_workload("default")  # fills the bytecode cache, which a read-only image could not
    print_status(f"The kernels are compiled for this CPU type, in {directory}.")
