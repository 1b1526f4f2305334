"""Saves are atomic, and corrupt, invalid or oversized files are rejected."""

import pickle
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from archives import (
    ROWS,
    expect_error,
    fit_workflow,
    read_members,
    rewrite_document,
    start_python,
    write_members,
)

import upweight as uw
from upweight import storage
from upweight.base import limits
from upweight.storage import archive


def test_killed_save_preserves_previous_file(path):
    code = """if True:
        import contextlib, sys, time, upweight as uw
        from upweight import storage
        from upweight.storage import file_pair

        class BlockingFile:
            def __init__(self, file):
                self.file = file

            def write(self, data):
                self.file.write(data[: len(data) // 2])
                self.file.flush()
                print("half written", flush=True)
                time.sleep(60)

        @contextlib.contextmanager
        def open_blocking(path, real=file_pair.atomic_write):
            with real(path) as file:
                yield BlockingFile(file)

        file_pair.atomic_write = open_blocking
        storage.save(uw.load(sys.argv[1]), sys.argv[1], {"is_new": True})
    """
    with start_python(code, path) as process:
        output = process.stdout.readline()
        process.kill()
    fit, extra = storage.load_with_extra(path)

    assert (output, extra) == ("half written\n", {})
    assert fit.predict(ROWS).equals(fit_workflow(ROWS, decay=10).predict(ROWS))


def corrupt_bytes(original, rng):
    data, (first, stop) = bytearray(original), np.sort(rng.choice(len(original), 2, replace=False))
    match rng.integers(7):
        case 0:
            data[first] ^= 1 << rng.integers(8)
        case 1:
            data[rng.integers(-400, 60)] ^= 1 << rng.integers(8)  # the zip's own records
        case 2:
            del data[first:]
        case 3:
            del data[first:stop]
        case 4:
            data[first:stop] = rng.bytes(stop - first + 1)
        case 5:
            data += data[first:stop]
        case _:
            data = data.replace(b"\n", b"\r\n")
    return data


@pytest.mark.parametrize("case", ["auto", "window", "trees", "regressor", "forecast"])
def test_load_rejects_corruption_before_parsing(case, saved_directory, tmp_path, monkeypatch):
    original, rng = (saved_directory / f"{case}.uw").read_bytes(), np.random.default_rng(0)
    monkeypatch.setattr(zipfile.ZipFile, "__init__", lambda *_: pytest.fail("It was parsed."))
    for data in [b"", original[:-1], *(corrupt_bytes(original, rng) for _ in range(200))]:
        (tmp_path / "damaged.uw").write_bytes(data)
        with expect_error(r"damaged\.uw.*altered"):
            uw.load(tmp_path / "damaged.uw")


def test_load_rejects_edited_archive(path):
    members = read_members(path)
    with zipfile.ZipFile(path, "w") as file:
        for name, data in members.items():
            file.writestr(name, data.replace(b'"x0"', b'"x9"'))

    with expect_error("altered"):
        uw.load(path)


@pytest.mark.parametrize(
    "entries",
    [
        {"format": archive.FORMAT + 1},
        {"fit": {"object": ["Oracle", {}]}},
        {"fit": {"object": ["Fit", {"hunch": 1}]}},
        {"fit": {"tensor": 1}},
    ],
    ids=str,
)
def test_load_rejects_newer_release(entries, path):
    rewrite_document(path, release="99.0", **entries)

    with expect_error(r"newer release.*'99\.0'.*Upgrade"):
        uw.load(path)


@pytest.mark.parametrize(
    "node",
    [
        {"array": [0, "<f8", [10**12], "C"]},
        {"array": [10**6, "<f8", [0], "C"]},
        {"array": [0, "|O", [0], "C"]},
        {"object": ["Fit", {}]},
        {"same": 5},
        {"type": ["Object"]},
        {"estimator": 0},
        {},
        7,
    ],
    ids=str,
)
def test_load_rejects_invalid_node(node, path):
    rewrite_document(path, fit=node)

    with expect_error("not a valid saved fit"):
        uw.load(path)


@pytest.mark.parametrize("case", ["object", "own"])
def test_class_name_in_file_is_not_imported(case, path, monkeypatch):
    (path.parent / "planted.py").write_text("class Step: pass")
    monkeypatch.syspath_prepend(path.parent)
    rewrite_document(path, fit={case: ["planted.Step", {}]})
    with expect_error("planted"):
        uw.load(path)

    assert "planted" not in sys.modules


def test_load_rejects_other_file_types(path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (path.parent / "ran",)

    for data in pickle.dumps(Marker()), b"date,sales\n2024-01-01,3\n":
        path.write_bytes(data)
        with expect_error("not a saved fit"):
            uw.load(path)
    for other in path.parent, path.parent / "absent.uw":
        with expect_error("Cannot read"):
            uw.load(other)
    with expect_error("expected a file path"):
        uw.load(None)

    assert not (path.parent / "ran").exists()


@pytest.mark.parametrize(
    ("limit", "member"),
    [("MAX_SAVED_FIT_BYTES", "parts/0"), ("MAX_SAVED_TEXT_BYTES", "upweight.json")],
)
def test_size_limit_is_checked_before_decompression(limit, member, path, monkeypatch):
    fit, members = uw.load(path), read_members(path)
    write_members(path, members | {member: members[member] + b" " * 20_000_000})
    monkeypatch.setattr(limits, limit, 10_000_000)
    tracemalloc.start()
    with expect_error("unpacks to 2. MB.*limit.* 10 MB"):
        uw.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 3_000_000
    with expect_error("This fit unpacks"):
        storage.save(fit, path, {"text": " " * 11_000_000})
