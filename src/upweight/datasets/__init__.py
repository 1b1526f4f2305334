"""Data that ships with upweight. `CREDITS.md`, beside this file, gives its source and licence."""

from importlib.resources import files

import polars as pl


def chicago() -> pl.DataFrame:
    """Daily riders, in thousands, entering Chicago's Clark/Lake station from 2001 to 2016.

    Beside `date` and `ridership` are the counts at 20 stations 14 days earlier. The data is
    `Chicago` in the R package modeldata (MIT licence), from Kuhn and Johnson's *Feature
    Engineering and Selection*.

    >>> chicago().shape
    (5698, 22)
    """
    return pl.read_parquet((files(__name__) / "chicago.parquet").read_bytes())
