"""`tuner.compile`: what it accepts, and that it builds what dispatch chose."""

import numpy as np
import pytest

import tuner
from registry import Registry, Schedule, Target, Task, Workload, dispatch, te
from registry.errors import ArgumentError, ScheduleError, TargetError
from registry.rules import default_schedule
from tests.registry.dispatch.support import dense, factors, tiled, tiling

RNG = np.random.default_rng(0)
X, W = (RNG.standard_normal(shape, np.float32) for shape in ((48, 256), (512, 256)))


def renamed(rows=48, columns=512, depth=256, last=None):
    x = te.placeholder((rows, depth), "float32", name="tokens")
    w = te.placeholder((columns, depth), "float32", name="weights", constant=True)
    r = te.reduce_axis(depth, name="r")
    y = te.compute((rows, columns), lambda a, b: te.sum(x[a, r] * w[b, r], axis=r), name="y")
    z = te.compute(y.shape, lambda p, q: last(y[p, q]), name="z") if last else y
    return Workload([x, w], [z])


def check(kernel, name="x1"):
    result = kernel(X) if name is None else kernel(X, **{name: W})
    np.testing.assert_allclose(result, X @ W.T, atol=1e-3)


@pytest.mark.parametrize("what", [dense(), dense().spec, Task(dense(), "cpu -threads=1")])
def test_it_takes_a_workload_a_spec_or_a_task(what):
    kernel = tuner.compile(what)
    check(kernel)
    assert (kernel.resolution.kind, kernel.schedule.target) == ("default", Task.of(what).target)


def test_no_cache_hides_a_new_record_or_a_change_of_context():
    with Registry(":memory:") as db:
        block = dispatch(db)
        with block:
            before = tuner.compile(dense())
        tuner.tune([dense()], db, trials=4, seed=0)
        with block:
            tuned = tuner.compile(dense())
            db.commit(tiled(dense(), 3, 16, "cpu"), seconds=1e-9)
            newer = tuner.compile(renamed(), constants={"weights": W})
        after = tuner.compile(dense())
    kinds = [kernel.resolution.kind for kernel in (before, tuned, newer, after)]
    assert kinds == ["default", "exact", "exact", "default"]
    assert factors(newer.schedule) == [3, 16]
    assert before.source == after.source
    check(tuned)
    check(newer, None)


def test_a_tuned_layer_answers_under_other_names_and_without_its_activation():
    spec = "dense(f32[1,768], const.f32[768,768])"
    x, w = (RNG.standard_normal(shape, np.float32) / 8 for shape in ((1, 768), (768, 768)))
    with Registry(":memory:") as db:
        tuner.tune([f"tanh({spec})"], db, trials=8, seed=0)
        with dispatch(db):
            same = tuner.compile(renamed(1, 768, 768, te.tanh), constants={"weights": w})
            bare = tuner.compile(spec, constants={"x1": w})
    assert (same.resolution.kind, bare.resolution.kind) == ("exact", "shared")
    np.testing.assert_allclose(same(x), np.tanh(x @ w.T), atol=1e-4)
    np.testing.assert_allclose(bare(x), x @ w.T, atol=1e-4)


def test_a_miss_can_be_tuned_at_once_and_a_shared_answer_later():
    with Registry(":memory:") as db:
        block = dispatch(db, on_miss=tuner.tune_on_miss(db, trials=3))
        with block:
            kernels = [tuner.compile(dense(rows)) for rows in (48, 50)]
            assert [kernel.resolution.kind for kernel in kernels] == ["exact", "shared"]
            tuner.tune(block.untuned, db, trials=3)
            assert tuner.compile(dense(50)).resolution.kind == "exact"
    check(kernels[0])


def test_a_given_schedule_bypasses_dispatch_and_takes_the_callers_names():
    schedule = tiled(dense(), 3, 16, "cpu -threads=3")
    with dispatch(tiling(5), on_miss="error"):
        kernel = tuner.compile(renamed(), schedule=schedule)
    check(kernel, "weights")
    assert (kernel.resolution.kind, factors(kernel.schedule)) == ("manual", [3, 16])
    assert kernel.schedule.target.threads == 3
    moved = tuner.compile(dense(), "cpu -threads=1", schedule=schedule)
    assert moved.schedule.target == Target.parse("cpu -threads=1")


def test_a_given_schedule_is_completed_but_not_changed():
    schedule = Schedule(dense())
    kernel = tuner.compile(dense(), schedule=schedule)
    assert (kernel.schedule.trace, schedule.trace) == (default_schedule(dense()).trace, [])


def test_wrong_arguments_are_named():
    with pytest.raises(ScheduleError, match="not the same workload"):
        tuner.compile(dense(50), schedule=tiled(dense(48)))
    with pytest.raises(ArgumentError, match="dispatch"):
        tuner.compile(dense(), schedule=tiling(6))
    with pytest.raises(ArgumentError, match="Workload"):
        tuner.compile(dense().outputs[0])
    with dispatch(on_miss="error"), pytest.raises(TargetError):
        tuner.compile(dense(), "cuda -arch=sm_10")
