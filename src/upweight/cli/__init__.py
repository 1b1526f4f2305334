"""The command line. Results go to standard output, and everything else to standard error.

# Commands

The data file comes first, and flags are the library's argument names. `upweight COMMAND --help`
lists every flag, with an example. `python -m upweight` is the same command.

| Command | What it does | `--output` writes |
| --- | --- | --- |
| `demo` | Backtests the Chicago ridership data that ships with upweight | The predictions |
| `backtest` | Tests by walking forward whether forgetting helps | The predictions |
| `fit` | Fits every row, and shows the fit | The fit (also `--save`) |
| `predict` | Predicts new rows with a saved fit | The predictions |
| `explain` | Splits a saved fit's predictions into contributions | The contributions |
| `update` | Trains a saved fit on later rows | The new fit (default: in place) |
| `forecast` | Forecasts the next steps of each series | The forecasts |
| `drift` | Dates changes, and recommends a refit interval | The change points |
| `track` | Follows slopes, correlations or a portfolio's risk | The history, or the correlations |
| `weights` | Weights each row by its age | The rows, with a `weight` column |

- `--time` defaults to the only date column, or else to a `Year` column. A file with one column per
  year, date or week is unpivoted to `time` and `value`, which are the default time and target.
- Separate several values with spaces or commas: `--group region store` or `--group region,store`.
- With `--time` and `--features` given, a fault in a column that is not used does not stop the run.
- A value such as -999 that repeats far below a column's others gets a warning, since it may need
  `--missing`. [Reading files][upweight.readers] has that flag, the others like it, and the formats.
- `backtest`, `fit` and `update` stream a directory of Parquet files, and take `--chunk-rows`,
  `--workers` and `--scheduler`: see [large data][upweight.evaluation.streaming].

# Backtest

Several values of `--model` or `--decay` are compared on the same rows. `--hold-out` takes a
fraction of the groups (drawn with `--seed`) or their names, and `--test` takes another file. Both
fit once and score the other rows, instead of walking forward.

| `--decay` | In Python |
| --- | --- |
| `auto`, `none` | `"auto"`, `None` |
| `90d`, or `30` on a numeric time | `Exponential(half_life="90d")` |
| `base:0.999/1d` | `Exponential(base=0.999, per="1d")` |
| `window:1y`, `linear:2y` | `Window("1y")`, `LinearDecay("2y")` |
| `power:30d`, `power:2/30d` | `PowerDecay(power=2, scale="30d")` |

`--model` is `linear`, `trees`, `blend`, `convex`, or the name of a scikit-learn or LightGBM class
such as `RandomForestRegressor` or `LGBMRegressor`, which gets its default arguments and
`random_state=0`.

Step flags run in this order, and have these Python equivalents.

- **`--calendar`, `--holidays US`, `--seasonal 1y`**: `Calendar()`, `Holidays("US")`,
  `Seasonal("1y")`.
- **`--holiday-period 1w`, `--holiday-label end`**: `Holidays(..., period="1w", label="end")`.
- **`--lag 7d price:1d`**: `Lag(target, ago="7d")`, `Lag("price", ago="1d")`.
- **`--lag-rows 1`**: `Lag(target, rows=1)`.
- **`--rolling 28d`**: `Rolling(target, over="28d")`.
- **`--log price`**: `Log("price")`.
- **`--matchup home away`**: `Matchup("home", "away")`.
- **The workflow file's `[[steps]]`**: Any step.
- **`--normalize`, `--pca 0.95`, `--pca 5`**: `Normalize()`, `PCA(variance=0.95)`,
  `PCA(components=5)`.

# Workflow files

`--workflow FILE` gives `backtest`, `fit` and `forecast` their flags from TOML. Flags on the command
line override it, and each command ignores the keys that only the others have. Outputs are always
named on the command line. Each `[[steps]]` table names a step and gives its arguments.

# Forecast and track

A forecast's features need their future values: in `--future`, or in rows after the file's last
label. `--save` writes a forecaster for `update` and `predict`, and needs neither. `--backtest` can
compare several values of `--model`.

`--totals` and `--history` apply to `forecast`, and to `predict` with a saved forecaster.

Without `--x` and `--y`, `track` follows correlations: of a wide table's columns, or of a long one's
`--value` by `--group`.
"""

import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

lazy from cyclopts import CycloptsError, MissingArgumentError

from upweight.base.errors import UpweightError, UpweightWarning
from upweight.cli.bytecode_cache import cache_generated_bytecode
from upweight.cli.lazy_libraries import defer_library_imports
from upweight.cli.signals import install_interrupt_handler
from upweight.cli.streams import configure_streams
lazy from upweight.cli.app import create_app
lazy from upweight.cli.messages import UsageError, print_error, print_warning, start_invocation

__all__ = ["main", "run_process"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command.

    Parameters
    ----------
    arguments
        The command and its flags. If None, `sys.argv` is used, and the process is configured for
        a single run: imports, signal handler, standard streams and garbage collector.

    Returns
    -------
    int
        The exit status: 0, 1 for invalid input, 2 for a usage error, 3 for unusual values under
        `--strict`, or 141 for a closed pipe.
    """
    if arguments is not None:
        return _run_command(list(arguments))
    defer_library_imports()
    configure_streams()
    install_interrupt_handler()
    # Most objects of a short run come from imports and live until exit, so collection is wasted.
    gc.set_threshold(600_000)
    with cache_generated_bytecode():
        return _run_command(sys.argv[1:])


def run_process() -> NoReturn:
    """Run the command in `sys.argv`, and exit without destroying each module and object.

    Exit handlers run last to first, after threads are joined, so the libraries' handlers still run.
    """
    statuses: list[int] = []
    atexit.register(_exit_immediately, statuses)
    statuses.append(main())
    sys.exit(*statuses)


def _exit_immediately(statuses: list[int]) -> None:
    """Do nothing if the command raised an exception."""
    if statuses:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(*statuses)


def _run_command(arguments: list[str]) -> int:
    start_invocation(arguments)
    try:
        with warnings.catch_warnings(action="default", category=UpweightWarning):
            warnings.showwarning = lambda message, *_, **__: print_warning(message)
            status: int | None = create_app(arguments)(arguments)
        sys.stdout.flush()
    except UpweightError as error:
        print_error(error.message)
        return 2 if isinstance(error, UsageError) else 1
    except MemoryError:
        print_error("There is not enough memory. Use fewer rows or features.")
        return 1
    except CycloptsError as error:
        print_error(f"{error}\n  {_format_usage_hint(error)}")
        return 2
    except BrokenPipeError:  # the reader exited, as `head` does
        return 141
    return status or 0


def _format_usage_hint(error: CycloptsError) -> str:
    hint = f"See {' '.join(['upweight', *(error.command_chain or ()), '--help'])}."
    argument = error.argument if isinstance(error, MissingArgumentError) else None
    return f"The data file comes first. {hint}" if argument and argument.index == 0 else hint
