"""Adjacent parallel loops are shared among threads as one."""

import random

import numpy as np
import pytest

from registry import Schedule, Workload
from tests.tuner.test_random_schedules import run_guarded
from tuner.lower import lower
from tuner.lower.ir import Parallel


@pytest.mark.parametrize("rows", [3, "n"])
@pytest.mark.parametrize("marked", [False, True])
def test_a_loop_of_one_turn_does_not_end_the_region(rows, marked):
    schedule = Schedule(Workload.parse(f"relu(f32[{rows},1,32,5])"), "cpu -threads=2")
    batch, single, channel, _ = schedule.anchor.loops
    for loop in (batch, single, channel) if marked else (batch, channel):
        schedule.anchor.parallel(loop)
    [[region]] = lower(schedule).run.nests
    assert isinstance(region, Parallel)
    assert [var.extent for var in region.vars][1:] == [1, 32]

    x = np.random.default_rng(0).standard_normal((3, 1, 32, 5), "float32")
    [y] = run_guarded(schedule, [x], random.Random(0), {"n": 3} if rows == "n" else None)
    np.testing.assert_array_equal(y, np.maximum(x, 0))
