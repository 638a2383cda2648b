"""What a run makes of stalls, of records that were checked otherwise, and of `strict`."""

import functools
import importlib

import pytest
from typer.testing import CliRunner

import tuner
from registry import Registry, Schedule, Task, dispatch
from registry.errors import ArgumentError
from registry.rules import default_schedule
from registry.store import Check
from tests.tuner.search.fake import DENSE, TARGET, Machine, cost
from tuner.cli.app import app
from tuner.search.fingerprint import fingerprint

tuning = importlib.import_module("tuner.search.tune")

TASK = Task(DENSE, TARGET)
DEFAULT = fingerprint(default_schedule(TASK.workload, TARGET))
CONVOLUTION = "conv2d(f32[1,32,16,16], const.f32[32,32,3,3], padding=1)"


@pytest.mark.parametrize("status", ["timeout", "memory"])
def test_trials_that_stalled_are_tried_again_and_cost_no_later_budget(db, status):
    stalled, calm = Machine(fault=lambda _: status), Machine()
    (first,) = stalled.tune([TASK], db, trials=3, seed=0)
    assert first.best is None and len(stalled.trials) == 3
    (second,) = calm.tune([TASK], db, trials=3, seed=1)
    assert second.new_trials == 3 and second.best is not None
    calm.tune([TASK], db, trials=8, seed=1)
    assert calm.programs[0] == DEFAULT and set(calm.programs) > set(stalled.programs)


def test_a_program_that_stalls_in_three_runs_is_given_up(db):
    machine = Machine()
    with Registry(":memory:") as other:
        machine.tune([TASK], other, trials=2, seed=0)
    slow = machine.programs[1]
    machine = Machine(fault=lambda schedule: "timeout" if fingerprint(schedule) == slow else None)
    for trials in (2, 5, 8, 11, 14):
        machine.tune([TASK], db, trials=trials, seed=0)
    assert machine.programs.count(slow) == 3


@pytest.mark.parametrize("status", ["timeout", "memory"])
def test_a_stall_in_a_race_costs_no_record_and_no_pin(db, status):
    (first,) = Machine().tune([TASK], db, trials=4, seed=0)
    pinned, before = db.pin(first.best), {record.trace_json for record in db.records(TASK)}
    Machine(fault=lambda _: status).tune([TASK], db, trials=6, seed=0)
    assert {record.trace_json for record in db.records(TASK)} == before
    assert db.best(TASK).pinned and db.best(TASK).trace == pinned.trace


class Inexact(Machine):
    """Every program is wrong, unless the check has a tolerance or the user's inputs."""

    def _under(self, tolerance=None, inputs=None, **options):
        self.fault = lambda _: None if tolerance or inputs else "wrong"

    def measure(self, schedules, *, incumbent, **options):
        self._under(**options)
        return super().measure(schedules, incumbent=incumbent)

    def race(self, schedules, **options):
        self._under(**options)
        return super().race(schedules)


LENIENT = [({"tolerance": 0.1}, Check(0.1)), ({"inputs": {"x0": object()}}, Check(None, True))]


@pytest.mark.parametrize(("settings", "check"), LENIENT)
def test_a_resumed_run_demotes_nothing_that_passed_another_check(db, settings, check):
    Inexact().tune([TASK], db, trials=3, seed=0, **settings)
    Inexact().tune([TASK], db, trials=5, seed=0)
    assert [record.check for record in db.records(TASK)] == [check] * 3


@pytest.mark.parametrize(("settings", "check"), LENIENT)
def test_what_failed_another_check_is_tried_again(db, settings, check):
    Inexact().tune([TASK], db, trials=3, seed=0)
    (result,) = Inexact().tune([TASK], db, trials=3, seed=0, **settings)
    assert result.new_trials == 3 and result.best.check == check


@pytest.fixture
def machine(monkeypatch):
    """`tune` measures on this one, where Winograd always wins."""
    machine = Machine(lambda schedule: cost(schedule) * (1 if schedule.is_strict else 1e-3))
    monkeypatch.setattr(tuning, "Measurer", lambda target, timeout: machine)
    return machine


def test_strict_forbids_winograd_however_it_is_asked_for(machine, tmp_path):
    path = tmp_path / "records.db"
    tune = functools.partial(tuner.tune, db=path, seed=0, progress=False)
    mixing = Schedule(CONVOLUTION)
    mixing.anchor.rewrite("winograd", tile=2)
    with Registry(path) as db:  # Whether a short search meets it depends on the CPU.
        db.commit(mixing, seconds=1e-9)
    assert not tune(CONVOLUTION, trials=8)[0].best.is_strict
    del machine.trials[:], machine.races[:]

    results = tune(CONVOLUTION, trials=10, strict=True)
    with Registry(path) as db, dispatch(db, strict=True):
        results += tune(CONVOLUTION, trials=12)
    with dispatch(strict=True) as block:
        tuner.compile(CONVOLUTION)
    results += tune(block, trials=14)
    command = ["tune", CONVOLUTION, "--db", str(path), "--trials", "16", "--strict", "-q"]
    assert CliRunner().invoke(app, command).exit_code == 0

    assert [result.best.is_strict for result in results] == [True] * 3
    assert len(machine.trials) >= 8
    assert all(s.is_strict for field in (machine.trials, *machine.races) for s in field)
    with pytest.raises(ArgumentError, match="strict must be True or False"):
        tune(CONVOLUTION, strict="yes")


def test_a_call_in_which_every_task_fails_warns(machine, db, recwarn):
    machine.fault = lambda schedule: "crash" if schedule.workload.flops > 100 else None
    tuner.tune([DENSE, "relu(f32[8])"], db, trials=1, progress=False)
    assert not recwarn.list
    with pytest.warns(tuning.TuningWarning, match="made to be crash.*other 1 failed too") as caught:
        tuner.tune([CONVOLUTION, "relu(f32[800])"], db, trials=1, progress=False)
    assert caught[0].filename == __file__
