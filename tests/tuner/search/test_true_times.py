"""Disturbed times never rank, and trials go where the roofline leaves room."""

import os
import subprocess
import sys

import pytest

import tuner
from registry import Task, Workload, dispatch, resolve
from registry.analysis.roofline import Roofline
from registry.rules import default_schedule
from registry.target import host
from tests.tuner.frontends.onnx.networks import save
from tests.tuner.search.fake import DENSE, TARGET, Machine, cost
from tuner.build.compiled import CompiledModel
from tuner.search.resources import BusyWarning


def test_a_busy_machine_changes_nothing_that_is_served_and_a_quiet_one_goes_on(db):
    machine, default = Machine(), default_schedule(Workload.parse(DENSE), TARGET)
    machine.busy, machine.speed = True, 1 / 23
    with pytest.warns(BusyWarning):
        (busy,) = machine.tune([DENSE], db, trials=24, seed=0)
    assert min(map(cost, machine.trials)) < 0.9 * cost(default)
    assert (busy.best.trace, busy.speedup) == (default.trace, 1)
    (quiet,) = Machine().tune([DENSE], db, trials=24, seed=0)
    assert cost(quiet.best.schedule) <= min(map(cost, machine.trials))
    assert quiet.best.score == pytest.approx(cost(quiet.best.schedule)) and not quiet.best.error
    with pytest.warns(BusyWarning):
        machine.tune([DENSE], db, trials=48, seed=0)
    assert db.best(DENSE, TARGET).trace == quiet.best.trace


@pytest.mark.slow
def test_other_processes_on_every_core_are_noticed(db, monkeypatch):
    monkeypatch.delenv("TUNEBOOK_ASSUME_QUIET")
    spec = "dense(f32[1024,1024], const.f32[1024,1024])"  # A call outlasts a time slice.
    command = [sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: pass"]
    # Linux may deal out time by session, and the timing worker has one to itself.
    loads = [subprocess.Popen(command, start_new_session=True) for _ in range(3 * host.threads())]
    try:
        with pytest.warns(BusyWarning, match="the machine is busy"):
            tuner.tune(spec, db, trials=4)
    finally:
        for load in loads:
            load.kill()
            load.wait()
    assert any("busy" in (record.error or "") for record in db.history(spec))


def test_a_task_at_the_roofline_stops_and_leaves_its_time_to_the_others(db, monkeypatch):
    monkeypatch.setattr("tuner.search.budget.PATIENCE", 24)
    near, far = (Task(f"dense(f32[{n},509], const.f32[769,509])", TARGET) for n in (126, 127))
    machine = Machine(
        lambda s: s.workload.flops / 1e11 * (1.01 if s.workload == near.workload else 3)
    )
    machine.peaks = Roofline(1e11, ((1 << 30, 1e15),))
    results = machine.tune([near, far], db, seconds=1e3, seed=0)
    assert [result.stop for result in results] == ["roofline", "converged"]
    assert results[0].trials < 12 and Roofline.from_json(db.runs()[0].roofline) == machine.peaks


def test_a_winner_that_loses_inside_its_model_is_not_served(db, tmp_path, monkeypatch, capsys):
    text = "net (float[8, 64] x) => (y) { y = MatMul (x, w) }"
    model = tuner.load_onnx(save(tmp_path / "m.onnx", text, weights={"w": (64, 96)}))
    (task,) = model.tasks
    default, profile = default_schedule(task.workload).trace, CompiledModel.profile
    machine = Machine(lambda s: 2e-3 if s.trace == default else 1e-3)

    def in_the_model(self, inputs, runs):
        rows = profile(self, inputs, runs=1)
        return [
            x._replace(seconds=3e-3 if x.resolution.schedule.trace == default else 4e-3)
            for x in rows
        ]

    monkeypatch.setattr("tuner.search.tune.Measurer", lambda target, timeout: machine)
    monkeypatch.setattr(CompiledModel, "profile", in_the_model)
    (result,) = tuner.tune(model, db, trials=6, progress=True)
    with dispatch(db):
        assert resolve(task).schedule.trace == default == result.best.trace
    assert (result.best.seconds, task.footprint) == (3e-3, 64 * 96 * 4)
    assert "m: 3.00 ms before, 3.00 ms now (1.00×)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("is_busy", "words"),
    [(False, "m: 1.00 ms, as before"), (True, "the machine is too busy to time it")],
)
def test_noise_is_not_reported_as_a_gain(db, tmp_path, monkeypatch, capsys, is_busy, words):
    text = "net (float[8, 64] x) => (y) { y = MatMul (x, w) }"
    model = tuner.load_onnx(save(tmp_path / "m.onnx", text, weights={"w": (64, 96)}))
    profile = CompiledModel.profile

    def noisy(self, inputs, runs):
        rows = profile(self, inputs, runs=1)
        return [x._replace(seconds=1e-3 if x.resolution.record else 2e-3) for x in rows]

    monkeypatch.setattr("tuner.search.tune.Measurer", lambda target, timeout: Machine())
    monkeypatch.setattr(CompiledModel, "profile", noisy)
    monkeypatch.delenv("TUNEBOOK_ASSUME_QUIET")
    monkeypatch.setattr("tuner.measure.contention._is_spoiled", lambda *_: is_busy)
    tuner.tune(model, db, trials=1, progress=True)
    last = capsys.readouterr().err.splitlines()[-1]
    assert words in last and "×" not in last
