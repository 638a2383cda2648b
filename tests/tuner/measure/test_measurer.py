"""Measuring in real worker processes, with candidates that fail in every way."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from registry.errors import ArgumentError, TargetError, TuningError
from registry.schedule import Schedule
from registry.workload import Workload
from tests.tuner.measure.faulty_worker import marked
from tests.tuner.search.processes import alive, children, eventually
from tuner.measure.measurer import Measurer

DENSE = Workload.parse("dense(f32[5,16], const.f32[7,16])")
ROOT = Path(__file__).parents[3]


class FaultyMeasurer(Measurer):
    worker_module = "tests.tuner.measure.faulty_worker"


@pytest.fixture(scope="module")
def measurer():
    with FaultyMeasurer("cpu") as measurer:
        yield measurer


def good(factor, workload=DENSE):
    schedule = Schedule(workload)
    schedule.anchor.split(schedule.anchor.loops[0], factor)
    return schedule


def test_schedules_are_timed_in_order(measurer):
    schedules = [good(2), marked(DENSE, "slow"), good(1)]
    results = list(measurer.measure(schedules, incumbent=good(1)))
    assert [result.schedule for result in results] == schedules
    assert [(result.status, result.error) for result in results] == [("ok", None)] * 3
    assert results[1].seconds >= 0.02 > results[0].seconds > 0
    assert results[1].ratio > 10 * results[0].ratio > 0
    (alone,) = measurer.measure([good(2)])
    assert alone.seconds > 0 and alone.ratio is None


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("wrong", "wrong", "output"),
        ("off", "wrong", "output"),
        ("stale", "wrong", "output"),
        ("underrun", "wrong", "outside its outputs"),
        ("crash", "crash", "Segmentation fault"),
        ("late crash", "crash", "Segmentation fault"),
        ("scribble", "crash", "Segmentation fault"),
        ("hang", "timeout", "stopped after"),
        ("greedy", "memory", "MB are free"),
        ("killed", "memory", "killed"),
        ("invalid", "error", "compiling: CompileError"),
        ("compiler crash", "crash", "cannot select"),
    ],
)
@pytest.mark.sampled
def test_a_fault_costs_one_trial(measurer, fault, status, cause):
    schedules = [good(2), marked(DENSE, fault), good(3)]
    before, bad, after = measurer.measure(schedules, incumbent=good(1))
    assert (bad.status, bad.seconds, bad.ratio) == (status, None, None)
    assert cause in bad.error
    assert before.ratio > 0 and after.ratio > 0


def test_a_request_to_terminate_is_not_the_kernels_crash(measurer):
    (result,) = measurer.race([marked(DENSE, "terminated")])
    assert (result.status, result.error) == ("ok", None)


def test_timeouts_of_the_compiler_and_of_every_call():
    with FaultyMeasurer("cpu", timeout=1e-12, compile_timeout=2) as hasty:
        hung, late = hasty.measure([marked(DENSE, "compiler hang"), good(2)])
    assert (hung.status, late.status) == ("timeout", "timeout")
    assert "compiling" in hung.error and "one call took" in late.error


def test_a_failing_incumbent_leaves_no_ratio(measurer):
    results = list(measurer.measure([good(2), good(3)], incumbent=marked(DENSE, "crash")))
    assert [(result.status, result.ratio) for result in results] == [("ok", None)] * 2


def test_a_race_finds_its_culprits_and_times_the_rest(measurer):
    faults = [marked(DENSE, fault) for fault in ("wrong", "late crash", "late wrong", "slow")]
    results = measurer.race([faults[0], good(2), *faults[1:], good(2)])
    assert [result.status for result in results] == ["wrong", "ok", "crash", "wrong", "ok", "ok"]
    assert results[1].ratio == results[5].ratio == 1 < results[4].ratio


def test_the_users_tolerance_and_inputs_are_used(measurer):
    def status(**options):
        return next(measurer.measure([marked(DENSE, "off")], **options)).status

    x, w = np.full((5, 16), 1e3, "float32"), np.full((7, 16), 1e3, "float32")
    assert status(tolerance=0.5) == status(inputs=[x, w]) == "ok"
    assert status() == status(inputs={"x0": 0 * x}) == "wrong"


@pytest.mark.parametrize(
    "spec",
    [
        "matmul(f32[0,4], f32[4,3])",
        "matmul(f32[2,0], const.f32[0,3])",
        "dense(u8[3,8], const.i8[4,8])",
        "sum(f64[3,5])",
        "take(const.f32[9,4], i64[3])",
        "dense(f32[3,4], exp(const.f32[5,4]))",
    ],
)
def test_other_workloads_in_the_middle_of_a_batch(measurer, spec):
    batch = measurer.measure([good(2), good(3)], incumbent=good(1))
    assert next(batch).ratio > 0
    (result,) = measurer.race([Schedule(spec)])
    assert (result.status, result.error) == ("ok", None)
    assert next(batch).ratio > 0


def test_more_workloads_than_the_worker_keeps(measurer):
    workloads = [Workload.parse(f"relu(f32[{n}])") for n in range(1, 11)]
    results = [next(measurer.measure([good(1, workload)])) for workload in workloads * 2]
    assert {result.status for result in results} == {"ok"}


def test_a_deadline_ends_the_work_and_blames_nobody(measurer):
    assert list(measurer.measure([good(2)], deadline=time.monotonic())) == []
    assert measurer.race([good(2), good(11)], deadline=time.monotonic()) == []
    for fault in ("hang", "compiler hang"):
        assert list(measurer.measure([marked(DENSE, fault)], deadline=time.monotonic() + 0.5)) == []
    assert next(measurer.measure([good(2)])).status == "ok"


def test_mistakes_are_named(measurer):
    for schedules, options, message in [
        ([good(1), Schedule("relu(f32[3])")], {}, "of one workload"),
        ([Schedule(DENSE, "cpu -threads=999")], {}, "cannot be measured as"),
        ([good(1)], {"inputs": [np.zeros(3)]}, "an array for each of x0, x1"),
        ([good(1)], {"inputs": {"y": np.zeros(3)}}, "no input 'y'"),
        ([good(1)], {"inputs": {"x1": np.zeros(3)}}, "sample input 'x1' must have dtype"),
        ([good(1)], {"tolerance": float("nan")}, "tolerance must be"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            measurer.race(schedules, **options)
    with pytest.raises(ArgumentError, match="timeout must be"):
        Measurer("cpu", timeout=-1)
    with pytest.raises(TargetError):
        Measurer("cuda -arch=sm_90")
    with pytest.raises(TuningError, match="MB are free"):
        measurer.race([Schedule("relu(f32[1000000,1000000])")])


def test_a_worker_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setattr(Measurer, "worker_module", "no_such_module")
    with Measurer("cpu") as broken, pytest.raises(TuningError, match="No module named"):
        broken.race([good(1)])


def test_closing_ends_the_workers():
    others = children(os.getpid())
    with Measurer("cpu") as measurer:
        measurer.start()
        workers = children(os.getpid()) - others
        assert len(workers) >= 2
        assert all(os.getpgid(worker) != os.getpgrp() for worker in workers)
    assert not any(map(alive, workers))


def test_workers_load_no_database_or_model():
    check = """
