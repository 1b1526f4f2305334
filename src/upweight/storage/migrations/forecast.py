"""Structural migrations of forecasters and their fits."""

from typing import Any

import numpy as np

from upweight.storage.records import Document, Record


def _make_dtype(scalars: str, *more_fields: tuple[str, int]) -> np.dtype[Any]:
    """Return a float64 record dtype: named scalars, then (name, length) fields; 0 is a scalar."""
    fields = [*((name, 0) for name in scalars.split()), *more_fields]
    return np.dtype([(name, "f8", (length,) if length else ()) for name, length in fields])


_SMOOTHING_DTYPES = {
    "current": _make_dtype(
        "age first_step last_step offset max_magnitude scale mean_scale scale_count "
        "index_residual_scale cycle_sum mean long_level long_index_sum slow_scale "
        "outlier_residual drift_noise drift_confidence drift_weight",
        ("drifts", 3),
        ("value_means", 8),
        ("index_means", 8),
        ("age_means", 8),
        ("errors", 72),
        ("tail_ratio", 0),
    ),
    "origins": _make_dtype(
        "scale staleness adjusted lag_1 lag_2 ensemble_level ensemble_seasonal_weight "
        "ensemble_drift error_scale drift_confidence offset",
        ("levels", 3),
        ("mean", 0),
        ("drifts", 3),
    ),
    "seasonal": _make_dtype("", ("indices", 3), ("value", 0)),
    "long_seasonal": _make_dtype("", ("indices", 2), ("index_sum", 0), ("value", 0)),
    "panel_profile": _make_dtype("step series_count index_sum scale_sum"),
}
_EFFECT_DTYPE = _make_dtype("count noise cross_sum square_sum gain outlier_count innovation_count")
_ZERO_SCREEN_DTYPE = _make_dtype("nonzero_count run_count run_length is_outage")


def migrate_to_format_2(document: Document) -> None:
    """Restructure format 1 records, which already have the names in `renames`."""
    document.add_fields("Forecaster", aggregate=None, past_features=(), checkpoint=None)
    document.add_fields("ForecastFit", aggregation=None, cohort=None)
    document.add_fields("Frequency", phases=lambda _: np.zeros(0))
    document.add_fields("Frequency", closed_steps=lambda _: np.zeros(0, np.int64))
    document.add_fields("ForecastModel", error_paths=None, past_model=None, pretrained=None)
    document.add_fields("ForecastModel", cycle_regression=None, mean_gate=None, panel_width=0.0)
    for model in document.find("ForecastModel"):
        _migrate_smoothers(model)
        _add_stages(model)
        model["series_ranks"] = np.arange(len(model["last_steps"]))
    document.add_fields("ResidualModel", is_format_1=True)
    document.rename_class("SeriesState", "SmoothingExpert")
    document.split_array(
        "ForecastModel", "log_parameters", log_offsets=np.s_[:, 0], first_negative_steps=np.s_[:, 1]
    )
    for effects in document.find("ExogenousEffects"):
        _migrate_effects(effects)
    document.rename_class_fields("GlobalModel", scale_regret_state="transform_regret_state")
    document.split_array(
        "GlobalModel",
        "snapshots",
        coefficients=np.s_[:, :, :, :-2],
        lane_weights=np.s_[:, :, :, -2],
        log_weights=np.s_[:, :, 1, -1, 0],
    )
    document.add_fields(
        "GlobalModel",
        mixed_coefficients=lambda model: np.matvec(model["coefficients"], model["lane_weights"]),
    )
    document.split_array(
        "GlobalModel", "regrets", lane_regrets=np.s_[:, :2], transform_regrets=np.s_[:, 2, :2]
    )


def _migrate_effects(effects: Record) -> None:
    """Unpack the regression's decayed and undecayed lanes, and add no flexible column."""
    statistics, width = effects["statistics"], 1 + len(effects["slopes"])
    effects["statistics"] = np.pad(statistics, ((0, 0), (0, 2))).view(_EFFECT_DTYPE)[..., 0]
    lower = np.zeros((2, width + 1, width + 1))
    lower[:, *np.tril_indices(width + 1)] = effects.pop("regression")["moments"][0][:, [4, 7]].T
    effects["moments"] = (lower + np.tril(lower, -1).swapaxes(1, 2))[:, 1:, 1:]
    effects["flexible_columns"] = np.zeros(0, np.int64)
    effects["deviations"] = np.zeros((len(statistics), 0))
    effects["is_numeric"] = np.zeros((len(statistics), 0), dtype=bool)
    effects.pop("sample_count")
    # The filter's first column is the subtracted effect. It starts at the current one.
    filters, gains = effects.pop("filters"), effects["statistics"]["gain"][:, None, None]
    effects["means"], filters = filters[:, 0].copy(), filters[:, 1:]
    filters = np.dstack([gains * filters[..., 1:] @ effects["slopes"], filters])
    effects["levels"], effects["seasonal_indices"] = filters[:, 0].copy(), filters[:, 1:].copy()
    counts, period = statistics[:, 0], filters.shape[1] - 1
    effects["position_counts"] = np.ceil(counts / period)[:, None].repeat(period, axis=1)
    effects["statistics"]["innovation_count"] = np.maximum(counts - period, 0)
    effects["within_moments"], effects["step_mean"] = 0 * effects["moments"], np.zeros(2 + width)
    effects["profile_moments"], effects["gain_prior"] = np.zeros((width, width)), np.array([1.0, 0])
    effects["sample_counts"] = np.array([counts.sum(), 0.0])


def _add_stages(model: Record) -> None:
    """Add the stages that format 1 lacked, as absent or empty, and each series' span."""
    smoothers = model["smoothing_experts"][0]
    state = smoothers["current"]
    for name in "first_step", "last_step":
        model[f"{name}s"] = np.where(state["age"] > 0, state[name], -1).astype(np.int64)
    feature_count = len(model["effects"][0]["slopes"]) if model["effects"] else 0
    for effects in model["effects"]:
        effects["refit_step"] = model["refit_step"]
    model["zero_screen"] = Record(
        "ZeroScreen",
        period=smoothers["period"],
        states=np.zeros(len(state), _ZERO_SCREEN_DTYPE),
        totals=np.zeros(2),
        counts=np.zeros((2, 2, feature_count)),
        flags=np.zeros((2, feature_count), dtype=bool),
    )
    model["distribution"], model["refit_row_count"] = model.pop("calibrator"), model["row_count"]
    model["annual_events"], model["combiner"], model["intermittent_demand"] = [], None, None


def _migrate_smoothers(model: Record) -> None:
    """Give the smoothers' columns field names, and each transform's smoothers their periods."""
    seasons = model["seasons"]
    model["smoothing_experts"], model["series_experts"] = model.pop("series_states"), []
    for index, expert in enumerate(model["smoothing_experts"]):
        expert["period"], expert["long_period"] = (*seasons, 1)[0], (*seasons, 0, 0)[1]
        expert["is_log"] = index == 1
        # A tail ratio of 7.5 continues the fixed outlier threshold of 15.
        expert["current"] = np.pad(expert["current"], ((0, 0), (0, 1)), constant_values=7.5)
        for name, dtype in _SMOOTHING_DTYPES.items():
            expert[name] = expert[name].view(dtype)[..., 0]
