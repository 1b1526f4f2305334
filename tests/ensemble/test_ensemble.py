"""The block loop, and an expert set that is added by registration alone."""

import numpy as np
import polars as pl
import pytest
from batches import make_batch
from custom_experts import LastResidualExperts, register_custom_experts
from invariants import check_invariants
from polars.testing import assert_frame_equal
from tables import assert_close, ignore_data_warnings, make_scenario

import upweight as uw
from upweight.ensemble import ensemble
from upweight.ensemble.expert_set import BlockWriter, ExpertInfo, ExpertSet


def make_autocorrelated_data(correlation, time_count=300, group_count=1):
    rng = np.random.default_rng(0)
    errors = rng.normal(size=time_count)
    for t in range(1, time_count):
        errors[t] += correlation * errors[t - 1]
    t = np.arange(time_count).repeat(group_count)
    x, group = rng.normal(size=len(t)), np.arange(len(t)) % group_count
    return pl.DataFrame({"t": t, "g": group, "x": x, "y": 2 * x + group + errors[t]})


class RecordingExperts(ExpertSet):
    """Records its calls, and requests a block boundary after three timestamps."""

    expert_count = 8

    def __init__(self):
        self.calls = []

    def describe_experts(self):
        return [ExpertInfo("recording", np.inf)] * 8

    def prepare_batch(self, batch, queries, source):
        def fill_block(block, first_column):
            self.calls.append((block.block_range, first_column))

        return BlockWriter(fill_block, [3], lambda: self.calls.append("finished"))


def test_ensemble_splits_at_boundaries_and_assigns_columns():
    expert_sets = [RecordingExperts(), RecordingExperts()]
    batch, queries = make_batch(np.arange(5), np.zeros(5))

    blocks = list(ensemble.Ensemble(expert_sets, None).iterate_blocks(batch, queries, None, 1))

    assert [block.prequential_predictions.shape for block in blocks] == [(3, 1, 16), (2, 1, 16)]
    for experts, column in zip(expert_sets, [0, 8], strict=True):
        assert experts.calls == [((0, 3, 0, 3), column), ((3, 5, 3, 5), column), "finished"]


@pytest.mark.parametrize("model", ["linear", "blend"])
@pytest.mark.parametrize("class_count", [0, 3])
def test_ensemble_is_independent_of_block_size(model, class_count, monkeypatch):
    data = make_autocorrelated_data(0.8, time_count=50, group_count=4)
    if class_count:
        data = data.with_columns(y=np.array(["low", "mid", "high"])[np.digitize(data["y"], [0, 3])])
    workflow = uw.Workflow("t", "y", group="g", model=model)
    expected = uw.backtest(workflow, data)

    monkeypatch.setattr(ensemble, "BLOCK_BYTES", 2_000)
    actual = uw.backtest(workflow, data)

    assert_close(actual.predictions, expected.predictions)
    assert_close(actual.scores(), expected.scores())


@pytest.mark.parametrize("model", ["linear", "trees"])
@pytest.mark.usefixtures("without_structure")
def test_registered_expert_set_improves_predictions(model, monkeypatch):
    data, workflow = make_autocorrelated_data(-0.8), uw.Workflow("t", "y", model=model)
    rmse_without = uw.backtest(workflow, data).scores()["rmse"][0]

    register_custom_experts(monkeypatch)

    assert uw.backtest(workflow, data).scores()["rmse"][0] < 0.8 * rmse_without
    experts = workflow.fit(data).experts().filter(stage="last residual", lead=1)
    assert experts["expert"][0].startswith("-0.")


@pytest.mark.parametrize("stage", ["last residual", "panel"])
@pytest.mark.parametrize("label_delay", [None, 2])
def test_registered_expert_set_backtests_updates_and_saves(
    stage, label_delay, monkeypatch, tmp_path
):
    register_custom_experts(monkeypatch)
    monkeypatch.setattr(LastResidualExperts, "stage", stage)
    data = make_autocorrelated_data(-0.8, group_count=3)
    workflow = uw.Workflow("t", "y", group="g", label_delay=label_delay)
    known, new = data.filter(pl.col("t") <= 299 - (label_delay or 1)), data.filter(t=299)
    expected = uw.backtest(workflow, data, start=299).predictions.select("prediction")

    workflow.fit(known[:600]).save(tmp_path / "fit.uw")
    fit = uw.load(tmp_path / "fit.uw").update(known[600:])

    assert_close(fit.predict(new).select("prediction"), expected)
    if not label_delay:
        assert fit.experts().filter(stage=stage)["expert"].str.contains("last residual").any()


def test_registered_expert_set_leaves_explicit_decay_exact(monkeypatch):
    data, workflow = make_autocorrelated_data(-0.8), uw.Workflow("t", "y", decay=50)
    expected = uw.backtest(workflow, data).predictions

    register_custom_experts(monkeypatch)

    assert_frame_equal(uw.backtest(workflow, data).predictions, expected)


@pytest.mark.parametrize(("seed", "class_count"), [(0, 0), (1, 0), (1, 3)])
def test_registered_expert_set_satisfies_invariants(seed, class_count, monkeypatch):
    register_custom_experts(monkeypatch)

    with ignore_data_warnings():
        check_invariants(make_scenario(seed, "auto", class_count))
