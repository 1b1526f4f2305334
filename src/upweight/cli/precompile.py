"""Compile the default model's later kernels, while a first run compiles the others."""

import gc
from contextlib import suppress

from upweight.base.errors import UpweightError
from upweight.base.jit import disable_kernel
from upweight.base.jit.frontend import register_runtime_symbols
from upweight.cli.lazy_libraries import defer_library_imports
lazy from upweight.cli.workloads import run_workload
lazy from upweight.experts.linear.kernel import run_linear_kernel
lazy from upweight.screening.envelope import screen_cells

if __name__ == "__main__":
    gc.set_threshold(600_000)
    defer_library_imports()
    register_runtime_symbols()  # initializes numba while the first run compiles the timeline
    disable_kernel(screen_cells)
    disable_kernel(run_linear_kernel)
    for name in "one series", "default":
        with suppress(UpweightError):  # without those kernels, there may be no prediction to score
            run_workload(name)
