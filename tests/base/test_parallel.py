"""The order in which parallel calls run their tasks, and on which threads."""

import threading
from functools import partial
from itertools import product

import pytest

from upweight.base.parallel import map_ahead, map_parallel, run_pair, run_pipeline


@pytest.mark.parametrize(("thread_count", "depth"), [(1, 1), (2, 1), (2, 3), (8, 3)])
def test_run_pipeline_respects_dependencies(thread_count, depth, monkeypatch):
    monkeypatch.setenv("UPWEIGHT_THREADS", str(thread_count))
    events, stages = [], [["a", "b", "c"], ["d", "e"]]

    def run_task(name, step):
        events.append(("start", name, step))
        threading.Event().wait(1e-4 * (name == "abcde"[step % 5]))  # releases the GIL
        events.append(("stop", name, step))

    run_pipeline([[partial(run_task, name) for name in names] for names in stages], 20, depth)

    assert len(events) == len(set(events)) == 2 * 5 * 20
    for index, (kind, name, step) in enumerate(events):
        required = [(name, step - 1), *((other, step - depth) for other in "abcde")]
        required += [(other, step) for other in stages[0] if name in stages[1]]
        if kind == "start":
            assert {("stop", *call) for call in required if call[1] >= 0} <= set(events[:index])


def test_run_pipeline_overlaps_stages(monkeypatch):
    monkeypatch.setenv("UPWEIGHT_THREADS", "2")
    barrier = threading.Barrier(2, timeout=30)  # raises unless both calls run concurrently
    stages = [lambda step: step == 1 and barrier.wait()], [lambda step: step or barrier.wait()]

    run_pipeline(stages, 2, 2)

    assert not barrier.broken


@pytest.mark.parametrize("failing_stage", [0, 1])
def test_run_pipeline_raises_task_error(failing_stage, monkeypatch):
    monkeypatch.setenv("UPWEIGHT_THREADS", "3")
    stages = [[lambda step: None] * 2, [lambda step: None]]
    stages[failing_stage].append(lambda step: 1 / (step - 2))

    with pytest.raises(ZeroDivisionError):
        run_pipeline(stages, 10, 2)


def test_waiting_thread_runs_nested_tasks_of_worker(monkeypatch):
    monkeypatch.setenv("UPWEIGHT_THREADS", "2")
    outer, inner = threading.Barrier(2, timeout=30), threading.Barrier(2, timeout=30)

    def run_nested_tasks():
        outer.wait()
        return map_parallel(lambda _: inner.wait(), range(2))  # needs the caller's thread too

    _, arrival_indices = run_pair(outer.wait, run_nested_tasks)

    assert sorted(arrival_indices) == [0, 1]


def test_map_parallel_keeps_order_in_deeply_nested_calls(monkeypatch):
    monkeypatch.setenv("UPWEIGHT_THREADS", "4")

    def list_paths(path):
        threading.Event().wait(1e-5)  # releases the GIL
        if len(path) == 4:
            return [path]
        return [
            leaf for part in map_parallel(list_paths, [path + c for c in "abc"]) for leaf in part
        ]

    assert list_paths("") == list(map("".join, product("abc", repeat=4)))


def test_map_ahead_computes_next_value_during_iteration(monkeypatch):
    monkeypatch.setenv("UPWEIGHT_THREADS", "2")
    calls, barrier = [], threading.Barrier(2, timeout=30)

    def square(item):
        calls.append(item)
        if item == 1:
            barrier.wait()
        return item * item

    values = map_ahead(square, range(4))
    assert next(values) == 0
    barrier.wait()
    assert calls == [0, 1]
    assert list(values) == [1, 4, 9]


@pytest.mark.parametrize("thread_count", [1, 2])
def test_map_ahead_yields_values_before_failing_item(thread_count, monkeypatch):
    monkeypatch.setenv("UPWEIGHT_THREADS", str(thread_count))
    values = map_ahead(lambda item: 2 // item, [2, 1, 0, 1])

    assert [next(values), next(values)] == [1, 2]
    with pytest.raises(ZeroDivisionError):
        next(values)
