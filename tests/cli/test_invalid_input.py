"""Invalid flags, text that could be evaluated, and interruptions."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import fastexcel
import polars as pl
import pytest
from commands import CLI, ROLE_FLAGS, SALES


def test_formulas_and_control_codes_stay_text(run):
    Path("odd.csv").write_text('t,=name\n1,=1+1\n2,{=A1}\n3,\x1b[2J[red]\n4," @x"\n5,-1x\n')
    run("weights odd.csv --time t --decay 1 -o w.xlsx")
    output = run("weights odd.csv --time t --decay 1")

    cells = fastexcel.read_excel("w.xlsx").load_sheet(0).to_polars()
    assert cells["=name"].to_list()[:2] == ["=1+1", "{=A1}"]
    texts = [line.split(",")[1] for line in output.out.splitlines()]
    assert texts == ["'=name", "'=1+1", "{=A1}", "\\x1b[2J[red]", "'@x", "'-1x"]
    assert "\x1b" not in run("backtest odd.csv --time t --target", "\x1b[2J", status=1).err


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        (f"backtest sales.csv {ROLE_FLAGS} -o ./sales.csv", 1, "is an input"),
        (f"backtest sales.csv {ROLE_FLAGS} --report link.csv", 1, "is an input"),
        (f"fit sales.csv {ROLE_FLAGS} --save sales.csv", 1, "is an input"),
        (f"backtest sales.csv {ROLE_FLAGS} -o old.csv --report old.csv", 1, "Two outputs"),
        (f"backtest sales.csv {ROLE_FLAGS} -o p.doc", 1, "which format"),
        (f"backtest sales.csv {ROLE_FLAGS} -o no/p.csv", 1, "directory that exists"),
        (f"backtest sales.csv {ROLE_FLAGS} -o old.csv --start 2030-01-01", 1, "--start 2030-01-01"),
        (f"backtest sales.csv {ROLE_FLAGS} --decay 6m", 1, "6mo"),
        (f"backtest sales.csv {ROLE_FLAGS} --decay soon:ish", 1, "is not a decay"),
        (f"backtest sales.csv {ROLE_FLAGS} --hold-out 0.5 --every 1d", 1, "Pass one"),
        ("backtest sales.csv --target unit", 1, "Did you mean 'Units'"),
        ("backtest sales.csv --workflow bad.toml", 1, "Did you mean 'target'"),
        ("backtest sales.csv", 2, "--target"),
        ("backtset sales.csv", 2, "backtest"),
        ("predict sales.csv --fit old.csv", 1, "old.csv"),
        ("track sales.csv --x units", 1, "--y"),
    ],
)
def test_error_names_cause_and_changes_no_file(run, line, status, message):
    Path("old.csv").write_text("earlier")
    Path("bad.toml").write_text('targt = "units"')
    Path("link.csv").symlink_to("sales.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    output = run(line, status=status)

    assert message in output.err.split("Error: ")[1]
    assert output.out == ""
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "flags",
    [
        "--lag 7",
        "--lag 0",
        "--lag-rows 1d",
        "--lag 1d --label-delay 3d",
        "--rolling soon",
        "--seasonal 3",
        "--pca 1.5",
        "--pca 9",
        "--log units",
        "--decay window:7",
        "--decay power:0/3d",
        "--level 200",
    ],
)
def test_error_uses_flag_syntax(run, flags):
    stderr = run(f"backtest sales.csv {ROLE_FLAGS} {flags}", status=1).err.split("Error: ")[1]

    assert stderr.startswith(flags.split()[0])
    assert not re.search(r"=|\w\(|timedelta", stderr)


def test_column_named_like_flag_is_not_translated(run):
    SALES.rename({"Day": "time"}).write_csv("sales.csv")

    assert "at time=2024-01-01" in run("backtest sales.csv --target units --lag 1d", status=1).err


def test_color_requires_terminal_and_respects_no_color(run, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b" not in run("fit", status=2).err
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True, raising=False)
    assert "\x1b" in run("fit", status=2).err
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in run("fit", status=2).err


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_closed_pipe_and_sigint_exit_without_traceback(run, is_interrupted):
    pl.DataFrame({"t": range(200_000)}).write_csv("long.csv")
    command = [*CLI, "weights", "long.csv", "--time", "t", "--decay", "9"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"t,weight\n"
        if is_interrupted:
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        stderr = process.stderr.read()

    assert process.returncode == (-signal.SIGINT if is_interrupted else 141)
    assert b"Traceback" not in stderr
    assert b"Exception" not in stderr


@pytest.mark.skipif(os.name != "posix", reason="needs a shell")
@pytest.mark.parametrize(
    ("script", "status", "message"),
    [('ulimit -f 8; "$@" > out.csv', 1, "output is incomplete"), ('"$@" >&-', 0, "Read 5,000")],
)
def test_unwritable_standard_output_has_no_traceback(run, monkeypatch, script, status, message):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    pl.DataFrame({"t": range(5_000)}).write_csv("long.csv")
    command = ["sh", "-c", script, "sh", *CLI, "weights", "long.csv", "--time", "t", "--decay", "9"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == status
    assert message in process.stderr
    assert "Traceback" not in process.stderr


def test_forecast_rejects_several_models_without_backtest(run):
    line = f"forecast sales.csv {ROLE_FLAGS} --horizon 2 --model linear,Ridge"
    assert "one model" in run(line, status=1).err
    scores = json.loads(run(f"{line} --backtest --json").out)["scores"]
    assert [row["model"] for row in scores[:2]] == ["linear", "Ridge"]


@pytest.mark.parametrize("line", ["fit --output", "fit --save", "backtest --report"])
def test_fit_and_report_reject_table_suffix(run, line):
    command_name, flag = line.split()
    assert (
        "named like a table"
        in run(f"{command_name} sales.csv {ROLE_FLAGS} {flag} a.csv", status=1).err
    )
    assert not Path("a.csv").exists()


def test_forecast_warns_of_ignored_workflow_key(run):
    Path("flow.toml").write_text('label_delay = "2d"')
    stderr = run(f"forecast sales.csv {ROLE_FLAGS} --horizon 1 --workflow flow.toml").err
    assert "does not use 'label_delay'" in stderr


def test_repeated_sentinel_value_warns(run):
    units = pl.when(pl.int_range(pl.len()) % 50 > 0).then("Units").otherwise(-999)
    SALES.with_columns(units).write_csv("gaps.csv")
    assert "pass --missing -999" in run(f"backtest gaps.csv {ROLE_FLAGS}").err
    assert "Warning" not in run(f"backtest gaps.csv {ROLE_FLAGS} --missing -999").err


def test_wrapped_note_uses_flag_syntax(run):
    output = run("track sales.csv --group store --value units").out

    assert "--prices" in output
    assert "prices=" not in output
