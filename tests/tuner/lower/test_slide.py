"""An unrolled stencil slides its window: it loads less, and no bit of the result changes."""

import random
import re

import numpy as np
import pytest

from registry import Workload
from registry.rules import default_schedule
from tests.tuner.test_random_schedules import run_guarded
from tuner.backends.cpu.codegen import generate
from tuner.lower import driver
from tuner.reference.samples import sample_inputs
from tuner.runtime import jit

SPECS = [
    "conv2d(f32[1,4,56,56], const.f32[4,1,3,3], padding=1, groups=4)",
    "relu(conv2d(f32[1,3,57,61], const.f32[3,1,3,3], stride=2, groups=3) + const.f32[3,1,1])",
    "max_pool2d(f32[1,2,112,112], 3, stride=2, padding=1)",
]


def accesses(schedule):
    text = jit.assembly(generate(schedule).source, schedule.target)
    return len(re.findall(r"(?m)^\tv.*\(%r", text))


@pytest.mark.parametrize("spec", SPECS)
def test_sliding_saves_loads_and_changes_nothing_else(spec, monkeypatch):
    schedule = default_schedule(Workload.parse(spec), "cpu -mcpu=haswell -threads=1")
    inputs = sample_inputs(schedule.workload, 0)
    slid, fewer = run_guarded(schedule, inputs, random.Random(0)), accesses(schedule)
    monkeypatch.setattr(driver, "slide", lambda block: block)
    np.testing.assert_array_equal(slid, run_guarded(schedule, inputs, random.Random(0)))
    assert 1.2 * fewer < accesses(schedule)
