"""Convolutions that pass over their padding, between guard pages."""

import random

import numpy as np
import pytest

import tuner
from registry import Schedule, Workload
from registry.errors import ScheduleError
from registry.rules import complete, default_schedule, sample
from registry.schedule import replay
from tests.tuner.test_random_schedules import run_guarded
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

TARGET = "cpu -threads=2"
WIDE = "conv2d(f32[1,16,13,14], const.f32[20,16,3,3], padding=9, dilation=9)"


def skipping(workload):
    schedule = Schedule(workload, TARGET)
    schedule.anchor.rewrite("skip_padding")
    return complete(schedule)


@pytest.mark.parametrize(
    "spec",
    [
        f"relu({WIDE} + const.f32[20,1,1])",
        "conv2d(f32[2,7,9,17], f32[9,17,3,2], padding=(12,5), dilation=(12,7), layout='NHWC')",
        "conv2d(f32[1,32,9,8], const.f32[6,16,3,3], padding=((0,7),(6,0)), dilation=3, groups=2)",
        "conv2d(u8[1,16,9,11], const.i8[18,16,3,3], padding=8, dilation=6, stride=(2,3))",
        "conv1d(bf16[3,18,21], const.bf16[17,18,5], padding=32, dilation=16)",
        "conv3d(f32[1,16,2,5,6], const.f32[9,16,3,3,3], padding=(1,4,0), dilation=(1,4,1))",
    ],
)
@pytest.mark.sampled
def test_every_tile_gives_the_reference(spec):
    workload, rng = Workload.parse(spec), random.Random(0)
    inputs = sample_inputs(workload, 0)
    expected = evaluate(workload, inputs)
    for schedule in (skipping(workload), *(sample(workload, TARGET, rng) for _ in range(3))):
        assert mismatch(run_guarded(schedule, inputs, rng), expected) is None, str(schedule)


def test_an_image_of_any_size():
    workload, rng = Workload.parse(WIDE.replace("13,14", "h,w")), random.Random(0)
    schedule = replay(workload, TARGET, default_schedule(workload.bind(h=13, w=14), TARGET).trace)
    assert "skip_padding" in str(schedule.trace)
    for sizes in ({"h": 1, "w": 1}, {"h": 9, "w": 25}, {"h": 20, "w": 7}):
        inputs = sample_inputs(bound := workload.bind(**sizes))
        assert mismatch(run_guarded(schedule, inputs, rng, sizes), evaluate(bound, inputs)) is None


def test_by_default_a_tap_that_never_meets_the_image_is_not_read():
    workload = Workload.parse(WIDE.replace("=9", "=40"))
    x, w = np.ones((1, 16, 13, 14), "f"), np.full((20, 16, 3, 3), np.nan, "f")
    w[:, :, 1, 1] = 1
    assert (tuner.compile(workload, TARGET, constants={"x1": w})(x) == 16).all()


@pytest.mark.parametrize(
    "spec", ["conv2d(f32[1,16,9,9], f32[8,16,3,3])", "max_pool2d(f32[1,16,9,9], 3, padding=1)"]
)
def test_it_needs_padding_of_zeros(spec):
    with pytest.raises(ScheduleError, match="padded with zeros"):
        skipping(Workload.parse(spec))
