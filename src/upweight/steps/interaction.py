"""The interaction of two columns."""

from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, NamedTuple, Self

import polars as pl

from upweight.base import limits
from upweight.base.arrays import Floats
from upweight.base.errors import ColumnError, LimitError, ParameterError, format_value
from upweight.base.stored import stored
from upweight.data.frames import get_column_kind, to_float_array
from upweight.data.roles import COLUMN_NAME_HINT
from upweight.steps.base import Step, StepContext


@stored
class InteractionPlan(NamedTuple):
    categories: tuple[str, ...]  # those of the two columns that are categorical
    has_main_effect: bool  # whether the numeric columns are features
    levels: tuple[str, ...] = ()


@stored
@dataclass(frozen=True, repr=False)
class Interaction(Step):
    """Let the effect of `a` depend on `b`.

    Two numbers or Booleans give their product, and two categories a category of their pairs. A
    category and a number give a column of that number for each training level, less the first
    if the number is itself a feature.

    Parameters
    ----------
    a, b : str
        Column names.

    Raises
    ------
    ColumnError
        If a column holds times.
    LimitError
        If a category that is crossed with a number has too many levels.
    """

    is_piecewise_constant: ClassVar[bool] = True

    a: str
    b: str
    _: KW_ONLY
    learned: InteractionPlan | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for parameter, value in ("a", self.a), ("b", self.b):
            if not isinstance(value, str):
                raise ParameterError(
                    parameter=parameter,
                    value=value,
                    expected="a column name",
                    hint=COLUMN_NAME_HINT,
                )

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.a, self.b)))

    @property
    def requires_learning(self) -> bool:
        return self.learned is not None and len(self.learned.categories) == 1

    def plan(self, context: StepContext) -> Self:
        self._validate_columns(self.names, context)
        categories = []
        for name in self.a, self.b:
            if (kind := get_column_kind(context.empty_frame[name])) == "times":
                raise ColumnError(
                    t"{self!r} needs numbers or categories, but {format_value(name)} holds times.",
                    column=name,
                    hint="Add a Calendar step first, and name one of its columns.",
                )
            categories += [name] * (kind == "text" or name in context.roles.group)
        has_main_effect = all(name in context.features for name in {*self.names} - {*categories})
        return self.changed(learned=InteractionPlan(tuple(categories), has_main_effect))

    def learn(self, rows: pl.DataFrame, frequency: Floats | None) -> Self:
        assert self.learned
        name = self.learned.categories[0]
        levels = rows[name].drop_nulls().unique().cast(pl.String).sort()
        if len(levels) > limits.MAX_INTERACTION_LEVELS:
            raise LimitError(
                t"{self!r} needs a column for each of the {len(levels):,} levels of "
                t"{format_value(name)}, and the limit is {limits.MAX_INTERACTION_LEVELS:,}.",
                column=name,
                hint="Merge rare levels, or make it the group and fit each group's own slopes.",
            )
        return self.changed(learned=self.learned._replace(levels=tuple(levels)))

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        assert self.learned
        categories, has_main_effect, levels = self.learned
        name, a, b = f"{self.a}_x_{self.b}", rows[self.a], rows[self.b]
        if len(categories) == 2:
            return (a.cast(pl.String) + " x " + b.cast(pl.String)).to_frame(name)
        if not categories:
            return pl.DataFrame({name: _read_numbers(a) * _read_numbers(b)}, nan_to_null=True)
        category, number = (a, b) if self.a in categories else (b, a)
        labels, values = (
            category.cast(pl.String),
            pl.Series(_read_numbers(number), nan_to_null=True),
        )
        zeros = pl.zeros(len(values), eager=True)
        return pl.DataFrame(
            values.zip_with(labels.eq_missing(level), zeros).alias(
                f"{category.name}_{level}_x_{number.name}"
            )
            for level in levels[has_main_effect and len(levels) > 1 :]
        )

    def __repr__(self) -> str:
        return f"Interaction({self.a!r}, {self.b!r})"


def _read_numbers(column: pl.Series) -> Floats:
    return to_float_array(column.cast(pl.Float64))
