"""Traces replay or are declined, and print as Python that rebuilds them."""

import json
import random

import pytest

from registry import Schedule, ScheduleError, Workload, te
from registry.rules import complete, default_schedule, sample
from registry.schedule import replay, replay_anchor

TARGET = "cpu -mcpu=haswell -threads=4"
CONV = "conv2d(f32[{},16,14,14], const.f32[32,16,3,3], padding=1)"


def test_a_trace_survives_json_and_replays_at_another_size():
    trace = json.loads(json.dumps(default_schedule(Workload.parse(CONV.format(2)), TARGET).trace))
    other = replay(Workload.parse(CONV.format(7)), TARGET, trace)
    assert other.trace == trace
    assert "vectorize" in str(other)


def test_changing_a_returned_trace_leaves_the_schedule_alone():
    schedule = default_schedule(Workload.parse(CONV.format(1)), TARGET)
    before = json.dumps(schedule.trace)
    next(step for step in schedule.trace if step["op"] == "split")["factors"].append(3)
    assert json.dumps(schedule.trace) == before


def test_an_anchor_replay_keeps_the_anchors_steps_and_leaves_the_neighbours():
    source = default_schedule(Workload.parse("tanh(dense(f32[64,96], const.f32[80,96]))"), TARGET)
    other = Workload.parse("relu(dense(exp(f32[9,96]), const.f32[80,96]) + const.f32[80])")
    borrowed = replay_anchor(other, TARGET, source)
    assert [s["op"] for s in borrowed.trace] == [s["op"] for s in source.trace[1:]]
    assert {step["stage"] for step in borrowed.trace} == {borrowed.anchor.handle}
    assert [s.name for s in complete(borrowed).stages if not s.inlined] == ["exp", "dense"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.sampled
def test_a_damaged_trace_replays_or_raises_schedule_error(seed):
    rng = random.Random(seed)
    workload = Workload.parse(f"relu({CONV.format(2)})")
    junk = [None, -1, 0, 2**70, 1.5, True, "", "s0", "s9.a0", "r0.0", [], [[]], {}, {"a": 1}]
    declined = 0
    for _ in range(60):
        trace = sample(workload, TARGET, rng).trace
        step = rng.choice(trace)
        key = rng.choice(list(step))
        damage = rng.randrange(4)
        if damage == 0:
            del step[key]
        elif damage == 1:
            trace.remove(step)
        else:
            step[key] = rng.choice(junk) if damage == 2 else [rng.choice(junk)]
        try:
            assert str(replay(workload, TARGET, trace))
        except ScheduleError:
            declined += 1
    assert declined > 30


@pytest.mark.parametrize("trace", [None, "split", {"op": "split"}, [3], [{"op": ["split"]}]])
def test_what_is_not_a_trace_is_declined(trace):
    with pytest.raises(ScheduleError):
        replay(Workload.parse(CONV.format(1)), TARGET, trace)


@pytest.mark.parametrize("name", ["sch", "class", "1st", "a b", "x'); raise SystemExit #", "é"])
def test_names_stay_text_in_the_printed_program(name):
    x = te.placeholder((8, 8), "float32", name="x")
    k = te.reduce_axis(8, name=name)
    total = te.compute((8,), lambda task: te.sum(x[task, k], axis=k), name=name)
    schedule = default_schedule(Workload([x], [total], name=name), TARGET)
    namespace = {}
    exec(schedule.to_python(), namespace)
    assert namespace["sch"].trace == schedule.trace
    assert namespace["sch"].stages[0].name == name


def test_the_printed_function_schedules_an_equal_workload():
    schedule = default_schedule(Workload.parse(CONV.format(1)), TARGET)
    namespace = {}
    exec(schedule.to_python(), namespace)
    fresh = Schedule(schedule.workload, TARGET)
    assert namespace["schedule_fn"](None, fresh) is True
    assert str(fresh) == str(schedule)
