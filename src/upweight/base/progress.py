"""A one-line progress bar on standard error for long-running calls."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

lazy from rich.console import Console
lazy from rich.progress_bar import ProgressBar
lazy from rich.segment import Segments
lazy from rich.table import Table

DISPLAY_DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.2
_BAR_WIDTH = 24


@dataclass(eq=False)
class _Task:
    title: str
    total: float | None
    completed: float = 0
    start_time: float = field(default_factory=time.monotonic)

    def advance(self, amount: float = 1) -> None:
        with _lock:
            self.completed += amount

    def __rich__(self) -> Table:
        grid, elapsed = Table.grid(padding=(0, 1)), f"{time.monotonic() - self.start_time:.0f}s"
        if self.total:
            bar = ProgressBar(self.total, self.completed, width=_BAR_WIDTH)
            grid.add_row(self.title, bar, f"{bar.percentage_completed:3.0f}%", elapsed)
        else:
            grid.add_row(f"{self.title}...", elapsed)
        return grid


_lock = threading.RLock()
_tasks: list[_Task] = []  # oldest first
_drawn_width = 0


@contextmanager
def track_progress(title: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Display a progress bar while the block runs, and erase it afterwards.

    Nothing is displayed for the first `DISPLAY_DELAY_SECONDS`, or outside a terminal or notebook.
    Among nested or concurrent tasks, the oldest one with a `total` is displayed.

    Parameters
    ----------
    title
        The label of the bar.
    total
        The amount of work. If None, only the elapsed time is displayed.

    Yields
    ------
    callable
        Adds its argument to the completed amount. It is thread-safe.

    Examples
    --------
    >>> with track_progress("Counting", 3) as advance:
    ...     advance(3)
    """
    task = _Task(title, total)
    if not _is_interactive():
        yield task.advance
        return
    finished = threading.Event()
    with _lock:
        _tasks.append(task)
    try:
        threading.Thread(target=_refresh_until, args=(finished,), daemon=True).start()
        yield task.advance
    finally:
        with _lock:
            finished.set()
            _tasks.remove(task)
            _erase_bar()


def print_status(line: str) -> None:
    """Write `line` to standard error, after erasing any progress bar."""
    with _lock:
        _erase_bar()
        print(line, file=sys.stderr, flush=True)


def _is_interactive() -> bool:
    stream = sys.stderr
    is_notebook = type(stream).__module__.startswith(("ipykernel", "marimo"))
    return is_notebook or (stream is not None and stream.isatty())


def _refresh_until(finished: threading.Event) -> None:
    """Redraw the bar with carriage returns.

    rich's `Live` needs ipywidgets in a notebook, and leaves the cursor hidden after a signal.
    """
    global _drawn_width
    if finished.wait(DISPLAY_DELAY_SECONDS):
        return
    console = Console(stderr=True, force_jupyter=False, highlight=False)
    while not finished.is_set():
        with _lock:
            if not finished.is_set():
                task = next((task for task in _tasks if task.total), _tasks[-1])
                _drawn_width = console.width - 1
                line = console.render_lines(task, console.options.update_width(_drawn_width))[0]
                sys.stderr.write("\r")
                console.print(Segments(line), end="")
        finished.wait(_REFRESH_SECONDS)


def _erase_bar() -> None:
    global _drawn_width
    if _drawn_width:
        print("\r" + " " * _drawn_width, end="\r", file=sys.stderr, flush=True)
        _drawn_width = 0
