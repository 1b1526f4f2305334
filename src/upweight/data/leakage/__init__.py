"""Target leakage: feature columns that were computed from their own row's target.

The target among `features`, or a step that reads its own row's target, is an error. A plain column
that was computed from the target cannot be told from an exact law, so that fit runs. Its warning
and its verdict lead with the columns' names, and claim no gain.

The check finds:

- A weighted sum of up to 40 columns that equals the target, up to the rounding of their decimals.
- The same with the log of the target, the logs of columns, or both, so products and ratios too.
- The same with the group's previous label, even if that is not a feature.
- One column that orders the rows exactly as the target does: a rounded, ranked, clipped, binned or
  thresholded copy.
- A column whose missing values mark a class, or one side of a threshold on the target.
- For classes, a column that is the target relabelled.

It does not find:

- A noisy copy.
- A function of several columns that is neither a sum nor a product.
- A column that holds the future of something else.
- A monotone copy in fewer than 50 rows, or 200 for a single threshold.
- An ordering that a common trend or the groups explain.
- A leak confined to old rows.

The check screens 256 of the newest 20,000 training rows, and confirms a single column on all
20,000, so its cost does not grow with the table. A formula needs about twice as many rows as it has
columns. A strong cause that splits the target into clusters with gaps between them, such as a
closed shop, is not reported as a threshold.
"""

from collections.abc import Collection, Sequence

import polars as pl

from upweight.base.errors import Call, Message, format_list, format_value
from upweight.data.leakage.formula import find_formula
from upweight.data.leakage.sample import LabelledSample
from upweight.data.leakage.single_column import (
    find_informative_missingness,
    find_monotone_copy,
    find_relabelled_copy,
)

LEAK_CHECK_ROW_COUNT = 20_000
_MIN_ROW_COUNT = 6


def find_leak(
    frame: pl.DataFrame,
    features: Sequence[str],
    target: str,
    *,
    group: Sequence[str] = (),
    derived_features: Collection[str] = (),
) -> tuple[str, ...]:
    """Find the features that are a noise-free function of the target, or the reverse.

    Only the last `LEAK_CHECK_ROW_COUNT` rows are read, so the cost is bounded.

    Parameters
    ----------
    frame : rows in time order.
    features, target, group : column names.
    derived_features : the features that steps built. They cannot leak on their own.

    Returns
    -------
    The columns of the first leak found, or an empty tuple.

    Examples
    --------
    >>> import numpy as np
    >>> t = np.arange(20.0)
    >>> rows = pl.DataFrame({"a": np.sin(t), "b": np.cos(t), "c": t, "y": np.sin(t) - 2 * t})
    >>> find_leak(rows, ["a", "b", "c"], "y")
    ('a', 'c')
    """
    inputs = [name for name in features if name not in derived_features]
    if not inputs:
        return ()
    sample = LabelledSample.from_frame(frame.tail(LEAK_CHECK_ROW_COUNT), features, target, group)
    if sample.frame.height < _MIN_ROW_COUNT:
        return ()
    if columns := find_relabelled_copy(sample, inputs):
        return columns
    if not set(columns := find_formula(sample)).isdisjoint(inputs):
        return columns
    return find_monotone_copy(sample, inputs) or find_informative_missingness(sample, inputs)


def describe_leak(columns: Sequence[str], target: str) -> str:
    """Return a clause that names the leaking `columns` and the `target`."""
    *others, last = columns
    if not others:
        return f"{format_value(last)} rebuilds {format_value(target)} in whole or in part"
    names = format_list(others, len(others))
    return f"{names} and {format_value(last)} rebuild {format_value(target)}"


def format_leak_warning(columns: Sequence[str], target: str) -> Message:
    """Return the warning for the `columns` that `find_leak` found."""
    return Message(
        t"{describe_leak(columns, target)}, so the target has probably leaked into the features "
        t"and no score can be trusted.\n"
        t"  Unless that relation is known in advance, drop any column that was computed from its "
        t"own row's {format_value(target)}. For past values, use {Call('uw.steps.Lag')} or "
        t"{Call('uw.steps.Diff')}."
    )
