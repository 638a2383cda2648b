"""What the gate makes of a record's races."""

from types import SimpleNamespace

import pytest

from registry import Registry, Task
from registry.errors import TuningError
from registry.rules import default_schedule
from tuner.measure import gate
from tuner.measure.measurer import Measurement


def fault(races, seconds=1e-3):
    """A race is a ratio to the default's time, which is negative if it was disturbed."""
    task, ratios = Task("exp(f32[64])"), iter(races)
    schedule = default_schedule(task.workload, task.target)

    def race(schedules, **_):
        ratio = next(ratios)
        return [
            Measurement(schedule, seconds=seconds * each, ratio=each, disturbed=ratio < 0)
            for each in (1, abs(ratio))
        ]

    with Registry(":memory:") as db:
        record = db.commit(schedule, seconds=seconds)
        answer = SimpleNamespace(task=task, schedule=schedule)
        return gate._timed(answer, record, db, SimpleNamespace(race=race), 1.1).fault


@pytest.mark.parametrize("races", [[1.05], [2, -3, 1], [-1, -3, -1.05]])
def test_one_quiet_race_or_most_disturbed_ones_clear_a_record(races):
    assert fault(races) is None


def test_only_quiet_races_condemn_it():
    assert "0.50× the default's speed" in fault([-1, 2, -1])
    with pytest.raises(TuningError, match="too busy"):
        fault([-1, -2, -2])


def test_a_loss_of_a_microsecond_is_none():
    assert fault([2], seconds=1e-6) is None
    assert fault([2, 2, 2], seconds=1e-5)
