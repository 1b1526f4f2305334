"""Run tasks on a Dask cluster. Dask schedules them, and repeats those of a lost worker."""

import pickle
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any, Protocol, runtime_checkable

lazy import cloudpickle
lazy import numpy as np
lazy from distributed import Future, KilledWorker
lazy from distributed.client import ClosedClientError
lazy from distributed.comm import CommClosedError

from upweight.base.errors import Arg, ParameterError, WorkerError, warn

# A `distributed.Client` or None. Dask is optional, so annotations cannot name the class.
type Client = Any
current_client: ContextVar[Client] = ContextVar("client", default=None)
_PENDING_TASKS_PER_THREAD = 2


@runtime_checkable
class _DaskClient(Protocol):
    def submit(self, function: Any, /) -> Any: ...
    def nthreads(self) -> Any: ...


def validate_client(client: Client) -> None:
    """Raise unless `client` is None or an open Dask client. Warn if it has no workers."""
    if client is None:
        return
    if not isinstance(client, _DaskClient):
        raise ParameterError(
            t"{Arg('client')} takes a dask.distributed.Client, but got {type(client).__name__}.",
            hint='Pass distributed.Client("tcp://host:8786"), or cluster.get_client().',
        )
    if not is_client_open(client):
        raise WorkerError(
            "The Dask client is closed.", hint=t"Open another, or omit {Arg('client')}."
        )
    with _translate_cluster_errors():
        if not client.nthreads():
            warn("The Dask cluster has no workers. Tasks will wait until one joins.")


def is_client_open(client: Client) -> bool:
    return bool(client.status == "running")


@contextmanager
def use_client(client: Client) -> Iterator[None]:
    """Set `current_client`, on whose workers the retrained models may train."""
    with current_client.set(client):
        yield


def count_worker_threads(client: Client) -> int:
    with _translate_cluster_errors():
        return max(1, int(sum(client.nthreads().values())))


def get_max_pending_tasks(client: Client) -> int:
    """Return a task count that keeps every worker busy and bounds the unconsumed results."""
    return _PENDING_TASKS_PER_THREAD * count_worker_threads(client)


def split_into_tasks(
    client: Client, items: range, max_length: int, taper: bool = False
) -> Iterator[range]:
    """Split `items` into consecutive ranges, one per task, to amortize Dask's per-task overhead.

    With `taper`, the ranges shorten toward the end, so that the workers finish together.
    """
    task_count, remaining = get_max_pending_tasks(client), items
    while remaining:
        length = min(-(-len(remaining if taper else items) // task_count), max_length)
        yield remaining[:length]
        remaining = remaining[length:]


def submit_task(
    client: Client, function: Callable[..., Any], *arguments: Any, priority: int = 0
) -> Any:
    """Return a future of `function(*arguments)`.

    A future among `arguments` is replaced by its result. The others are pickled now, so the task
    gets private copies, and the scheduler does not traverse them.
    """
    futures = {index: item for index, item in enumerate(arguments) if isinstance(item, Future)}
    values = [None if index in futures else item for index, item in enumerate(arguments)]
    # Dask sends an array without copying it, and would copy and search a bytes object.
    payload = np.frombuffer(cloudpickle.dumps((function, values)), np.uint8)
    key = f"upweight{function.__name__}-{uuid.uuid4().hex}"
    with _translate_cluster_errors():
        return client.submit(
            _run_task, payload, tuple(futures), *futures.values(), key=key, priority=priority
        )


def resolve_future(item: Any) -> Any:
    """Return the result of a future, or any other `item` unchanged.

    Raises
    ------
    WorkerError
        If the task killed every worker that ran it, or the scheduler was lost.
    """
    with _translate_cluster_errors():
        return item.result() if isinstance(item, Future) else item


def map_ordered(
    client: Client,
    function: Callable[..., Any],
    tasks: Iterable[tuple[Any, ...]],
    priority: int = 0,
) -> Iterator[Any]:
    """Yield `function(*task)` for each task in order, with a bounded number pending."""
    futures = (submit_task(client, function, *task, priority=priority) for task in tasks)
    pending = deque(islice(futures, get_max_pending_tasks(client)))
    while pending:
        pending.extend(islice(futures, 1))
        yield resolve_future(pending.popleft())


def _run_task(payload: Any, future_indices: tuple[int, ...], *results: Any) -> Any:
    function, arguments = pickle.loads(payload)
    for index, result in zip(future_indices, results, strict=True):
        arguments[index] = result
    return function(*arguments)


@contextmanager
def _translate_cluster_errors() -> Iterator[None]:
    try:
        yield
    except KilledWorker as error:
        raise WorkerError(
            "Every Dask worker that ran one of the tasks died, most likely from lack of memory.",
            hint=t"Use fewer workers with more memory each, or a smaller {Arg('chunk_rows')}.",
        ) from error
    except (CancelledError, ClosedClientError, CommClosedError) as error:
        raise WorkerError(
            "The Dask scheduler was lost, or cancelled the tasks.",
            hint="Check its log, and run again.",
        ) from error
