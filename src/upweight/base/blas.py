"""Keep BLAS on the calling thread while this package's own threads use the cores.

After even a small product, OpenBLAS's threads spin for about 0.1 s, and so take those cores. NumPy
and SciPy each have their own threads, which also slow each other when their calls alternate.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock
from typing import Any

import numpy as np  # noqa: F401  (loads the library to limit)
lazy from threadpoolctl import ThreadpoolController

_lock, _restore_limits = Lock(), ExitStack()
_caller_count = 0


@cache
def _find_libraries(has_scipy: bool) -> Any:
    """Search again once SciPy has loaded its own copy."""
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads(is_enabled: bool = True) -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so the last caller to exit lifts it."""
    global _caller_count
    if not is_enabled:
        yield
        return
    with _lock:
        if not _caller_count:
            libraries = _find_libraries("scipy.linalg" in sys.modules)
            _restore_limits.enter_context(libraries.limit(limits=1))
        _caller_count += 1
    try:
        yield
    finally:
        with _lock:
            _caller_count -= 1
            if not _caller_count:
                _restore_limits.close()
