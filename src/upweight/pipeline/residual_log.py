"""Record prequential predictions on a worker, to update the driver's calibrator later."""

from dataclasses import dataclass, field

from upweight.base.arrays import Bools
from upweight.conformal.base import Calibrator, ObservedRows


@dataclass
class ResidualLog:
    """A calibrator needs every residual in order, but affects no prediction, so it can lag."""

    # Each batch, with the mask of its rows that have a rare level.
    batches: list[tuple[ObservedRows, Bools]] = field(default_factory=list)

    def replay(self, calibrator: Calibrator) -> None:
        """Update `calibrator` with every recorded batch, in order."""
        for rows, has_rare_level in self.batches:
            calibrator.process_rows(rows.without_residuals(has_rare_level))
