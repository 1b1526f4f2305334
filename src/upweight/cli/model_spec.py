"""Load the training table and build the workflows that the flags describe."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import upweight as uw
from upweight.base.errors import format_list
from upweight.cli.flags import ModelFlags, ReaderFlags, RoleFlags, StepFlags
from upweight.cli.inputs import InputTable, load_stream, load_table
from upweight.cli.messages import UsageError
from upweight.cli.parsing import (
    parse_decay_flag,
    parse_model_flag,
    parse_scalar,
    resolve_column,
    resolve_columns,
    split_values,
)
from upweight.cli.step_flags import build_steps, get_step_columns


@dataclass(frozen=True)
class ModelSpec:
    """The flags that define a workflow or a forecaster."""

    roles: RoleFlags
    steps: StepFlags
    model: ModelFlags = ModelFlags()

    def load_table(
        self,
        file: str,
        reader: ReaderFlags,
        keep: list[str] | None = None,
        *,
        is_streamed: bool = False,
        extra_columns: list[str] | None = None,
    ) -> InputTable:
        """Load the training file. If the features are named, only the used columns must parse."""
        roles, used_columns = self.roles, None
        if is_streamed:
            return load_stream(file, reader, roles)
        if roles.target and roles.features is not None and not self.steps.workflow:
            used_columns = [roles.target, *roles.features, *get_step_columns(self.steps)]
            used_columns += extra_columns or ()
            used_columns += filter(
                None,
                [
                    self.model.importance,
                    self.model.frequency,
                    self.model.exposure,
                    self.model.label_time,
                ],
            )
        return load_table(file, reader, roles, used_columns, keep)

    def get_common_arguments(self, table: InputTable) -> dict[str, Any]:
        """Return the arguments that both `Workflow` and `Forecaster` take."""
        columns, features = table.frame.columns, self.roles.features
        if not (name := self.roles.target or table.default_target):
            others = [name for name in columns if name != table.time]
            raise UsageError(
                "--target is required: it names the column to predict.",
                parameter="target",
                hint=f"Choose from {format_list(others, max_count=30)}.",
            )
        target = resolve_column(name, columns)
        arguments: dict[str, Any] = {
            "time": table.time,
            "target": target,
            "group": resolve_columns(self.roles.group, columns) or None,
            "steps": build_steps(self.steps, columns, target),
        }
        if features is not None:
            is_empty = features == ["none"] and "none" not in columns
            arguments["features"] = [] if is_empty else resolve_columns(features, columns)
        return arguments

    def build_workflows(self, table: InputTable) -> dict[str, uw.Workflow]:
        """Return a workflow per model and decay, named by the values that differ among them."""
        flags, columns = self.model, table.frame.columns
        arguments: dict[str, Any] = self.get_common_arguments(table) | {
            "family": flags.family,
            "tweedie_power": flags.tweedie_power,
            "exposure": flags.exposure and resolve_column(flags.exposure, columns),
            "task": flags.task,
            "per_group": flags.per_group,
            "target_transform": flags.target_transform,
            "label_delay": flags.label_delay and parse_scalar(flags.label_delay),
            "label_time": flags.label_time and resolve_column(flags.label_time, columns),
            "importance": flags.importance and resolve_column(flags.importance, columns),
            "frequency": flags.frequency and resolve_column(flags.frequency, columns),
        }
        models = dict.fromkeys(split_values(flags.model) or ["linear"])
        decays = dict.fromkeys(split_values(flags.decay) or ["auto"])
        workflows = {}
        for model, decay in product(models, decays):
            name = ", ".join([model] * (len(models) > 1) + [f"decay {decay}"] * (len(decays) > 1))
            workflows[name] = uw.Workflow(
                **arguments,
                model=parse_model_flag(model),
                decay=parse_decay_flag(decay),
            )
        return workflows
