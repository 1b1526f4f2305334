"""Split fits and backtests among the workers of a Dask cluster.

# Setup

Install the extra with `pip install ".[dask]"`. The scheduler and workers need the same version of
upweight. Workers must reach the input, and a directory given as `output`, under the same paths. A
worker that is lost costs only time: Dask repeats its tasks. A task that kills every worker that
runs it, or a lost scheduler, raises `uw.WorkerError`. Once the client is closed, a result runs any
second pass in the driver, which is the calling process.

Give one-thread workers `POLARS_MAX_THREADS=1` and `UPWEIGHT_THREADS=1`. Splitting takes 1.2 to 2
times the CPU of one process, so expect a gain from about three workers on.

# What is split

A chunk needs only the state that earlier chunks leave. A first pass finds that state for every
chunk. Workers then take a few chunks each, with their state, and run the same code as one machine.
Results equal one machine's to 1e-9.

- **Pooled linear regression: `backtest`, `fit` and `update`**: **By time.** All that the experts
  and their aggregator learn from a timestamp is its rows' weight, mean and scatter. Workers replace
  those rows by p + 2 with the same moments, for p numeric features, or p + 3 with importance
  weights. The driver learns from these.
- **A backtest of a regression with `per_group=True`**: **By group,** in up to 16 shards. Each
  shard learns its own groups, and sends the shared aggregator at most 50 rows for each large
  timestamp and lead bucket. With a window, linear or power decay, or `Normalize`, `PCA` or
  `DropConstant`, least squares goes by time. Under `"auto"`, shards of the Poisson, gamma and
  Tweedie families send 400 bytes for every row, and each repeats the pooled fit.
- **Intervals, and a fit's standard errors**: These need each real row's error. Workers find a
  chunk's errors from its starting state. They return them with the rows' features, on which
  interval widths depend. The driver enters them in the intervals, and merges the chunks' sums for
  standard errors.
- **[Forecasters][upweight.forecast.sharded_fit] and [slopes][upweight.tracking]**: **By series,**
  if the table is large. The driver reads and splits it, and sends each worker a shard's rows.
- **Trees, blends and estimators**: Workers take a backtest's scheduled retrainings, one each. Those
  at the origins of `every=`, and those of a blend under `"auto"`, run in the calling process.

Rows are compressed only with others of the same timestamp and categories and, under `decay="auto"`,
the same group. Rows with a missing feature are sent whole.

# What is not split

In these cases a workflow's driver reads and learns as it would with no client. A backtest says why
in its notes, and a streamed `fit` or `update` in a warning.

- **A DataFrame**: Sending its rows costs as much as learning them. Write it to Parquet.
- **Files that are read whole**: Up to four chunks, or one for a backtest by group, are not worth
  the tasks. `chunk_rows=` overrides this.
- **CSV, a `LazyFrame` that cannot pass a filter on time to its Parquet scan, or files whose time
  ranges overlap**: Each task reads its own time range, and would scan most of the table for it.
  Sort the files by time.
- **Rows that would not compress to a third, judged on the newest 30,000**: The driver would still
  do most of the learning. So it is with a pooled panel of one row for each group and time, or a
  table whose every row has its own time.
- **A column whose range is under 1e-5 of its size**: Compressed rows are rounded, and would lose
  its detail. Subtract a constant.
- **Importance weights with `Normalize`, `PCA` or `DropConstant`, by time**: The steps learn from
  unweighted moments and the model from weighted ones.
- **Classes, and any other use of the Poisson, gamma and Tweedie families**: A step weighs each row
  by the fit that the step before left, so a timestamp has no sufficient statistics.
- **`fit` and `update` with `per_group=True`**: A fit learns its aggregator at every lead, so shards
  would send about 400 bytes a row for each. The driver would also have to merge every group's
  standard errors.
- **`fit` and `update` with a window, linear or power decay**: Their standard errors are not sums
  that decay by one factor, so chunks cannot be merged.
- **Intervals or a log-link family by group, on fewer than four worker threads**: The passes cost
  nearly three times one.

# Scaling limits

`python -m benchmarks.scale tasks` measures each task's CPU time on one thread, and its bytes. These
figures are for 20 million rows of 10 features. No cluster larger than two workers was run.

| Pooled; a chunk is 500,000 rows (48 MB) at 250 timestamps | Sent | Returned |
| --- | --- | --- |
| Count and compress the timestamps | 10 kB | 0.4 MB |
| Predict and score (half of the chunks) | 60 kB | a share of the 18 MB sample |
| The same, with intervals | 0.2 MB | the same |
| Find a backtest's errors, for intervals | 0.3 MB | 60 MB |
| Find a fit's errors, at every lead | 0.2 MB | 90 MB |

| CPU, as a multiple of that with no client | Backtest | With intervals | Fit |
| --- | --- | --- | --- |
| On workers | 1.1 | 1.7 | 1.0 |
| In the driver, without Dask's transfers and scheduler | 0.04 | 0.17 | 0.17 |
| The most workers that this keeps busy | 30 | 10 | 6 |

Four bottlenecks limit a large cluster.

1. **The driver.** Its learning grows with the number of timestamps, not rows, and Dask's work with
   the number of tasks, each of one to eight chunks. So raise `chunk_rows` with the cluster's size.
   Intervals and fits gain little from this: every row's errors and features pass through the
   driver, at 120 and 180 bytes a row.
2. **Storage.** A backtest reads the average chunk one and a half times. An `output` file is written
   by the driver, so name a directory.
3. **Small files.** Reading a chunk opens every file's footer, at 0.2 ms each. Past about 300 files
   that costs more than compressing it.
4. **Lags.** Each chunk's tail needs the one before, so those tasks run one at a time.

| By group, 1,000 groups in 2 shards; a chunk is 200,000 rows | CPU | Bytes |
| --- | --- | --- |
| Learn one shard | 0.32 s | 4 MB to the driver |
| Predict and score (half of the chunks) | 0.66 s | 19 MB of state, between workers |

A shard takes its chunks in order, and reads every row. The first pass therefore uses at most 16
workers, and predicting, at half its cost, about 8 more. The aggregator's rows grow with the shards:
with 100 groups or fewer in each, nothing shrinks, and every row sends 400 bytes.
"""
