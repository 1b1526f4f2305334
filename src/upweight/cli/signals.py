"""Terminate the process immediately on SIGINT.

A `KeyboardInterrupt` would wait for worker threads to finish, and numba's compiler can swallow it.
"""

import os
import signal
import socket
import threading
import time
from types import FrameType

from upweight.base.atomic_write import remove_temporary_paths

_HANDLER_TIMEOUT_SECONDS = 0.3


def install_interrupt_handler() -> None:
    """Handle SIGINT, unless it is ignored, as it is in a shell's background job."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        return
    signal.signal(signal.SIGINT, _handle_interrupt)
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())
    threading.Thread(target=_run_watchdog, args=(receiver,), daemon=True).start()


def _handle_interrupt(signal_number: int, frame: FrameType | None) -> None:
    """Re-raise the signal: a shell aborts an enclosing loop only if the child died of SIGINT."""
    _clean_up()
    signal.signal(signal_number, signal.SIG_DFL)
    signal.raise_signal(signal_number)


def _run_watchdog(receiver: socket.socket) -> None:
    """Exit if the handler does not run in time, as when the main thread is in native code."""
    while signal.SIGINT not in receiver.recv(64):
        pass
    time.sleep(_HANDLER_TIMEOUT_SECONDS)
    _clean_up()
    os._exit(130)


def _clean_up() -> None:
    remove_temporary_paths()
    os.write(2, b"\nInterrupted.\n")
