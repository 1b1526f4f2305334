"""Excel output and concurrent updates lose nothing."""

import subprocess
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import fastexcel
import polars as pl
import pytest
from commands import CLI, ROLE_FLAGS, SALES

import upweight as uw


def write_excel(run, values, status=0):
    pl.DataFrame({"t": range(len(values)), "x": values}).write_parquet("in.parquet")
    return run("weights in.parquet --time t --decay 1 --output out.xlsx", status=status)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1234567890123456789, 7], ["1234567890123456789", "7"]),
        ([-(10**15) - 1, None], ["-1000000000000001", None]),
        ([10**15 - 1, 7], [10**15 - 1, 7]),
        ([Decimal("12345678901234.56"), Decimal("1.00")], ["12345678901234.56", "1.00"]),
        ([Decimal("0.500000000000000000"), Decimal("10")], [0.5, 10]),
        ([1.5, float("nan")], [1.5, None]),
        (["<r>&</r>", "x" * 32_767], ["<r>&</r>", "x" * 32_767]),
    ],
)
def test_excel_output_keeps_every_digit_and_character(run, values, expected):
    write_excel(run, values)

    assert fastexcel.read_excel("out.xlsx").load_sheet(0).to_polars()["x"].to_list() == expected


@pytest.mark.parametrize(
    "values",
    [
        ["a", "x" * 32_768],
        ["a", "\N{GRINNING FACE}" * 20_000],
        [date(2000, 1, 1), date(1850, 1, 1)],
        [datetime(2000, 1, 1), datetime(1900, 1, 1, 12)],
        [1.0, float("inf")],
    ],
)
def test_excel_output_rejects_unrepresentable_cell(run, values):
    Path("out.xlsx").write_text("previous")

    assert "row 2 of 'x'" in write_excel(run, values, status=1).err
    assert Path("out.xlsx").read_text() == "previous"


def test_concurrent_updates_through_symlink_lose_no_row(run):
    SALES.head(-4).write_csv("past.csv")
    run(f"fit past.csv {ROLE_FLAGS} --save a.fit")
    Path("link.fit").symlink_to("a.fit")
    processes = []
    for index, name in enumerate(["a.fit", "link.fit", "a.fit"]):
        SALES[-1 - index].write_csv(f"{index}.csv")
        processes.append(subprocess.Popen([*CLI, "update", f"{index}.csv", "--fit", name]))

    assert [process.wait() for process in processes] == [0, 0, 0]
    assert uw.load("a.fit").summary()["rows"] == SALES.height - 1
