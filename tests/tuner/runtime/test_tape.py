"""A tape gives what Python's integers give, or fails."""

import random

import numpy as np
import pytest

from registry.workload import te
from tuner.runtime import tape
from tuner.runtime.selector import Selector


def on_tape(function, *values):
    own = tape.Tape()
    result = own.number(function(*map(own.register, values)))
    frame = np.array(own.frame, np.int64)
    return frame[result] if tape.run(own.cut(), frame) else None


@pytest.mark.parametrize("operation", ["add", "mul", "div", "mod", "min", "max", "less", "log"])
def test_each_operation_is_pythons(operation):
    rng = random.Random(0)
    for _ in range(200):
        a, b = (rng.choice([1, -1]) * rng.randint(1, 10 ** rng.randint(0, 9)) for _ in "ab")
        a = abs(a) if operation == "log" else a
        assert on_tape(lambda *x: tape.apply(operation, *x), a, b) == tape.apply(operation, a, b)


@pytest.mark.parametrize("case", [("mul", 2**40, 2**30), ("add", 2**62, 2**62), ("mod", 5, 0)])
def test_an_overflow_or_a_division_by_zero_fails(case):
    assert on_tape(lambda *x: tape.apply(case[0], *x), *case[1:]) is None


def test_a_selector_picks_the_same_variant_natively():
    rows, depth = te.dim("rows"), te.dim("depth")
    samples = tuple({"rows": a, "depth": b} for a, b in [(1, 64), (8, 8), (64, 512), (700, 30)])
    selector = Selector(((rows * 1, 1.0), (rows * depth, 0.3)), (rows * 1,), samples)
    rng, picked = random.Random(0), set()
    for _ in range(300):
        sizes = {name: int(2 ** rng.uniform(-1, 12)) for name in ("rows", "depth")}
        nearest = min(range(4), key=lambda n: selector.distance(samples[n], sizes))
        native = on_tape(lambda a, b: selector.nearest({"rows": a, "depth": b}), *sizes.values())
        assert native == selector.nearest(sizes) == nearest
        picked.add(nearest)
    assert picked == {0, 1, 2, 3}
