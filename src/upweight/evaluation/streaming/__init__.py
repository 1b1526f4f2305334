"""Backtests of tables that are read in chunks, in this process or on a cluster.

# Sources

`Workflow.fit`, `Fit.update` and `uw.backtest` take a polars `LazyFrame`, a Parquet file or a
directory of them. A large one is streamed in time order, a chunk at a time, with lags, label delays
and origins carried from chunk to chunk. The same calls take a Dask client.

- `chunk_rows=` (`--chunk-rows`) streams the table, however small, about this many rows at a time.
  By default a chunk has 6 million values, and a table of up to four chunks is read whole.
- `output=` (`--output`) is a `.parquet` file, or a new directory with a file for each chunk. It
  appears only once it is complete.
- `client=` (`--scheduler ADDRESS`) shares the work among a running cluster's workers.
- `--workers N` starts N one-thread workers on 127.0.0.1 for this command.

The command line streams a directory always, and one Parquet file if given any flag above but
`--output`. It takes the columns' types as they are. Stream a CSV file from Python, with
`pl.scan_csv`.

A directory's Parquet files are found at any depth, whatever their suffix, and `name=value`
directories become columns. Other files, names that start with `.` or `_`, and linked directories
are skipped with a warning; marker and checksum files such as `_SUCCESS` cause none. The files may
be in any order, and may have no rows. They must have the same columns and types, except that a
column of numbers takes the widest type that any file gives it.

# Results

Predictions, scores, tests and half-lives equal those in memory to 1e-9, with these differences.

- **`print(result)`, `scores()`, `comparisons()`, `half_lives`**: From sums made during the pass. An
  explicit decay's `half_lives` take a second pass, as they do in memory.
- **`scores(by=...)`, `coefficients()`**: A second pass. There is no AUC by segment.
- **`predictions`**: Loads every predicted row, from `output` or by a second pass. They are in time
  order, as polars.
- **`plot()`, `report()`**: Scores and the verdict are of every row. Plots of rows, and the table of
  groups, are of a sample of about 200,000.
- **AUC**: Past 200,000 scored rows, log odds are rounded to 1/1024 before ranking.
- **p-values**: Past a million scored timestamps, neighbouring ones are tested as one.
- **`baselines=`, `season=`**: Refused. Only the default baselines are carried.

A streamed fit is what `update` would give. With an explicit decay its standard errors are therefore
the running ones, and any family but the Gaussian takes online steps, which it warns of.

[Forecasters][upweight.forecast.sharded_fit] and the [tracking functions][upweight.tracking] take
the same sources and arguments. A forecaster's backtest, `uw.evaluate` and a workflow's `predict`
need their table in memory. So do a workflow's steps that learn from rows: your own, or a
`Normalize`, `PCA` or `DropConstant` that another step reads.

# Memory and disk

Besides a chunk, a run holds:

- All rows of any one timestamp, which is never split.
- Rows that wait for an origin to know their labels: up to `every` plus `label_delay` of the table,
  or under `label_time`, the rows since the oldest pending label. A cluster does not share that
  backtest.
- Each group's state, and its tail for lags.
- For trees and estimators, every training row, since they are retrained.

A table that is not in time order is sorted through a temporary file under `TMPDIR`, which needs
room for the columns in use, uncompressed. A `LazyFrame` is run a few times over, so its rows must
be the same each time. Polars reads a `LazyFrame` further ahead the more threads it has (1.5 GB with
32), so on a large machine pass the directory's path, or set `POLARS_MAX_THREADS`.
"""
