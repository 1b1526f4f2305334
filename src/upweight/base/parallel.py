"""Run kernels on several threads. Results never depend on the thread count."""

import os
from collections.abc import Callable, Generator, Sequence
from functools import cache, partial
from threading import Lock
from typing import Any

from upweight.base.errors import ParameterError, format_value
from upweight.base.thread_pool import TaskGroup, ThreadPool


def get_thread_count() -> int:
    """Return `UPWEIGHT_THREADS`, or else the number of cores that this process may use."""
    if not (requested := os.environ.get("UPWEIGHT_THREADS")):
        return os.process_cpu_count() or 1
    if not requested.isdecimal() or int(requested) < 1:
        raise ParameterError(
            f"UPWEIGHT_THREADS is {format_value(requested)}.", hint="Set it to 1 or more."
        )
    return int(requested)


def _get_pool(use_threads: bool) -> ThreadPool | None:
    """Return this process's pool, or None if every call must run on the calling thread."""
    worker_count = get_thread_count() - 1 if use_threads else 0
    return _create_pool(os.getpid(), worker_count) if worker_count else None


@cache
def _create_pool(process_id: int, worker_count: int) -> ThreadPool:
    """Return one pool per process, since threads do not survive a fork."""
    return ThreadPool(worker_count)


def map_parallel[Item, Value](
    function: Callable[[Item], Value], items: Sequence[Item], use_threads: bool = True
) -> list[Value]:
    """Apply `function` to `items`. The caller runs tasks too, so nested calls cannot deadlock."""
    if not (pool := _get_pool(use_threads and len(items) > 1)):
        return [function(item) for item in items]
    with TaskGroup(pool) as group:
        tasks = [group.submit(partial(function, item)) for item in items[1:]]
        first_value = function(items[0])
    return [first_value, *(task.value for task in tasks)]


def map_ahead[Item, Value](
    function: Callable[[Item], Value], items: Sequence[Item], use_threads: bool = True
) -> Generator[Value]:
    """Yield `function(item)` in order, computing the next value while the caller uses this one.

    Calls of `function` never overlap. Close the generator to wait for a call that is in progress.
    """
    if not (pool := _get_pool(use_threads and len(items) > 1)):
        yield from map(function, items)
        return
    value = function(items[0])
    for item in items[1:]:
        with TaskGroup(pool) as group:
            task = group.submit(partial(function, item))
            yield value
        value = task.value
    yield value


def run_pair[First, Second](
    first: Callable[[], First], second: Callable[[], Second], use_threads: bool = True
) -> tuple[First, Second]:
    """Return both results. `first` runs on this thread, and `second` on any."""
    functions: list[Callable[[], Any]] = [first, second]
    first_result, second_result = map_parallel(lambda function: function(), functions, use_threads)
    return first_result, second_result


def run_pipeline(
    stages: Sequence[Sequence[Callable[[int], object]]],
    step_count: int,
    depth: int,
    use_threads: bool = True,
) -> None:
    """Call every task with the steps 0, 1, ... in order, overlapping stages on several threads.

    Parameters
    ----------
    stages
        The tasks of each stage. A task runs a step after every task of earlier stages has.
    step_count
        The number of steps.
    depth
        Step k starts after step k - `depth` is complete, so they may share a buffer.
    use_threads
        If False, every call runs on this thread.
    """
    tasks = [task for stage in stages for task in stage]
    if not (pool := _get_pool(use_threads and len(tasks) > 1)):
        for step in range(step_count):
            for task in tasks:
                task(step)
        return
    # The tasks before this index belong to earlier stages.
    upstream_stops = [sum(map(len, stages[:k])) for k, stage in enumerate(stages) for _ in stage]
    next_steps, idle_tasks, lock = [0] * len(tasks), set(range(len(tasks))), Lock()

    def submit_ready_tasks() -> None:
        stop_step = min(step_count, min(next_steps) + depth)
        for index in sorted(idle_tasks, key=next_steps.__getitem__):
            if next_steps[index] < min([stop_step, *next_steps[: upstream_stops[index]]]):
                idle_tasks.remove(index)
                group.submit(partial(run_step, index))

    def run_step(index: int) -> None:
        tasks[index](next_steps[index])
        with lock:
            next_steps[index] += 1
            idle_tasks.add(index)
            submit_ready_tasks()

    try:
        with TaskGroup(pool) as group, lock:
            submit_ready_tasks()
    finally:
        tasks.clear()  # the closures form a cycle, which would retain the tasks' buffers
