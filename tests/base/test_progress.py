import io
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from upweight.base import progress


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


class NotebookStream(io.StringIO):
    __module__ = "ipykernel.iostream"


def wait_until_written(text, stream):
    for _ in range(2000):
        if text in stream.getvalue():
            return
        time.sleep(0.01)
    pytest.fail(f"{text!r} is not in {stream.getvalue()!r}")


@pytest.mark.parametrize("stream_class", [TerminalStream, NotebookStream])
def test_progress_draws_outer_task_on_one_line_and_erases_it(monkeypatch, stream_class):
    monkeypatch.setattr(sys, "stderr", stream := stream_class())
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0.05)
    with progress.track_progress("Backtest", 4000) as advance, progress.track_progress("Inner", 2):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(advance, [1] * 2000))
        wait_until_written(" 50%", stream)

    actual = stream.getvalue()
    assert "Backtest" in actual
    assert "━" * 12 in actual
    assert "\n" not in actual
    assert "Inner" not in actual
    assert actual.split("\r")[-2].isspace()


@pytest.mark.parametrize(("stream_class", "delay"), [(TerminalStream, 60), (io.StringIO, 0)])
def test_progress_is_silent_if_quick_or_redirected(monkeypatch, stream_class, delay):
    monkeypatch.setattr(sys, "stderr", stream := stream_class())
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", delay)
    with progress.track_progress("Backtest", 2) as advance:
        advance(1)
        time.sleep(0.05)

    assert stream.getvalue() == ""
