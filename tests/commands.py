"""Data and helpers for the command-line tests."""

import sys
from datetime import date, timedelta

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

import upweight as uw

ROLE_FLAGS = "--time day --target units --group store"
CLI = [sys.executable, "-m", "upweight"]


def make_sales():
    rng, day_count = np.random.default_rng(0), 90
    price = rng.uniform(1, 5, 4 * day_count).round(2)
    slope = np.repeat(np.linspace(-3, 3, day_count), 4)
    return pl.DataFrame(
        {
            "Day": [date(2024, 1, 1) + timedelta(row // 4) for row in range(4 * day_count)],
            "Store": ["007", "12", "13", "14"] * day_count,
            "Unit Price": price,
            "Units": (40 + slope * price + rng.normal(size=4 * day_count)).round(2),
        }
    )


SALES = make_sales()
ROLE_ARGUMENTS = {"time": "Day", "target": "Units", "group": "Store"}


def assert_file_equals(path, expected):
    assert_frame_equal(uw.read(path, quiet=True), expected, check_dtypes=False)