import sys, tuner.measure.workers.main, tuner.measure.workers.timing_service
import tuner.measure.workers.compiler
print({"sqlalchemy", "alembic", "lightgbm"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", check], cwd=ROOT) == b"set()\n"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_a_script_without_a_main_guard(tmp_path, how):
    script = tmp_path / "script.py"
    script.write_text(f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.path.insert(0, {str(ROOT)!r})
from tests.tuner.measure.faulty_worker import Schedule, marked
from tuner.measure.measurer import Measurer
Measurer.worker_module = "tests.tuner.measure.faulty_worker"
with Measurer("cpu", timeout=1000) as measurer:
    for result in measurer.measure([Schedule("relu(f32[9])"), marked("relu(f32[9])", "hang")]):
        print(result.status, flush=True)
""")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, script], cwd=tmp_path, **pipes) as driver:
        try:
            assert driver.stdout.readline() == b"ok\n"
            workers = children(driver.pid)
            time.sleep(0.2)  # For the second kernel to be entered.
            driver.send_signal(how)
            driver.wait(30)
        finally:
            driver.kill()
    assert len(workers) >= 2
    assert eventually(lambda: not any(map(alive, workers)))


def test_a_forked_child_leaves_its_parents_workers_alone():
    script = """
import os, sys
from registry.schedule import Schedule
from tuner.measure.measurer import Measurer
with Measurer("cpu") as measurer:
    measurer.race([Schedule("relu(f32[9])")])
    listing = f"/proc/self/task/{os.getpid()}/children"
    before = open(listing).read()
    if not (child := os.fork()):
        sys.exit(measurer.race([Schedule("relu(f32[8])")])[0].status != "ok")
    assert os.waitpid(child, 0)[1] == 0
    assert measurer.race([Schedule("relu(f32[9])")])[0].status == "ok"
    assert open(listing).read() == before"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=120)
