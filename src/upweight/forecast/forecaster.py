"""The public declaration of a forecast."""

from dataclasses import dataclass

from upweight.base.executor import Client
from upweight.base.stored import stored
from upweight.data.frames import Frame
from upweight.forecast.spec import ForecasterSpec
lazy from upweight.forecast.fit import ForecastFit
lazy from upweight.forecast.sharded_fit import ShardedForecastFit, fit_forecaster


@stored
@dataclass(frozen=True, repr=False)
class Forecaster(ForecasterSpec):
    """Forecasts the next steps of one series, or of each in a panel. Immutable; holds no data.

    Parameters
    ----------
    time
        The time column.
    target
        The column to forecast.
    horizon
        How many steps to forecast.
    group
        The column or columns that identify each row's series.
    season
        "auto", None, the steps in a cycle (12 for months), or two cycles such as (24, 168).
    features
        Columns that are known in advance, such as a price. By default there are none.
    steps
        See `upweight.steps`. Their outputs are added to the features.
    model
        "linear", "trees", "blend" (both), "pretrained", or a scikit-learn regressor.
    step
        The time between rows, such as "1d". By default it is inferred from the times.
    aggregate
        "sum", "mean" or "last", to combine the rows of each series and `step`.
    past_features
        Numeric columns that are known only up to the origin, such as web visits.
    checkpoint
        For "pretrained", a Chronos model's name or directory. By default, Chronos-2.

    Raises
    ------
    ParameterError
        If an argument is invalid.

    Examples
    --------
    >>> import polars as pl
    >>> rows = pl.DataFrame({"day": range(60), "sales": [10.0, 20.0, 60.0] * 20})
    >>> fit = Forecaster(time="day", target="sales", horizon=3).fit(rows)
    >>> fit.predict()["prediction"].round().to_list()
    [10.0, 20.0, 60.0]
    """

    def fit(
        self,
        data: Frame,
        *,
        allow_gap: bool = False,
        client: Client = None,
        chunk_rows: int | None = None,
    ) -> ForecastFit | ShardedForecastFit:
        """Learn from every labelled row.

        Parameters
        ----------
        data
            A polars or pandas frame, a LazyFrame, or the path of a Parquet file or directory.
            Rows may be in any order.
        allow_gap
            Accept a few times far beyond the rest, which are otherwise taken for typos.
        client
            A Dask client, whose workers share a large table's shards.
        chunk_rows
            Read a large table about this many rows at a time.

        Returns
        -------
        ForecastFit or ShardedForecastFit
            From about 50,000 series or 15 million rows, the table is split [into
            shards][upweight.forecast.sharded_fit].

        Raises
        ------
        DataError
            If the times have no regular step, repeat within a series, or include a stray time.
        ColumnError
            If a column is missing or has the wrong type.
        """
        return fit_forecaster(self, data, allow_gap, client, chunk_rows)
