"""A large result's memory is used again, but never while anything can still see it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tuner
from tuner.runtime import outputs

SIDE = 2100  # A square of float32 is large enough to be recycled.


@pytest.fixture(scope="module")
def outer_sum():
    return tuner.compile(f"f32[{SIDE},1] + f32[1,{SIDE}]")


def call(kernel, value, by_name=False):
    column, row = np.full((SIDE, 1), value, "float32"), np.zeros((1, SIDE), "float32")
    return kernel(x0=column, x1=row) if by_name else kernel(column, row)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_dropped_result_makes_room_for_the_next(outer_sum, by_name):
    outputs._idle.clear()
    address = call(outer_sum, 1, by_name).ctypes.data
    assert len(outputs._idle) == 1
    result = call(outer_sum, 2, by_name)
    assert (result.ctypes.data, outputs._idle, result.flags.writeable) == (address, [], True)
    assert (result == 2).all()


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(
    "view", [np.asarray, np.transpose, np.from_dlpack, memoryview, lambda a: a[5:][::2, 7]]
)
def test_any_view_keeps_its_values(outer_sum, view, by_name):
    kept = view(call(outer_sum, 1, by_name))
    for value in (2, 3):
        assert (call(outer_sum, value, by_name) == value).all()
    assert (np.asarray(kept) == 1).all()


def test_threads_never_share_a_block(outer_sum):
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda value: (call(outer_sum, value) == value).all(), range(32)))


def test_idle_memory_is_bounded_and_a_small_result_takes_no_vast_block():
    blocks = [outputs.lend(size << 20) for size in (300, 100, 100, 100)]
    blocks.clear()
    assert 200 << 20 <= sum(map(len, outputs._idle)) <= outputs.MOST_IDLE_BYTES
    assert outputs.lend(20 << 20).base.nbytes < 40 << 20
