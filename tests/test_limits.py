"""Past a stated limit the refusal is quick and takes no memory, and at the limit the job runs.

The cases run in one child process, which is this file as a script, under caps on memory and time.
"""

import gzip
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import warnings
import zipfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
import pytest

import upweight as uw
from upweight.base import limits

resource = pytest.importorskip("resource")
STATUS = Path("/proc/self/status")
LIMITS = {name: size for name, size in vars(limits).items() if name.isupper()}
MB = 10**6
REFUSAL_BYTES = 250 * MB
JOB_BYTES = 1_000 * MB
ALL_SECONDS = 300  # of CPU, with room to compile the kernels


def make_panel(rows, feature_count=1, groups=1, **columns):
    """A panel of noise: time "t", group "g", target "y" and `feature_count` features."""
    values, row = np.random.default_rng(0).normal(size=(1 + feature_count, rows)), np.arange(rows)
    numbers = dict(zip(["y", *map(str, range(feature_count))], values, strict=True))
    return pl.DataFrame({"t": row // groups, "g": row % groups} | numbers | columns)


def make_labels(rows, unique_count):
    return "no. " + pl.Series(np.arange(rows) % unique_count).cast(pl.String)


def fit_workflow(rows, **options):
    return uw.Workflow("t", "y", group="g", **options).fit(rows)


def fit_and_predict(rows, **options):
    return fit_workflow(rows, **options).predict(rows.tail(2))


def fit_and_forecast(rows, horizon=1, **options):
    return uw.Forecaster("t", "y", horizon=horizon, group="g", **options).fit(rows).predict()


def reject_sparse_levels():
    """Lower the limit, since a table past the real one is larger than a refusal may allocate."""
    with mock.patch.object(limits, "MAX_SPARSE_LEVELS", 2_000):
        fit_workflow(make_panel(5_000, k=make_labels(5_000, 2_001)))


def load_archive_declaring_size(member, size):
    """Load a valid archive whose directory says that one member is this large."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.comment = bytes(64)
        archive.writestr("upweight.json", "{}")
        archive.writestr("parts/0", "")
        archive.getinfo(member).file_size = size
    body = packed.getvalue()[:-64]
    Path("fit.uw").write_bytes(body + hashlib.sha256(body).hexdigest().encode())
    uw.load("fit.uw")


def read_large_gzip():
    """Only unpacking shows a gzip's size, so this limit is lowered to fit under the cap."""
    limits.MAX_GZIP_BYTES = 50 * MB
    Path("rows.csv.gz").write_bytes(gzip.compress(b"1\n" * 5 * MB, 1) * 100)
    uw.read("rows.csv.gz")


POWER = uw.PowerDecay(scale=10)
FAR_APART = pl.Series([0, 8_000_000]).cast(pl.Date)
# Each limit: a fragment of its error, and a call past it.
PAST_LIMIT = {
    "MAX_DESIGN_COLUMNS": (
        "limit is 3,000",
        lambda: fit_workflow(
            make_panel(4_000, **{f"k{n}": make_labels(4_000, 2_000) for n in range(20)}),
            decay=None,
        ),
    ),
    "MAX_CATEGORY_LEVELS": (
        "up to 2,500",
        lambda: fit_workflow(make_panel(200_000, k=make_labels(200_000, 100_000)), decay=None),
    ),
    "MAX_SPARSE_LEVELS": ("may have 2,000", reject_sparse_levels),
    "MAX_CLASSES": (
        "limit is 100",
        lambda: fit_workflow(make_panel(100_000, y=make_labels(100_000, 100_000))),
    ),
    "MAX_CLASS_ELEMENTS": (
        "limit is 445 columns",
        lambda: fit_workflow(make_panel(400, 1_000, y=make_labels(400, 100))),
    ),
    "MAX_PER_GROUP_ELEMENTS": (
        "limit is 79 groups",
        lambda: fit_workflow(make_panel(2_000, 500, groups=2_000), per_group=True),
    ),
    "MAX_PER_GROUP_GROUPS": (
        "limit is 500,000 groups",
        lambda: fit_workflow(make_panel(500_001, groups=500_001), per_group=True),
    ),
    "groups times classes": (
        "limit is 13,888 groups",
        lambda: fit_workflow(
            make_panel(20_000, 10, groups=20_000, y=make_labels(20_000, 10)), per_group=True
        ),
    ),
    "MAX_PER_GROUP_MODELS": (
        "limit is 200",
        lambda: fit_workflow(
            make_panel(100_000, groups=5_000), model="trees", decay=10, per_group=True
        ),
    ),
    "MAX_POWER_DECAY_ELEMENTS": (
        "more than 1.6 GB",
        lambda: fit_workflow(make_panel(2_000, 95, groups=2_000), decay=POWER, per_group=True),
    ),
    "MAX_POWER_DECAY_SCALES": (
        "maximum age",
        lambda: fit_workflow(make_panel(2, t=[0, 10**14]), decay=POWER),
    ),
    "MAX_POWER_DECAY_DAYS": (
        "maximum age",
        lambda: fit_workflow(make_panel(2, t=FAR_APART), decay=uw.PowerDecay(scale="10000y")),
    ),
    "MAX_PAST_FEATURES": (
        "limit is 48",
        lambda: fit_and_forecast(make_panel(20, 49), past_features=list(map(str, range(49)))),
    ),
    "MAX_BACKTEST_FORECASTS": (
        "limit is 50,000,000",
        lambda: uw.backtest(uw.Forecaster("t", "y", horizon=2_000), make_panel(60_000), every=1),
    ),
    "MAX_LAGS": ("1 to 1,000", lambda: uw.steps.Lag("y", rows=list(range(1, 1_002)))),
    "MAX_LOOKBACK_ROWS": ("1 to 1,000,000", lambda: uw.steps.Rolling("y", rows=10**12)),
    "MAX_HARMONICS": ("1 to 200", lambda: uw.steps.Seasonal(7, order=10**9)),
    "MAX_INTERACTION_LEVELS": (
        "limit is 500",
        lambda: fit_workflow(
            make_panel(20_000, k=make_labels(20_000, 2_000)), steps=[uw.steps.Interaction("k", "0")]
        ),
    ),
    "MAX_HORIZON": ("2,000", lambda: fit_and_forecast(make_panel(100), horizon=10**9)),
    "MAX_SEASONAL_PERIOD": ("100,000", lambda: fit_and_forecast(make_panel(100), season=10**10)),
    "MAX_FORECAST_PERIODS": (
        "5,000,000",
        lambda: uw.Forecaster("t", "y", horizon=1, step=1).fit(
            make_panel(100, t=[*range(99), 10**9]), allow_gap=True
        ),
    ),
    "MAX_FORECAST_COLUMNS": (
        "takes 200",
        lambda: fit_and_forecast(make_panel(50_000, k=make_labels(50_000, 2_000)), features=["k"]),
    ),
    "MAX_FORECAST_ELEMENTS": (
        "limit is 4,996",
        lambda: uw.backtest(
            uw.Forecaster("t", "y", group="g", horizon=2_000, season=7),
            make_panel(200_000, groups=20_000),
        ),
    ),
    "MAX_ASSETS": (
        "1,200 assets",
        lambda: uw.covariance(make_panel(100_000, groups=50_000), "t", group="g", value="y"),
    ),
    "MAX_ASSET_ELEMENTS": (
        "50,000,000",
        lambda: uw.covariance(
            make_panel(500_000, g=np.arange(500_000) % 1_000), "t", group="g", value="y"
        ),
    ),
    "MAX_SAVED_FIT_BYTES": ("8,000 MB", partial(load_archive_declaring_size, "parts/0", 10**10)),
    "MAX_SAVED_TEXT_BYTES": (
        "100 MB",
        partial(load_archive_declaring_size, "upweight.json", 10**9),
    ),
    "MAX_GZIP_BYTES": ("decompresses to more than", read_large_gzip),
}
# Calls right at a limit, each of which gives numbers.
AT_LIMIT = {
    "MAX_CATEGORY_LEVELS": lambda: fit_and_predict(
        make_panel(5_000, groups=2_500, k=make_labels(5_000, 2_500)), decay=None, model="trees"
    ),
    "MAX_CLASSES": lambda: fit_and_predict(make_panel(400, y=make_labels(400, 100)), decay=None),
    "MAX_HORIZON": lambda: fit_and_forecast(make_panel(100), horizon=2_000),
    "MAX_ASSETS": lambda: uw.covariance(make_panel(40, 1_198), "t").volatility().tail(1),
}


def run_with_memory_cap(call, extra_bytes):
    """Return a call's result or error as text, with the process limited to `extra_bytes` more."""
    used = int(re.search(r"VmData:\s*(\d+)", STATUS.read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (used + extra_bytes, resource.RLIM_INFINITY))
    try:
        output = str(call())
    except Exception as error:
        kind = "UpweightError" if isinstance(error, uw.UpweightError) else type(error).__name__
        output = f"{kind}: {error}"
    resource.setrlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
    return output


def returns_finite_numbers(call):
    numbers = call().select(pl.selectors.float()).to_numpy()
    return bool(numbers.size and np.isfinite(numbers[:, -1]).all())


def run_every_case():
    warnings.simplefilter("ignore", uw.UpweightWarning)
    resource.setrlimit(resource.RLIMIT_CPU, (ALL_SECONDS,) * 2)
    # Libraries, threads and kernels load before any cap.
    fit_workflow(make_panel(60, groups=2), decay=POWER, per_group=True)
    fit_workflow(make_panel(60, groups=2), decay=10, model="trees", per_group=True)
    fit_and_forecast(make_panel(60))
    outcomes = {
        "control": run_with_memory_cap(lambda: np.ones(2 * REFUSAL_BYTES, np.uint8), REFUSAL_BYTES)
    }
    outcomes |= {
        name: run_with_memory_cap(call, REFUSAL_BYTES) for name, (_, call) in PAST_LIMIT.items()
    }
    for name, call in AT_LIMIT.items():
        outcomes[f"at {name}"] = run_with_memory_cap(
            partial(returns_finite_numbers, call), JOB_BYTES
        )
    print(json.dumps(outcomes))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    if not STATUS.exists():
        pytest.next_dense_column("The cap on memory needs Linux.")
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"], "2")
    child = subprocess.run(
        [sys.executable, __file__],
        cwd=tmp_path_factory.mktemp("limits"),
        env=os.environ | threads,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


def test_memory_cap_is_enforced(outcomes):
    assert "MemoryError" in outcomes["control"]


@pytest.mark.parametrize("name", sorted({*PAST_LIMIT, *LIMITS}))
def test_call_past_limit_is_rejected_before_allocating(name, outcomes):
    output = outcomes[name]

    assert output.startswith("UpweightError")
    assert PAST_LIMIT[name][0] in output


@pytest.mark.parametrize("name", AT_LIMIT)
def test_call_at_limit_succeeds(name, outcomes):
    assert outcomes[f"at {name}"] == "True"


if __name__ == "__main__":
    run_every_case()
