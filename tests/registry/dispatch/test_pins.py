"""A pin applies at every thread count, and all that names the best record agrees on it."""

import random

import numpy as np
import pytest

import tuner
from registry import Schedule, Workload, dispatch, resolve
from registry.rules import sample
from registry.schedule import replay
from registry.store import DamagedRecordWarning
from tests.registry.dispatch.support import damage, dense, factors, tiled
from tests.registry.store.support import db, location, sql
from tuner.reference.interpreter import evaluate
from tuner.report.survey import survey

__all__ = ["db", "location"]


def on(threads, cpu="haswell"):
    return f"cpu -mcpu={cpu} -isa=avx2 -threads={threads}"


def served(db, workload, target):
    with dispatch(db, share=False):
        return resolve(workload, target)


def test_every_way_of_asking_names_the_same_record(db, location):
    targets = [*map(on, (1, 2, 3, 4, 10, 16)), on(4, "znver2")]
    records = db.commit_many(
        (tiled(dense(), rows, target=target), rows) for target in targets for rows in (2, 4)
    )
    for pinned in (None, 2, 4, 16):
        if pinned:
            db.pin(records[2 * targets.index(on(pinned)) + 1])
        view, page = dict(sql(location, "SELECT target, id FROM best_records")), survey(db, {})
        for target, row in zip(page["targets"], page["rows"], strict=True):
            best = served(db, dense(), target).record
            assert best.pinned == bool(pinned and "haswell" in target)
            assert [best] == [db.best(dense(), target)] == list(db.find(top=1, target=target))
            assert (view[target], row["record"]) == (best.id, best.id)
    assert [r.target_name for r in db.find(top=1, target=on(9))] == [on(4)]
    assert len(list(db.find(top=1))) == 4


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_a_damaged_pin_gives_way_to_the_same_record_everywhere(db):
    near, far, own = (db.commit(tiled(dense(), target=on(n)), seconds=1) for n in (2, 9, 4))
    damage(db.path, db.pin(near), "{")
    db.pin(far)
    with pytest.warns(DamagedRecordWarning):
        assert served(db, dense(), on(4)).record == db.best(dense(), on(4)) == own


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_a_pin_for_one_thread_keeps_its_steps_and_gains_threads_where_they_pay(db):
    db.pin(db.commit(tiled(dense(480), 5, 32, target=on(1), parallel=False), seconds=1))
    alone, spread = (served(db, dense(480), on(n)) for n in (1, 4))
    assert "parallel for" not in str(alone.schedule) and "parallel for" in str(spread.schedule)
    assert factors(spread.schedule) == [5, 32] and "one thread" in spread.explain()
    db.commit_manual("exp(f32[8])", lambda task, sch: True, on(1))
    assert "parallel" not in str(served(db, "exp(f32[8])", on(4)).schedule)


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
def test_one_parallel_stage_does_not_keep_the_others_on_one_thread(db):
    chain = "dense(dense(f32[256,256], const.f32[256,256]), const.f32[256,256])"
    schedule = Schedule(chain, on(1))
    first, second = schedule.stages
    first.parallel(first.loops[0])
    second.split(second.loops[1], 4)
    db.pin(db.commit(schedule, seconds=1))
    for stage in served(db, chain, on(4)).schedule.stages:
        assert [loop.mark for loop in stage.loops].count("parallel") == 1


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    "spec",
    [
        "relu(dense(f32[70,130], const.f32[150,130]))",
        "softmax(f32[300,700])",
        "conv2d(f32[1,16,20,20], const.f32[24,16,3,3], padding=1)",
        "sum(f32[900,1100], 0)",
    ],
)
def test_spread_schedules_are_right(db, spec, long):
    workload, rng = Workload.parse(spec), np.random.default_rng(0)
    inputs = [rng.random(tensor.shape, "float32") for tensor in workload.inputs]
    (expected,) = evaluate(workload, inputs)
    for seed in range(20 if long else 1):
        made = sample(workload, "cpu -threads=1", random.Random(seed))
        for schedule in (made, replay(workload, made.target, made.trace)):
            db.pin(db.commit(schedule, seconds=1))
            with dispatch(db):
                kernel = tuner.compile(workload, "cpu -threads=2")
            np.testing.assert_allclose(kernel(*inputs), expected, rtol=1e-3)
