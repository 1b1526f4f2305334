"""The `drift` command."""

from typing import Any

import upweight as uw
from upweight.base.errors import ParameterError
from upweight.cli.flags import DataFile, ModelFlags, ReaderFlags, ReportFlags, RoleFlags, StepFlags
from upweight.cli.messages import track_computation
lazy from upweight.cli import outputs
lazy from upweight.cli.model_spec import ModelSpec


def run_drift(
    file: DataFile,
    /,
    *,
    roles: RoleFlags = RoleFlags(),
    model: ModelFlags = ModelFlags(),
    steps: StepFlags = StepFlags(),
    output: ReportFlags = ReportFlags(),
    reader: ReaderFlags = ReaderFlags(),
) -> None:
    """Find what changed and when, and how often to refit."""
    outputs.validate_output_paths([file, steps.workflow], output.output, output.report)
    spec = ModelSpec(roles, steps, model)
    table = spec.load_table(file, reader, None)
    workflow, *others = spec.build_workflows(table).values()
    if others:
        raise ParameterError(
            "Drift is measured for one workflow.", hint="Pass one --model and one --decay."
        )
    with track_computation("Detecting drift"):
        drift = uw.detect_drift(workflow, table.frame)
        verdict = drift.verdict

    def get_json() -> dict[str, Any]:
        return {
            "verdict": verdict,
            "notes": drift.notes,
            "change_points": drift.change_points,
            "feature_shifts": drift.feature_shifts,
            "refit_interval": drift.refit_interval,
            "staleness": drift.staleness,
        }

    outputs.emit_result(drift, lambda: drift.change_points, get_json, output)
