"""What the gate makes of a record's races."""

from types import SimpleNamespace

import pytest

from registry import Registry, Target, Task
from registry.dispatch.plans import PlanResolution
from registry.errors import TuningError
from registry.rules import default_schedule
from tests.registry.store.support import AVX2, ENCODER, model_plan
from tuner.backends.cpu.backend import CpuBackend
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


def test_a_budget_needs_a_measured_plan_of_this_compiler():
    def verdict(kind, require="exact", compiler=CpuBackend.compiler, error=0.01):
        plan, run = model_plan("int8", error), db.plans.start_run(AVX2, compiler, None, None)
        record = db.plans.commit(ENCODER, AVX2, plan, 1.0, run=run, manual=kind == "manual")
        asked = ENCODER.name, Target.parse(AVX2), 0.02
        answer = PlanResolution(kind, *asked, plan, record, missed=kind == "default")
        return gate.plan_fault(answer, require)

    with Registry(":memory:") as db:
        assert verdict("exact") is verdict("manual") is verdict("shared", "shared") is None
        assert "no plan for max_error=0.02" in verdict("default", "shared")
        assert "another target" in verdict("shared")
        assert "compiler version old" in verdict("exact", compiler="old")
        assert "never measured" in verdict("manual", error=None)
