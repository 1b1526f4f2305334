import subprocess
import sys

from upweight.cli import compile_command


def test_compile_reports_cache_directory(run, monkeypatch):
    # `python run.py test` has already run every workload.
    monkeypatch.setattr(compile_command, "WORKLOADS", ["tracking", "half-life"])

    assert "The kernels are compiled" in run("compile").err


def test_compile_rejects_unwritable_cache(run, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "sales.csv"))

    assert "is not writable" in run("compile", status=1).err


def test_precompile_reaches_later_kernels_without_the_linear_kernel():
    script = """
import runpy
runpy.run_module("upweight.cli.precompile", run_name="__main__")
from upweight.ensemble.aggregator_kernel import aggregate_block
from upweight.experts.linear.kernel import run_linear_kernel
print(len(run_linear_kernel.entry_points), len(aggregate_block.entry_points))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["1", "1"]
