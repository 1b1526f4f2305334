"""Structural migrations of steps and recipes."""

import numpy as np

from upweight.storage.records import Document, Record


def migrate_to_format_2(document: Document) -> None:
    """Restructure format 1 records, which already have the names in `renames`."""
    # Format 1 flagged only a row's own day, and read every date from the `holidays` package.
    period = Record("RowPeriod", months=0, days=1)
    selection = Record("HolidaySelection", period=period, years=range(0), days={})
    document.add_fields("Holidays", period=None, label=None, learned=selection)
    document.add_fields("Recipe", screens_labels=False)
    document.add_fields("HistoryTail", label_states=np.zeros((0, 1)))
