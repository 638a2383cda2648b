"""A producer lies in its consumer's output only where nothing that is still needed is lost."""

import numpy as np
import pytest

import tuner
from registry import Schedule, Workload, te
from registry.rules import default_schedule
from tuner.backends.cpu.codegen import generate


def test_a_softmax_keeps_its_powers_in_the_output():
    schedule = default_schedule(Workload.parse("softmax(f32[64,50000])"), "cpu -threads=2")
    assert generate(schedule).run.workspace_bytes < 50000


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("reach", [0, 1])
@pytest.mark.parametrize("sums_inside", [False, True])
def test_other_readers_find_the_values_that_they_need(rows, reach, sums_inside):
    x, k = te.placeholder((7, 40), name="x"), te.reduce_axis(40)
    twice = te.compute(x.shape, lambda i, j: 2 * x[i, j], name="twice")
    sums = te.compute((7,), lambda i: te.sum(twice[te.maximum(i - reach, 0), k], k), name="sums")
    y = te.compute(x.shape, lambda i, j: twice[i, j] - sums[i], name="y")
    schedule = Schedule(Workload([x], [y]))
    last = schedule.stage("y")
    outer = last.split(last.loops[0], rows)[0]
    inner = last.split(last.loops[2], 16)[0]
    schedule.stage("sums").compute_at(inner if sums_inside else outer)
    schedule.stage("twice").compute_at(outer)

    data = np.arange(280, dtype="f").reshape(7, 40)
    expected = 2 * data - 2 * data.sum(1, keepdims=True)[np.maximum(np.arange(7) - reach, 0)]
    kernel = tuner.compile(schedule.workload, schedule=schedule)
    np.testing.assert_array_equal(kernel(data), expected)


def test_producers_at_two_loops_do_not_both_lie_in_the_output():
    schedule = Schedule("sqrt(f32[5,7]) + relu(f32[5,7])")
    *producers, last = schedule.stages
    for producer, loop in zip(producers, last.loops, strict=True):
        producer.compute_at(loop)
    x, y = np.full((5, 7), 4, "f"), np.full((5, 7), 3, "f")
    assert (tuner.compile(schedule.workload, schedule=schedule)(x, y) == 5).all()
