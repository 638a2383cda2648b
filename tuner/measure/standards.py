"""Whether a stored record still holds: its compiler, and its blame for a new failure."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from registry.rules import default_schedule
from registry.store.record import TRANSIENT, Check, Record
from tuner.backends.choice import backend_for

if TYPE_CHECKING:
    from tuner.measure.measurer import Measurement
    from tuner.measure.workers.timing_client import Inputs

    Race = Callable[..., list[Measurement]]  # As `Measurer.race`.


def is_to_blame(
    record: Record, failure: Measurement, race: Race, tolerance: float | None, inputs: Inputs | None
) -> bool:
    """Whether a failure, found with this `tolerance` and these `inputs`, demotes the record."""
    if failure.status != "wrong":
        return failure.status not in TRANSIENT
    own, schedule = record.check, failure.schedule
    if own is not None and not own.user_inputs:
        if own == check_of(tolerance, inputs):
            return True
        again = race([schedule], inputs=None, tolerance=own.tolerance)
        return [result.status for result in again] == ["wrong"]
    if own is not None and not inputs:
        return False
    # Its check cannot be repeated. What the default passes, though, is fair to ask of it.
    default = default_schedule(schedule.workload, schedule.target, strict=True)
    tolerance = tolerance if own is None else own.tolerance
    both = race([schedule, default], inputs=inputs, tolerance=tolerance)
    return [result.status for result in both] == ["wrong", "ok"]


def check_of(tolerance: float | None, inputs: Inputs | None) -> Check:
    return Check(tolerance, bool(inputs))


def is_current(record: Record) -> bool:
    """Whether its time or its failure is that of the code which its schedule gives today."""
    return record.compiler == backend_for(record.target).compiler
