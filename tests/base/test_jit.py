"""Kernel calls, and the kernel cache on a copy of the compiler in a package of its own."""

import os
import pickle
import pickletools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import pytest

from upweight.base import jit
from upweight.screening.envelope import screen_cells

KERNEL_SOURCE = """
import math
from package import constants
from package.base.jit import kernel

@kernel
def scale(value):
    return constants.FACTOR * value

@kernel
def compute_factorial(count):
    return int(math.gamma(count + 1.0) + 0.5)
"""
SCRIPT = """
import sys
from package.base import jit
from package.kernels import compute_factorial, scale
compiled = []
with jit.observe_compilation(compiled.append):
    print(scale(10), len(compiled) == 0)
"""


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "site" / "package"
    (directory / "base" / "jit").mkdir(parents=True)
    for path in Path(jit.__file__).parent.glob("*.py"):
        source = path.read_text().replace("from upweight.base.jit", "from package.base.jit")
        (directory / "base" / "jit" / path.name).write_text(source)
    (directory / "kernels.py").write_text(KERNEL_SOURCE)
    (directory / "constants.py").write_text("FACTOR = 2")
    return directory


def run_kernel(package, script=SCRIPT, **variables):
    """Return the kernel's result, and whether it came from the cache."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    process = subprocess.run(
        [sys.executable, "-Bc", script],
        cwd=package.parent,
        env=environment | variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    result, is_hit = process.stdout.split()
    return int(result), is_hit == "True"


def test_cache_is_reused_after_move_until_any_module_changes(package, tmp_path):
    assert run_kernel(package) == (20, False)
    package = package.parent.rename(tmp_path / "moved") / package.name
    assert run_kernel(package, SCRIPT + "assert 'numba' not in sys.modules") == (20, True)
    (package / "constants.py").write_text("FACTOR = 3")
    assert run_kernel(package) == (30, False)
    assert len(list(package.rglob("*.bin"))) == 1


def test_truncated_cache_file_is_recompiled_and_replaced(package):
    run_kernel(package)
    (path,) = package.rglob("*.bin")
    path.write_bytes(path.read_bytes()[:500])

    assert [run_kernel(package), run_kernel(package)] == [(20, False), (20, True)]


def test_unwritable_cache_directory_compiles_in_memory(package, tmp_path):
    (tmp_path / "file").touch()

    assert run_kernel(package, NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache")) == (20, False)


def test_concurrent_processes_compile_a_kernel_once(package):
    with ThreadPoolExecutor() as pool:
        results = sorted(pool.map(run_kernel, [package] * 2))

    assert results == [(20, False), (20, True)]


def test_code_for_another_cpu_is_not_loaded_even_if_renamed(package):
    run_kernel(package, NUMBA_CPU_NAME="generic")
    (generic_path,) = package.rglob("*.bin")
    assert run_kernel(package) == (20, False)
    (host_path,) = set(package.rglob("*.bin")) - {generic_path}
    generic_path.replace(host_path)

    assert run_kernel(package) == (20, False)


def test_cached_kernel_finds_numba_c_helpers(package):
    script = SCRIPT.replace("scale(10)", "compute_factorial(4)")

    assert [run_kernel(package, script), run_kernel(package, script)] == [(24, False), (24, True)]


class Inner(NamedTuple):
    values: np.ndarray
    is_negated: bool


class Outer(NamedTuple):
    inner: Inner
    bounds: tuple[int, np.int32]


@dataclass(frozen=True)
class Line:
    slope: float
    intercept = 3

    def evaluate(self, x):
        return self.slope * x + self.intercept


@jit.kernel
def read_corners(matrix):
    return matrix[0, -1], matrix[-1, 0], matrix.size


@jit.kernel
def sum_line(line, outer, _):
    values, is_negated = outer.inner
    total = 0.0
    for index in range(*outer[-1]):
        if index >= len(values):
            raise IndexError("bounds exceed values")
        total += line.evaluate(values[index])
    return -total if is_negated else total


def test_kernel_selects_code_by_layout_dtype_and_writability():
    matrix = np.arange(12.0).reshape(3, 4)
    read_only = np.frombuffer(matrix.tobytes()).reshape(3, 4)
    variants = [matrix, matrix.T, matrix[::-1, ::2], matrix.astype(np.int64), read_only]
    for variant in *variants, *pickle.loads(pickle.dumps(variants)):
        assert read_corners(variant) == (variant[0, -1], variant[-1, 0], variant.size)

    assert len(read_corners.entry_points) == len(variants)
    with pytest.raises(numba.TypingError):
        read_corners(matrix[0])
    with pytest.raises(TypeError, match="cannot take an argument of type list"):
        read_corners([[1.0]])


@jit.kernel
def index_array(array, first, stop, out):
    count = 0
    for i in range(first, stop):
        for j in range(array.shape[1] - 1, -1, -2):
            plane = array[i]
            if j == 2:
                continue
            out[count, 0], out[count][-1] = plane[j][-1], array[i, np.uint64(j), 0]
            out[count, 1] = array[i, j].size + len(plane[1:])
            count += 1
    return count


@pytest.mark.parametrize("layout", ["C", "F", "strided"])
def test_indexing_and_ranges_match_the_interpreter(layout):
    array = np.random.default_rng(0).normal(size=(4, 7, 6))
    array = array[::-1, :, ::2] if layout == "strided" else np.asarray(array, order=layout)
    for bounds in (-2, 3), (3, 1):
        actual, expected = np.zeros((2, 20, 3))

        assert index_array(array, *bounds, actual) == index_array.function(array, *bounds, expected)
        assert (actual == expected).all()


@jit.kernel
def raise_to_powers(x, n):
    return x**1, x**2, x**3, x**4, x**-2, x**0, n**2, n**3, 2.0**n


@pytest.mark.parametrize("x", [-1.5, 2.0])
def test_powers_match_the_interpreter(x):
    assert raise_to_powers(x, -3) == pytest.approx(raise_to_powers.function(x, -3), rel=1e-15)


def test_kernel_is_loaded_once_by_concurrent_callers():
    arguments = 0.5, np.int16(2)
    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(raise_to_powers.specialize, [arguments] * 2))) == 1


def test_cold_cache_callback_runs_once_and_only_before_the_kernel_loads(package):
    script = """
