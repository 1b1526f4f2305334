"""Connect to a Dask scheduler, or start a local cluster."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
lazy from multiprocessing import resource_tracker

lazy import dask
lazy import distributed

from upweight.base.errors import Arg, ParameterError, WorkerError, format_value
from upweight.base.executor import Client

_WORKER_ENVIRONMENT = {
    **{
        f"{library}_THREADS": 1
        for library in ("UPWEIGHT", "POLARS_MAX", "OMP_NUM", "OPENBLAS_NUM", "MKL_NUM")
    },
    # Dask's defaults release freed memory at once, so every chunk would page-fault it in again.
    "MALLOC_ARENA_MAX": 1,
    "MALLOC_TRIM_THRESHOLD_": 500_000_000,
    "MALLOC_MMAP_THRESHOLD_": 500_000_000,
    "_RJEM_MALLOC_CONF": "dirty_decay_ms:5000",
}
_LOCAL_CLUSTER_CONFIG = {
    "distributed.worker.multiprocessing-method": "spawn",  # polars deadlocks after a fork
    # These measurements cost CPU time, and there is no dashboard to display them.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.worker.memory.monitor-interval": "500ms",
    "distributed.admin.tick.interval": "500ms",
    "distributed.nanny.pre-spawn-environ": _WORKER_ENVIRONMENT,
}


@contextmanager
def connect_cluster(scheduler: str | None = None, workers: int | None = None) -> Iterator[Client]:
    """Open a Dask client for the duration of the block.

    Parameters
    ----------
    scheduler
        The address of a running scheduler.
    workers
        The number of single-threaded worker processes to start on the loopback interface.

    Yields
    ------
    Client
        None if neither parameter is given.

    Raises
    ------
    ParameterError
        If both parameters are given, or `workers` is below 1.
    WorkerError
        If Dask is not installed, or the scheduler is unreachable.
    """
    if scheduler is None and workers is None:
        yield None
        return
    if scheduler is not None and workers is not None:
        raise ParameterError(
            t"{Arg('scheduler')} and {Arg('workers')} each select a cluster.", hint="Pass one."
        )
    if workers is not None and workers < 1:
        raise ParameterError(parameter="workers", value=workers, expected="1 or more")
    if find_spec("distributed") is None:
        raise WorkerError("Dask is not installed.", hint='In a clone, run: pip install ".[dask]"')
    with _connect_scheduler(scheduler) if workers is None else _start_workers(workers) as client:
        yield client


def _connect_scheduler(address: str | None) -> Client:
    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise WorkerError(
            f"Cannot reach a Dask scheduler at {format_value(address)}: {error}",
            parameter="scheduler",
            value=address,
            hint="Pass the address that `dask scheduler` printed, such as tcp://host:8786.",
        ) from error


@contextmanager
def _start_workers(worker_count: int) -> Iterator[Client]:
    # Resolve the lazy import first: it loads defaults, which `config.set` would remove on exit.
    create_cluster = distributed.LocalCluster
    # Dask sets the workers' variables in this process: at startup, and on each worker restart.
    with dask.config.set(_LOCAL_CLUSTER_CONFIG), _restore_worker_variables():
        with _restore_worker_variables(), _block_interrupts():
            cluster = create_cluster(
                n_workers=worker_count,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs="ERROR",
            )
        with (
            cluster,
            distributed.Client(cluster, set_as_default=False, direct_to_workers=True) as client,
        ):
            yield client


@contextmanager
def _restore_worker_variables() -> Iterator[None]:
    """On exit, restore only the environment variables that spawning a worker sets."""
    names = [*_WORKER_ENVIRONMENT, "PYTHONHASHSEED", "PYTHONWARNINGS", "__DASK_PARENT_PID"]
    previous_values = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _block_interrupts() -> Iterator[None]:
    """Processes spawned in the block inherit a blocked SIGINT, and so print no traceback on it."""
    if os.name != "posix":
        yield
        return
    os.environ["PYTHONWARNINGS"] = "ignore:::multiprocessing.resource_tracker"
    resource_tracker.ensure_running()  # first, because starting it unblocks the signal
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
