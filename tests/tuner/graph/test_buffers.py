"""Placing buffers in one block."""

import itertools
import random

from tuner.build.buffers import Buffer, place, share


def test_buffers_that_live_together_never_overlap():
    rng = random.Random(0)
    for _ in range(200):
        births = [rng.randrange(12) for _ in range(rng.randrange(14))]
        buffers = [Buffer(rng.randrange(9), born, born + rng.randrange(5)) for born in births]
        offsets, total = place(buffers)
        placed = list(zip(offsets, buffers, strict=True))
        assert all(0 <= at <= total - buffer.size for at, buffer in placed)
        for (i, a), (j, b) in itertools.combinations(placed, 2):
            if a.first <= b.last and b.first <= a.last:
                assert set(range(i, i + a.size)).isdisjoint(range(j, j + b.size))


def test_a_chain_needs_two_buffers():
    assert place([Buffer(8, n, n + 1) for n in range(10)])[1] == 16


def test_buffers_that_live_together_never_share_a_slot():
    rng = random.Random(0)
    births = [rng.randrange(40) for _ in range(60)]
    buffers = [Buffer(rng.randrange(9), born, born + rng.randrange(5)) for born in births]
    for (i, a), (j, b) in itertools.combinations(zip(share(buffers), buffers, strict=True), 2):
        assert i != j or a.last < b.first or b.last < a.first
    assert set(share([Buffer(8, n, n + 1) for n in range(10)])) == {0, 1}
