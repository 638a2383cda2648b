"""Default schedules cost in proportion to their workloads, to find and to run."""

import cProfile
import math
import pstats
import re

import pytest

from registry import Schedule, Workload, ops, te
from registry.rules import default_schedule
from registry.schedule.launch import size_of

CPU, GPU = "cpu -mcpu=haswell -threads=2", "cuda -arch=sm_90"


def chain(step, shape, length):
    tensors = [te.placeholder(shape)]
    for position in range(length):
        tensors.append(step(tensors[-1], position))
    return Workload(tensors[:1], tensors[-1:])


def smooth(x, _):
    rows, columns = x.shape
    return te.compute(
        (rows - 4, columns - 2), lambda i, j: x[i, j + 1] + x[i + 4, j] * x[i + 2, j + 2]
    )


def pool(x, _):
    return ops.max_pool2d(x, 3, stride=1)


def shuffle(x, position):
    shape = [(6, 35, 4), (10, 21, 4), (14, 4, 15), (3, 8, 35)][position % 4]
    return ops.transpose(ops.reshape(x, shape), (2, 0, 1))


@pytest.mark.parametrize(
    ("step", "shape"), [(smooth, (96, 8192)), (smooth, (2048, 2048)), (pool, (1, 1, 64, 4096))]
)
def test_a_chain_of_stencils_recomputes_little(step, shape):
    workload = chain(step, shape, 12)
    plan = default_schedule(workload, CPU).plan
    computed = 0
    for stage in plan.flow.live:
        turns = math.prod(size_of(var.extent) for var in plan.enclosing(stage.key))
        held = plan.box(stage.key).shape if plan.loops[stage.key].attach else stage.tensor.shape
        computed += turns * math.prod(map(size_of, held))
    assert len(plan.flow.live) == 12
    assert computed < 1.6 * sum(math.prod(stage.shape) for stage in workload.stages)


def calls(workload, target):
    with cProfile.Profile() as profile:
        default_schedule(workload, target)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("target", [CPU, GPU])
@pytest.mark.parametrize(
    ("step", "shape", "few"),
    [
        (lambda x, _: ops.tanh(x), (71,), 50),
        (lambda x, position: ops.softmax(x, position % 2), (9, 71), 10),
        (shuffle, (840,), 8),
    ],
    ids=["elementwise", "softmax", "views"],
)
def test_finding_a_default_takes_calls_in_proportion_to_the_stages(step, shape, few, target):
    short, long = (calls(chain(step, shape, length), target) for length in (few, 3 * few))
    assert long < 4.5 * short


def test_no_loop_is_printed_under_the_name_of_one_around_it():
    x, k = te.placeholder((te.dim("j"), 4)), te.reduce_axis(4, "i")
    inner = te.compute(x.shape, lambda i, j: x[i, j] + 1, "inner")
    outer = te.compute(x.shape[:1], lambda i: te.sum(inner[i, k], k), "outer")
    schedule = Schedule(Workload([x], [outer]), CPU)
    schedule.stage("inner").compute_at(schedule.stage("outer").loops[-1])
    names = re.findall(r"for (\S+) in", str(schedule))
    assert len({*names, "j"}) == len(names) + 1 == 5, str(schedule)
