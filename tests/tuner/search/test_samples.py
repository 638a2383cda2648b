"""Tuning a dynamic workload at some sizes times the code that serves every size."""

import json
import random

import numpy as np

import tuner
from registry import Registry, Target, Task, Workload, dispatch
from registry.rules import default_schedule, for_every_size
from tuner.measure.fleet import node
from tuner.measure.workers.compiler import Compiler
from tuner.measure.workers.pool import WorkerPool
from tuner.runtime.encoding import code_from_bytes
from tuner.search.space import Space
from tuner.search.tasks import sweep

DENSE = Workload.parse("dense(f32[n,64], const.f32[48,64])")


def test_the_winner_was_timed_as_the_very_code_that_then_runs(monkeypatch):
    timed, real = [], WorkerPool.compile

    def spy(*args, **keywords):
        results = real(*args, **keywords)
        timed.extend(code_from_bytes(reply.blocks[0]).program for reply in results.values())
        return results

    monkeypatch.setattr(WorkerPool, "compile", spy)
    with Registry(":memory:") as db, dispatch(db):
        (result,) = tuner.tune(DENSE, db, dims={"n": 13}, trials=5, seed=0)
        weights = {"x1": np.ones((48, 64), "float32")}
        kernel = tuner.compile(DENSE, constants=weights).at(n=13)
    assert {program.run.dims for program in timed} == {("n",)}
    assert kernel.source in [program.source for program in timed]
    assert kernel.resolution.record.id == result.best.id


def test_winograd_is_proposed_and_timed_at_a_dynamic_height_and_width():
    general = Workload.parse("conv2d(f32[1,16,h,w], const.f32[16,16,3,3], padding=1)")
    (task,), rng = sweep([Task(general)], {"h": 16, "w": 16}), random.Random(0)
    mixing = next(
        c for c in iter(lambda: Space(task).sample(rng), 0) if c and not c.schedule.is_strict
    )
    assert not for_every_size(general, mixing.schedule).is_strict
    reply = Compiler(Target.host()).compile(
        workload=general.to_json(),
        point='{"h": 16, "w": 16}',
        trace=json.dumps(mixing.schedule.trace),
    )
    assert code_from_bytes(reply.blocks[0]).program.run.dims == ("h", "w")


def test_a_fleet_is_sent_the_dynamic_workload():
    (task,) = sweep([Task(DENSE)], {"n": 13})
    (schedule,) = node._schedules(node.request_for([default_schedule(task.workload, "cpu")], None))
    assert (schedule.workload.general, schedule.workload.point) == (DENSE, {"n": 13})