from package.base import jit
from package.kernels import compute_factorial, scale
calls = []
jit.call_on_cold_cache(scale, lambda: calls.append(1))
compute_factorial(4), scale(10)
jit.call_on_cold_cache(scale, lambda: calls.append(2))
scale(1.5)
print(sum(calls), not calls)
"""
    assert [run_kernel(package, script), run_kernel(package, script)] == [(1, False), (0, True)]


def test_kernel_reads_nested_arguments_without_leaking_references():
    line, values = Line(0.5), np.arange(5.0)
    outer = Outer(Inner(values, True), (1, np.int32(4)))
    sum_line(line, outer, None)
    reference_counts = list(map(sys.getrefcount, (line, line.slope, values, outer)))

    assert sum_line(line, outer, None) == -line.evaluate(values[1:4]).sum()
    assert list(map(sys.getrefcount, (line, line.slope, values, outer))) == reference_counts


def test_kernel_raises_its_own_errors_and_those_of_conversion():
    inner = Inner(np.arange(5.0), False)
    with pytest.raises(OverflowError):
        sum_line(Line(1.0), Outer(inner, (2**63, np.int8(6))), None)
    with pytest.raises(IndexError, match="bounds exceed values"):
        sum_line(Line(1.0), Outer(inner, (0, np.int32(6))), None)


def test_helper_has_one_signature_for_all_integer_constants():
    add = jit.kernel_helper(lambda a, b: a + b)

    assert numba.njit(lambda x: add(x, 1) * add(x, 2) * add(x, x))(3) == 4 * 5 * 6
    assert len(add.dispatcher.signatures) == 1


@pytest.mark.parametrize("order", ["user own", "own user"])
def test_user_numba_code_and_kernels_keep_their_own_options(order, tmp_path):
    script = """
import sys, numba, numpy as np
from upweight.base.jit import kernel
from upweight.numerics.simd import load  # extends numba's operators

def divide(a, b):
    return max(a, b) ** 3 / np.exp(a) / b

def user():
    assert numba.njit(lambda n: (np.arange(n) ** 2).sum())(4) == 14
    try:
        numba.njit(divide)(1.0, 0.0)
    except ZeroDivisionError:
        print("raised")

def own():
    print(kernel(divide)(1.0, 0.0))

for name in sys.argv[1:]:
    globals()[name]()
"""
    (path := tmp_path / "script.py").write_text(script)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, path, *order.split()], env=environment)

    assert output.split() == [{"user": b"raised", "own": b"inf"}[name] for name in order.split()]


def test_kernel_is_pickled_by_name():
    name = b"cupweight.screening.envelope\nscreen_cells\n"

    assert pickletools.optimize(pickle.dumps(screen_cells, protocol=0)) == name + pickle.STOP
