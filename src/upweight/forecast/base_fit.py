"""What a fit of a whole table and a fit in shards have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl

from upweight.base.errors import ParameterError
from upweight.base.executor import Client, validate_client
from upweight.data.frames import Frame, FrameFormat
from upweight.data.outputs import ConfidenceLevels, QuantileRequest, Quantiles
from upweight.data.parquet_reader import scan_parquet_source
from upweight.data.parquet_writer import (
    OutputPath,
    is_directory_output,
    validate_output_path,
    write_frames,
)
from upweight.data.roles import Roles
from upweight.data.time_axis import TimeAxis
from upweight.steps.recipe import Recipe
lazy from upweight.storage import save


class Execution(NamedTuple):
    """Where the parts of a forecast are computed."""

    client: Client
    can_encode: bool  # whether a thread or worker may return a part as the bytes of its file


class BaseForecastFit(ABC):
    """The arguments and the output of `predict`. A subclass computes the forecasts."""

    if TYPE_CHECKING:  # a subclass has each as a field or as a property
        is_pandas: bool

        @property
        def recipe(self) -> Recipe: ...

    @property
    def roles(self) -> Roles:
        return self.recipe.roles

    @property
    def time_axis(self) -> TimeAxis:
        return self.recipe.time_axis

    def predict(
        self,
        future: Frame = None,
        level: ConfidenceLevels = None,
        quantiles: Quantiles = None,
        history: Frame = None,
        *,
        output: OutputPath = None,
        client: Client = None,
    ) -> Frame:
        """Forecast each series' `horizon` steps after the panel's newest label.

        Parameters
        ----------
        future
            The features' values at those steps: a frame or Parquet files. Other rows are ignored.
        level
            The coverage of prediction intervals, such as 0.9, or several.
        quantiles
            Probabilities, such as [0.1, 0.95]. The median is 0.5.
        history
            The rows of other series, to forecast instead, each from its own last time. A feature
            that is constant within each of them needs no `future`.
        output
            A `.parquet` file or a new directory to write to. The result is then a `LazyFrame`
            that scans it, with the series in no particular order.
        client
            A Dask client for a [fit in shards][upweight.forecast.sharded_fit], in place of the
            fit's.

        Returns
        -------
        Frame
            The time, group and "prediction", which is the mean. `level` adds "lower" and "upper",
            and `quantiles` adds columns such as "quantile_95".

        Raises
        ------
        DataError
            If `future` lacks a needed row or value.
        ColumnError
            If `history` lacks a needed column.
        """
        if isinstance(future, float):
            raise ParameterError(
                parameter="future", value=future, expected="a table", hint=f"Write level={future}."
            )
        validate_client(client)
        validate_output_path(output, future)
        request = QuantileRequest.from_arguments(level, quantiles)
        execution = Execution(client, output is not None and is_directory_output(output))
        parts = self._iterate_forecasts(request, future, history, execution)
        if output is not None:
            write_frames(output, parts)
            return scan_parquet_source(output)
        table = self._concat_parts(parts) if history is None else next(parts)
        return self._convert_table(table, future, history)

    def save(self, path: str | PathLike[str]) -> None:
        """Write this fit to a file, atomically. `uw.load` reads it back."""
        save(self, path)

    @abstractmethod
    def _iterate_forecasts(
        self, request: QuantileRequest, future: Frame, history: Frame, execution: Execution
    ) -> Iterator[Any]:
        """Return the forecasts in parts. With `history` there is one."""

    def _concat_parts(self, parts: Iterator[pl.DataFrame]) -> pl.DataFrame:
        return pl.concat(parts)

    def _convert_table(self, table: pl.DataFrame, *inputs: Frame) -> Frame:
        """Return `table` in the library of the first of `inputs` given, or else of the fit."""
        formats = (FrameFormat.from_frame(frame) for frame in inputs if frame is not None)
        return next(formats, FrameFormat(self.is_pandas)).convert_table(table)
