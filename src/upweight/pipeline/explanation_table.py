"""The long table of `Fit.explain_predictions`, built in cache-sized blocks of rows."""

import numpy as np
import polars as pl

from upweight.base.arrays import Floats
from upweight.base.parallel import map_parallel
from upweight.data.reference_rows import (
    list_feature_names,
)
from upweight.pipeline.coefficients import INTERCEPT
from upweight.pipeline.explanation import EXPOSURE, Explainer
from upweight.pipeline.fit_state import FitState
from upweight.pipeline.querying import build_queries, map_queries

_BLOCK_ELEMENTS, _MIN_BLOCK_ROWS = 200_000, 1_000


def build_explanation_table(fit: FitState, frame: pl.DataFrame) -> pl.DataFrame:
    """Return the table of `Fit.explain_predictions`, for the rows from `Fit.select_inputs`."""
    learner, target = fit.learner, fit.learner.target
    queries, has_history = build_queries(fit, frame, horizon=True, include_undecayed=False)
    block_size = max(_BLOCK_ELEMENTS // (learner.encoder.column_count + 1), _MIN_BLOCK_ROWS)
    blocks = [slice(start, start + block_size) for start in range(0, frame.height, block_size)]

    def explain_block(rows: slice) -> dict[str, Floats]:
        return Explainer(fit, *learner.encode_queries(queries.select(rows, 0))).compute_terms()

    parts = map_queries(explain_block, blocks, fit, queries)
    # A stage is listed only if it changes some row.
    features = list_feature_names(learner.encoder)
    stages = [name for name in (parts[0] if parts else ()) if name not in (INTERCEPT, *features)]
    stages = [name for name in stages if any(part[name].any() for part in parts)]
    names = [INTERCEPT, *stages, *features]
    if target.exposure:
        with np.errstate(divide="ignore"):
            log_exposure = np.log(target.read_exposure(queries.frame))[:, None]
        for rows, part in zip(blocks, parts, strict=True):
            part[EXPOSURE] = log_exposure[rows]
        names.append(EXPOSURE)

    outputs, sign, labels = [0], 1.0, pl.DataFrame({"term": names})
    if target.classes is not None:
        order, output_count = (
            target.get_display_order(),
            parts[0][INTERCEPT].shape[1] if parts else 1,
        )
        order = order[-1:] if target.class_count <= 2 else order
        if output_count > 1:
            outputs = (order := order[order < output_count]).tolist()
        else:
            order, sign = order[:1], -1.0 if order[0] == 0 else 1.0
        classes = target.classes.gather(order).alias("class").to_frame()
        labels = classes.join(labels, how="cross", maintain_order="left_right")
    # Every block shares the memory of these labels.
    row_size = labels.height
    labels = labels[np.tile(np.arange(row_size, dtype=np.uint32), min(block_size, frame.height))]

    def build_block(index: int) -> pl.DataFrame:
        rows, values = blocks[index], np.empty((0, row_size))
        if part := parts[index]:
            values = np.array([part[name][:, k] for k in outputs for name in names]).T.copy()
            values[~has_history[rows]] = np.nan
            part.clear()
        row = np.arange(rows.start, rows.start + len(values)).repeat(row_size)
        contribution = (values if sign > 0 else -values).ravel()
        columns = pl.Series("row", row), *labels.head(len(row)).get_columns()
        return pl.DataFrame([*columns, pl.Series("contribution", contribution, nan_to_null=True)])

    blocks, parts = blocks or [slice(0, 0)], parts or [{}]
    return pl.concat(map_parallel(build_block, range(len(blocks))), rechunk=False)
