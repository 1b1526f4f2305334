"""The `explain` command."""

import upweight as uw
from upweight.base.errors import ParameterError
from upweight.cli.flags import DataFile, OutputFlags, ReaderFlags, SavedFitFlags
from upweight.cli.messages import track_computation
lazy from upweight.cli import outputs
lazy from upweight.cli.saved_fits import load_fit, load_prediction_table
lazy from upweight.data.frames import concat_columns, to_polars


def run_explain(
    file: DataFile = "",
    /,
    *,
    saved: SavedFitFlags,
    output: OutputFlags = OutputFlags(),
    reader: ReaderFlags = ReaderFlags(),
) -> None:
    """Split each prediction of a saved fit into the contributions of its terms.

    They sum to the prediction, or to its logarithm or log odds for counts and classes.
    """
    outputs.validate_output_paths([file, saved.fit], output.output)
    with track_computation("Explaining"):
        fit, source_options = load_fit(saved)
        key_columns = fit.recipe.roles.key_columns
        frame = load_prediction_table(fit, file, reader, source_options).frame if file else None
        if not isinstance(fit, uw.Fit):
            table = to_polars(fit.explain_predictions(frame))
        elif frame is None:
            raise ParameterError("There are no rows to explain.", hint="Name their file first.")
        else:
            table = to_polars(fit.explain_predictions(frame))
            table = concat_columns(frame.select(key_columns)[table["row"]], table)
    outputs.emit_rows(table, output, len(key_columns))
