"""`verify` demotes a record only for its own fault, and judges it as it was first checked."""

import pytest

from registry import Registry, Schedule, Workload
from registry.store import Check, Trial
from tests.tuner.measure.faulty_worker import marked
from tests.tuner.measure.test_measurer import FaultyMeasurer
from tests.tuner.search.fake import Machine
from tuner.backends.cpu.backend import CpuBackend
from tuner.measure import verify as audit
from tuner.measure.measurer import Measurement

RELU = Workload.parse("relu(f32[40])")
SCHEDULE = marked(RELU, "off")


class Bench(Machine):
    """`SCHEDULE` fails with `status`, unless the tolerance is at least `needs`."""

    def __init__(self, status=None, needs=None, default_too=False):
        super().__init__(cost=lambda schedule: 1e-3)
        self.status, self.needs, self.default_too = status, needs, default_too

    def __call__(self, target, timeout):
        return self

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def race(self, schedules, tolerance=None, inputs=None):
        fails = self.status and not (self.needs and (tolerance or 0) >= self.needs)
        return [
            Measurement(s, self.status, "made to fail")
            if fails and (self.default_too or s.trace == SCHEDULE.trace)
            else Measurement(s, seconds=1e-3, ratio=1)
            for s in schedules
        ]


@pytest.fixture
def db():
    with Registry(":memory:") as db:
        yield db


@pytest.fixture
def verified(db, monkeypatch):
    def run(bench, check=None, seconds=1e-3, **options):
        trial = Trial(SCHEDULE, seconds, seconds, check=check)
        db.pin(
            *db.commit_trials(db.start_run(SCHEDULE.target, compiler=CpuBackend.compiler), [trial])
        )
        monkeypatch.setattr(audit, "Measurer", bench)
        (verdict,) = audit.verify(db, **options)
        return verdict.status, db.best(RELU)

    return run


@pytest.mark.parametrize(
    ("bench", "check", "status"),
    [
        (Bench("timeout"), Check(), "skipped"),
        (Bench("memory"), Check(), "skipped"),
        (Bench("wrong", needs=0.1), Check(0.1), "ok"),
        (Bench("wrong"), Check(None, True), "skipped"),
        (Bench("wrong", default_too=True), None, "skipped"),
    ],
)
def test_a_record_keeps_its_pin_and_check_when_it_is_not_to_blame(verified, bench, check, status):
    found, best = verified(bench, check)
    assert (found, best.pinned, best.check) == (status, True, check)


@pytest.mark.parametrize(
    ("bench", "check"),
    [
        (Bench("wrong"), Check()),
        (Bench("wrong"), None),
        (Bench("wrong", needs=0.1), Check(0.01)),
        (Bench("crash"), Check(0.1, True)),
    ],
)
def test_a_record_that_fails_its_own_check_is_demoted(verified, bench, check):
    assert verified(bench, check) == (bench.status, None)


def test_a_stricter_tolerance_is_reported_and_demotes_nothing(verified):
    status, best = verified(Bench("wrong", needs=0.1), Check(0.1), tolerance=1e-6)
    assert (status, best.pinned) == ("wrong", True)


@pytest.mark.parametrize(("stored", "score"), [(1e-9, 1e-3), (10.0, 1e-3), (2e-3, 2e-3)])
def test_a_false_score_is_corrected_and_a_credible_one_kept(verified, stored, score):
    assert verified(Bench(), seconds=stored)[1].score == pytest.approx(score)


def test_a_crash_counts_only_if_it_repeats(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_CRASHED", str(tmp_path / "crashed"))
    with FaultyMeasurer("cpu") as measurer:
        results = measurer.race([marked(RELU, "crash once"), Schedule(RELU)])
    assert (tmp_path / "crashed").exists()
    assert [result.status for result in results] == ["ok", "ok"]
