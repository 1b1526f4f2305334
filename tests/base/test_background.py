import subprocess
import sys
import time

import pytest

from upweight.base.background import start_background_module


def test_background_module_runs_from_the_callers_search_path(tmp_path, monkeypatch):
    output_path = tmp_path / "output"
    (tmp_path / "job.py").write_text(f"open({str(output_path)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("UPWEIGHT_THREADS", "2")

    start_background_module("job")

    deadline = time.monotonic() + 60
    while not output_path.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert output_path.exists()


@pytest.mark.parametrize(("thread_count", "executable"), [("1", "python"), ("2", "host_program")])
def test_no_process_starts_on_one_core_or_in_a_host_program(thread_count, executable, monkeypatch):
    monkeypatch.setenv("UPWEIGHT_THREADS", thread_count)
    monkeypatch.setattr(sys, "executable", executable)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("A process started."))

    start_background_module("job")
