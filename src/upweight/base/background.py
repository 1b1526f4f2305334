"""Run optional work in a second Python process."""

import atexit
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
lazy import subprocess

from upweight.base.parallel import get_thread_count


def start_background_module(module_name: str) -> None:
    """Run `python -m module_name` until it or this process exits, if there is a second core.

    Unlike `multiprocessing`, this never imports the caller's script, and works in a daemon process
    such as a Dask worker. The module's output and failures are ignored.
    """
    # In an embedded or frozen interpreter, `sys.executable` is the host application.
    is_python = Path(sys.executable or "").name.lower().startswith("python")
    if get_thread_count() == 1 or not is_python:
        return
    search_path = os.pathsep.join(os.path.abspath(path) for path in sys.path if path)
    with suppress(OSError):
        process = subprocess.Popen(
            [sys.executable, "-Pm", module_name],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": search_path, "UPWEIGHT_THREADS": "1"},
        )
        atexit.register(process.kill)
        threading.Thread(target=process.wait, daemon=True).start()
