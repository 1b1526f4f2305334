"""A thread pool in which a thread that waits for its tasks runs queued ones.

Parallel calls nest: a model's stages overlap, and each splits its own work. With a
`ThreadPoolExecutor`, a core would idle whenever a thread waits for an outer task.
"""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from threading import Condition, Thread, get_ident, local
from typing import Any, Self

# The user's thread from which a task descends. It never runs another user thread's tasks.
_owner: ContextVar[int] = ContextVar("owner")
_thread_state = local()


class Task[Value]:
    """One call, in a copy of its submitter's context. `value` is set once its group has exited."""

    value: Value

    def __init__(self, function: Callable[[], Value], group: TaskGroup) -> None:
        self.function, self.group, self.context = function, group, copy_context()
        self.context.run(_owner.set, group.owner)


class ThreadPool:
    """A first-in, first-out queue of tasks, and `worker_count` daemon threads that run them."""

    def __init__(self, worker_count: int) -> None:
        self.condition = Condition()  # guards `queue` and the groups' counts
        self.queue: deque[Task[Any]] = deque()
        for index in range(worker_count):
            Thread(target=self._run_worker, name=f"upweight_{index}", daemon=True).start()

    def run_task(self, task: Task[Any]) -> None:
        """Run a dequeued task, unless its group has failed. Its error goes to the group."""
        group = task.group
        try:
            if group.error is None:
                task.value = task.context.run(task.function)
        except BaseException as error:
            group.error = group.error or error
        finally:
            with self.condition:
                group.pending_count -= 1
                if not group.pending_count:
                    self.condition.notify_all()

    def _run_worker(self) -> None:
        while True:
            self.run_task(self._wait_for_task())

    def _wait_for_task(self) -> Task[Any]:
        with self.condition:
            self.condition.wait_for(lambda: self.queue)
            return self.queue.popleft()


class TaskGroup:
    """A context manager whose exit waits for its tasks, and raises the first error among them.

    After an error, in a task or in the `with` block, tasks that have not started are skipped.
    """

    def __init__(self, pool: ThreadPool) -> None:
        self.pool, self.owner = pool, _owner.get(get_ident())
        self.pending_count = 0
        self.error: BaseException | None = None

    def submit[Value](self, function: Callable[[], Value]) -> Task[Value]:
        """Queue a call. A task may submit further ones to its own group."""
        task = Task(function, self)
        with self.pool.condition:
            self.pending_count += 1
            self.pool.queue.append(task)
            self.pool.condition.notify_all()
        return task

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.error = error or self.error
        is_nested = getattr(_thread_state, "is_helping", False)
        try:
            while task := self._wait_for_task(is_nested):
                _thread_state.is_helping = is_nested or task.group is not self
                self.pool.run_task(task)
                if not isinstance(task.group.error, Exception | None):  # such as Ctrl+C
                    self.error = self.error or task.group.error
        except BaseException as interrupt:
            self.error = interrupt
            raise
        finally:
            _thread_state.is_helping = is_nested
        if self.error and not error:
            raise self.error

    def _wait_for_task(self, is_nested: bool) -> Task[Any] | None:
        """Dequeue a task of this group, or else of its owner. Return None once all have ended.

        Within another group's task, only this group's are taken, which bounds the stack's depth.
        """
        queue = self.pool.queue
        with self.pool.condition:
            while self.pending_count:
                task = next((each for each in queue if each.group is self), None)
                if not (task or is_nested or self.error):
                    task = next((each for each in queue if each.group.owner == self.owner), None)
                if task:
                    queue.remove(task)
                    return task
                self.pool.condition.wait()
        return None
