"""Memory that a rare large call took is given back."""

import weakref

from tuner.backends.cpu.backend import CpuBackend
from tuner.runtime.staging import Stagings

SMALL, LARGE = 1 << 20, 200 << 20


def call(stagings, size):
    staging = stagings.lease(size)[1]
    stagings.give_back(None, staging)
    return weakref.ref(staging)


def test_one_large_call_leaves_nothing_behind():
    stagings = Stagings(CpuBackend())
    call(stagings, SMALL)
    assert call(stagings, LARGE)() is None


def test_large_calls_keep_their_memory_until_they_stop_coming():
    stagings = Stagings(CpuBackend())
    for _ in range(5):
        kept = call(stagings, LARGE)
        for _ in range(10):
            call(stagings, SMALL)
    assert kept().size >= LARGE
    large, other = (stagings.lease(SMALL)[1] for _ in range(2))
    for staging in (large, other):  # No later call takes the first again.
        stagings.give_back(None, staging)
    del large
    for _ in range(32):
        call(stagings, SMALL)
    assert kept() is None
