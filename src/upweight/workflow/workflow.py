"""The public declaration of a model."""

from dataclasses import dataclass

from upweight.base.executor import Client
from upweight.base.stored import stored
from upweight.data.frames import Frame
from upweight.pipeline.spec import WorkflowSpec
lazy from upweight.workflow.fit import Fit


@stored
@dataclass(frozen=True, repr=False)
class Workflow(WorkflowSpec):
    """What to predict, from what, and how fast to forget. It is immutable and holds no data.

    Parameters
    ----------
    time, target
        The columns with each row's time and label.
    group
        The column or columns that identify each row's series or subject.
    features
        By default, every column without another role. May include `time` or `group`.
    steps
        Feature engineering steps from `upweight.steps`. Their outputs are added to the features.
    model
        "linear", "trees", "blend" (both), a scikit-learn estimator, or "convex", which averages
        features that are themselves forecasts of the target.
    decay
        "auto", None, a half-life such as "90d", or a decay such as `Window("1y")`.
    task
        "regression" or "classification". By default, it is inferred from the target.
    family
        The target's distribution: "gaussian", "binomial", "multinomial", "poisson", "gamma",
        "tweedie", or "auto" to follow the task.
    tweedie_power
        Under "tweedie", the variance is proportional to mean ** tweedie_power. The default is 1.5.
    exposure
        A positive column that multiplies the mean under "poisson", "gamma" or "tweedie", such as
        years insured. It is never a feature, and `predict` needs it.
    label_delay
        The duration from a row's time until its label is known.
    label_time
        A column with the time at which each row's label became known. It is never a feature.
    per_group
        Whether each group has its own coefficients. The time axis and expert weights are shared.
    target_transform
        "log" models the logarithm of the target. Predictions are then medians.
    importance
        A column of relative training weights.
    frequency
        A column of integers: the number of equal rows that each row represents.

    Raises
    ------
    ParameterError
        If an argument is invalid, or two roles name the same column.

    Examples
    --------
    >>> import polars as pl
    >>> rows = pl.DataFrame({"day": [1, 2, 3, 4], "sales": [2.0, 2.0, 2.0, 9.5]})
    >>> fit = Workflow(time="day", target="sales", decay=1).fit(rows)
    >>> fit.predict(pl.DataFrame({"day": [5]}))["prediction"].round(2).to_list()
    [6.0]
    """

    def fit(
        self,
        data: Frame,
        *,
        allow_gap: bool = False,
        client: Client = None,
        chunk_rows: int | None = None,
    ) -> Fit:
        """Train on every labelled row.

        Parameters
        ----------
        data
            A polars or pandas frame, a LazyFrame, or the path of a Parquet file or directory.
            Rows may be in any order.
        allow_gap
            Whether to accept a last time far beyond the others, which is usually a typing error.
        client
            A Dask client, whose workers share the work if it can be split.
        chunk_rows
            Stream the table about this many rows at a time. By default, only a large LazyFrame or
            Parquet source is streamed.

        Returns
        -------
        Fit

        Raises
        ------
        UpweightError
            If a column is missing or invalid, no row can be used, or a size limit is exceeded.
        """
        return Fit.from_data(self, data, allow_gap=allow_gap, client=client, chunk_rows=chunk_rows)
