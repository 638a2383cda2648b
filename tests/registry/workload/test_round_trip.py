"""A workload with literals of any type has the same hash when it is read back."""

import random

import numpy as np
import pytest

from registry.workload import Workload, te
from registry.workload.files import read_workloads, write_workloads
from registry.workload.scalar import expr
from registry.workload.scalar.value import Value

INTEGERS = ["int8", "uint8", "int16", "int32", "int64"]


def literals(dtype):
    if dtype in INTEGERS:
        return [0, 1, 3, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)]
    info = np.finfo(dtype)
    return [0.0, -0.0, 0.1, 3.0, float(info.max), float(info.smallest_subnormal), np.inf, np.nan]


def random_workload(rng, dtype):
    x = te.placeholder((4,), dtype)

    def value(i, depth):
        literal = rng.choice(literals(dtype))
        if not depth:
            return rng.choice([x[i], te.cast(i + 2, dtype), Value(expr.const(literal, dtype))])
        a, b = value(i, depth - 1), value(i, rng.randrange(depth))
        return rng.choice(
            [
                lambda: x[i] + literal,
                lambda: x[i] * a - b,
                lambda: te.maximum(a, b),
                lambda: te.where(x[i] < a, b, literal),
                lambda: te.cast(te.cast(a, rng.choice([*INTEGERS, "float32"])), dtype),
            ]
        )()

    return Workload([x], [te.compute((4,), lambda i: x[i] + value(i, 3))])


@pytest.mark.parametrize("dtype", [*INTEGERS, "float32", "float64"])
def test_random_workloads_keep_their_hashes(dtype, long, tmp_path):
    rng = random.Random(dtype)
    workloads = [random_workload(rng, dtype) for _ in range(2000 if long else 40)]
    write_workloads(tmp_path / "all.txt", workloads)
    for before, after in zip(workloads, read_workloads(tmp_path / "all.txt"), strict=True):
        assert (after.hash, after.to_json()) == (before.hash, before.to_json())
        assert (after.family_hash, after.anchor_hash) == (before.family_hash, before.anchor_hash)
