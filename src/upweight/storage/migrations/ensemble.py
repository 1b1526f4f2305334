"""Structural migrations of ensembles, retrained models and interval calibration."""

import numpy as np
from numpy.typing import NDArray

from upweight.storage.records import Document, Record

_TRUST_REGION = "squared_radius max_gain recent_max_gain max_excess_loss baseline_loss_bound"
_WARM_START_COUNTERS = "remaining_rows time_count mean_loss"
_SAMPLING_STATE = "label_delay last_tick mean_gap max_gap"
_SCALE_STATE = (
    "bin_unit reference_mean fast_mean fast_weight_sum slow_mean slow_weight_sum last_mean "
    "entry_weight total_weight correction correction_rate row_count time_count"
)


def migrate_to_format_2(document: Document) -> None:
    """Restructure format 1 records, which already have the names in `renames`."""
    group_models = "GroupLevelModel", "RetrainedGroupLevelModel"
    for record in document.find("Aggregator", "RecalibrationExperts", *group_models):
        record["family"] = Record("Binomial" if record.pop("is_probability") else "Gaussian")
    for record in document.find(*group_models):
        state = "family", "moments", "drift", "last_steps", "generations"
        record["expert_sets"] = [record.extract("GroupLevelExperts", *state)]
        record.rename_fields(model="base_model")
        record.name, record["stage"] = "StackedModel", "panel"
    for record in document.find("Aggregator"):
        _migrate_aggregator(record)
        record["long_lead_allowance"] = 0.0
    for record in document.find("ConformalCalibrator"):
        record["scale_state"] = _convert_to_records(record["scale_state"], _SCALE_STATE)
        record["sampling_state"] = _convert_to_records(record["sampling_state"], _SAMPLING_STATE)
    for record in document.find("RetrainingSchedule"):
        # (lead buckets, 2) becomes a ring of one model, whose first entry is the live state.
        record["snapshots"] = np.append(-1, record["snapshots"])[:, None]
    for record in document.find("BoostedTrees"):
        record["has_log_link"] = False
    for record in document.find("ModelTrainer"):
        record["variance_power"] = 0.0
    for record in document.find("TrainedModels"):
        record["min_prediction"] = -np.inf
    for record in document.find("FeatureView"):
        container = record["input_format"]
        record["input_format"] = Record("InputFormat", container=container, has_text=True)
    for record in document.find("ConvergedLogisticModel"):
        record.name, record["family"] = "ConvergedGlm", Record("Binomial")


def _migrate_aggregator(record: Record) -> None:
    record["trust_region"] = _convert_to_records(record["trust_region"], _TRUST_REGION)
    prior, posterior, pending_losses, cumulative_losses, counters = record["warm_start"]
    record["warm_start"] = Record(
        "WarmStart",
        prior=prior,
        posterior=posterior,
        pending_losses=pending_losses,
        cumulative_losses=cumulative_losses,
        is_short=np.zeros(len(prior)),
        counters=_convert_to_records(counters[:3], _WARM_START_COUNTERS),
    )
    record["break_detector"] = Record(
        "BreakDetector",
        expert_losses=np.zeros(len(prior)),
        counters=_convert_to_records(np.zeros(4), "time_count mean_loss age prediction_loss"),
    )
    sums = record.pop("pending_sums").T
    record["pending_baseline_losses"], record["pending_target_squares"] = sums[:2]
    record["pending_gains"] = sums[2:].T


def _convert_to_records(values: NDArray[np.float64], field_names: str) -> NDArray[np.void]:
    """Return one record per row of `values`, whose columns are the space-separated fields."""
    dtype = np.dtype([(name, np.float64) for name in field_names.split()])
    return np.array(values, dtype=np.float64, order="C").view(dtype).reshape(-1)
