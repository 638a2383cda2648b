"""A product's innermost loop takes several steps a turn, whatever is left over."""

import random

import numpy as np
import pytest

from registry import Schedule, Workload
from tests.tuner.test_random_schedules import run_guarded
from tuner.backends.cpu.codegen import generate


def tiled(depth, block):
    schedule = Schedule(Workload.parse(f"matmul(i32[7,{depth}], i32[{depth},16])"), "cpu")
    c = schedule.anchor
    i, j, k = c.loops
    (io, ii), (ko, ki) = c.split(i, 3), c.split(k, block)
    c.reorder(ko, io, ki, ii, j)
    c.unroll(ii)
    c.vectorize(j)
    return schedule


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("depth", [0, 1, 3, 16, 17, 22, 47])
@pytest.mark.parametrize("block", [16, 19])
def test_every_term_is_taken_once(block, depth, dynamic):
    rng = np.random.default_rng(depth)
    a, b = (rng.integers(1, 99, shape, "int32") for shape in ((7, depth), (depth, 16)))
    schedule = tiled("k" if dynamic else depth, block)
    (c,) = run_guarded(schedule, [a, b], random.Random(0), {"k": depth} if dynamic else None)
    np.testing.assert_array_equal(c, a @ b)


def test_only_the_full_tile_is_repeated():
    schedule = tiled(32, 32)
    vectors = 64 // schedule.target.vector_bytes
    assert generate(schedule).source.count(" = mul <") == (4 * 3 + 1) * vectors
