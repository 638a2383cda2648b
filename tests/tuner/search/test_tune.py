"""`tuner.tune`, with real workers and real kernels."""

import subprocess
import sys

import numpy as np
import pytest

import tuner
from registry import Registry, Task, TunebookError, Workload, dispatch, ops, te
from registry.rules import default_schedule
from tests.tuner.measure.faulty_worker import fault_of
from tests.tuner.search.processes import ENVIRONMENT
from tuner.backends.cpu import module
from tuner.measure.measurer import Measurer

DENSE = Workload.parse("dense(f32[24,40], const.f32[48,40])")
RNG = np.random.default_rng(0)
X, W = (RNG.standard_normal(tensor.shape, np.float32) for tensor in DENSE.inputs)


def served(db):
    """The kind of answer for `DENSE`, whose kernel must be right."""
    with dispatch(db):
        kernel = tuner.compile(DENSE, constants={"x1": W})
    np.testing.assert_allclose(kernel(X), X @ W.T, atol=1e-4)
    return kernel.resolution.kind


def use_faulty_workers(monkeypatch, fault):
    monkeypatch.setattr(Measurer, "worker_module", "tests.tuner.measure.faulty_worker")
    monkeypatch.setenv("TEST_FAULT", fault)


def test_a_record_is_served_at_once_and_only_inside_dispatch(db):
    assert served(db) == "default"
    first, again = tuner.tune([DENSE, Task(DENSE, name="twin")], db, trials=4)
    assert (served(db), tuner.compile(DENSE).resolution.kind) == ("exact", "default")
    assert next(db.find(retired=True)).trace == default_schedule(DENSE).trace
    assert (first.trials, again.task.name, again.best) == (4, "twin", db.best(DENSE))
    assert first.best.seconds <= first.default_seconds


def test_a_candidate_that_is_fast_because_it_is_wrong_is_never_served(db, monkeypatch):
    use_faulty_workers(monkeypatch, "wrong:2")
    (result,) = tuner.tune(DENSE, db, trials=24, seed=0)
    history = db.history(DENSE)
    assert [r.status for r in history] == [fault_of(r.schedule) or "ok" for r in history]
    assert 0 < result.failures < result.trials
    assert not any(fault_of(record.schedule) for record in db.records(DENSE))


def test_when_every_trial_times_out_the_default_still_works(db):
    (result,) = tuner.tune(DENSE, db, trials=3, timeout=1e-12)
    assert [record.status for record in db.history(DENSE)] == ["timeout"] * 3
    assert "timeout" in result.error
    assert served(db) == "default"


def test_degenerate_workloads_and_a_foreign_target_end_promptly_and_say_why(db):
    foreign = "neoverse-n1" if Task(DENSE).target.vector_bytes > 16 else "haswell"
    specs = ["matmul(f32[1,1], f32[1,1])", "matmul(f32[0,3], f32[3,2])", "sum(f32[2,0], axis=1)"]
    *tiny, other = tuner.tune([*specs, Task(DENSE, f"cpu -mcpu={foreign}")], db, trials=1000)
    assert [(r.stop, r.error, r.trials < 10) for r in tiny] == [("exhausted", None, True)] * 3
    assert (other.trials, other.stop) == (0, "failed")
    assert foreign in other.error


def test_a_dynamic_workload_is_tuned_at_its_sample_sizes(db, tmp_path):
    (path := tmp_path / "layers.txt").write_text("rows: dense(f32[n,40], const.f32[48,40])")
    results = tuner.tune(path, db, trials=2, dims={"n": [1, np.int64(24)]})
    assert [result.task.name for result in results] == ["rows[n=1]", "rows[n=24]"]
    with dispatch(db):
        kernel = tuner.compile("dense(f32[n,40], const.f32[48,40])", constants={"x1": W})
    assert kernel.resolution_for(n=24).record == results[1].best
    for rows in (1, 7, 24):
        np.testing.assert_allclose(kernel(X[:rows]), X[:rows] @ W.T, atol=1e-4)


def test_a_miss_is_tuned_once_and_a_failure_falls_back(db, monkeypatch):
    with dispatch(db, on_miss=tuner.tune_on_miss(db, trials=3)) as block:
        assert [tuner.compile(DENSE).resolution.missed for _ in range(2)] == [True, False]
        assert (len(block.misses), len(db.history(DENSE)), served(db)) == (1, 3, "exact")
        use_faulty_workers(monkeypatch, "wrong")
        with pytest.warns(UserWarning, match="cannot tune .*'wrong'"):
            assert tuner.compile("exp(f32[9])").resolution.kind == "default"


def test_a_backward_pass_tunes_is_right_and_prints_as_python(db):
    x, w, grad = (te.placeholder(shape, "float32") for shape in ((24, 40), (48, 40), (24, 48)))
    outputs = [ops.matmul(grad, w), ops.einsum("bo,bi->oi", grad, x), ops.sum(grad, axis=0)]
    backward = Workload([x, w, grad], outputs)
    (result,) = tuner.tune(backward, db, trials=16, seed=0)
    assert (result.trials, result.failures) == (16, 0)
    g = RNG.standard_normal((24, 48), np.float32)
    with dispatch(db):
        for got, right in zip(
            tuner.compile(backward)(X, W, g), (g @ W, g.T @ X, g.sum(0)), strict=True
        ):
            np.testing.assert_allclose(got, right, atol=1e-4)
    for record in db.records(backward):
        exec(record.schedule.to_python(), names := {})
        assert str(names["sch"]) == str(record.schedule)


def test_sample_inputs_and_a_tolerance_are_used(db):
    take = Workload.parse("take(f32[5,8], i32[3])")
    samples = {take: {"x1": np.array([0, 1, 99], np.int32)}, DENSE: [X, W]}
    bad, strict = tuner.tune(
        [take, DENSE], db, trials=1, tolerance=0, inputs=lambda task: samples[task.workload]
    )
    assert "99" in bad.error
    assert "'wrong'" in strict.error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"trials": 0}, "trials must be"),
        ({"trials": 2.5}, "trials must be"),
        ({"seconds": float("nan")}, "seconds must be"),
        ({"seed": "a"}, "seed must be"),
        ({"progress": "yes"}, "progress must be"),
        ({"rules": [3]}, "rules must be"),
        ({"dims": {"m": [1]}}, "no workload has that dimension"),
        ({"inputs": [X, X]}, "x1"),
        ({"target": "gpu"}, "gpu"),
        ({"workloads": [DENSE, 3]}, "not int"),
        ({"workloads": "exp(f32[n])"}, "needs sizes for n"),
        ({"workloads": "exp(f32[n])", "dims": {"n": [-1]}}, "from 0 up"),
        ({"workloads": "exp(f32[n])", "dims": {"n": range(10**12)}}, "the limit is 100,000"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, arguments, cause):
    with pytest.raises(TunebookError, match=cause):
        tuner.tune(**{"workloads": DENSE, "db": tmp_path / "new.db", **arguments})
    assert not list(tmp_path.iterdir())


def test_a_read_only_registry_is_refused(tmp_path):
    Registry(tmp_path / "a.db").close()
    with Registry(tmp_path / "a.db", readonly=True) as db:
        with pytest.raises(TunebookError, match="readonly"):
            tuner.tune(DENSE, db)
        with pytest.raises(TunebookError, match="readonly"):
            tuner.tune_on_miss(db)


def test_a_script_needs_no_main_guard_and_may_tune_from_a_thread(tmp_path):
    (tmp_path / "script.py").write_text(
        "import threading, tuner\n"
        "print('started')\n"
        f"run = lambda: print(tuner.tune({DENSE.spec!r}, 'a.db', trials=2)[0].trials)\n"
        "threading.Thread(target=run).start()\n"
    )
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["started", "2"], "")


def test_the_search_packs_nothing_and_compile_packs_the_real_weights_once(db, monkeypatch):
    packed, as_callable = [], module.as_callable

    def counting(library, function, bound):
        call = as_callable(library, function, bound)
        if "prepare" not in function.symbol:
            return call
        return lambda weights, out: (packed.append(weights), call(weights, out=out))

    monkeypatch.setattr(module, "as_callable", counting)
    tuner.tune(DENSE, db, trials=12, seed=0)
    assert packed == []
    db.pin(next(r for r in db.records(DENSE) if any(step["op"] == "pack" for step in r.trace)))
    with dispatch(db):
        kernel = tuner.compile(DENSE, constants={"x1": W})
    for _ in range(2):
        np.testing.assert_allclose(kernel(X), X @ W.T, atol=1e-4)
    assert [np.array_equal(weights, W) for weights in packed] == [True]
