"""A tile that outgrows the registers is accumulated in strips, whatever else is in the nest."""

import numpy as np
import pytest

import tuner
from registry import Schedule, Workload
from tuner.backends.cpu.codegen import generate
from tuner.lower import reduction


def wide(spec, columns, extra, target="cpu"):
    schedule = Schedule(Workload.parse(spec), target)
    c = schedule.anchor
    i, j, k = c.loops
    (io, ii), (jo, ji), (ko, ki) = c.split(i, 6), c.split(j, columns), c.split(k, 8)
    c.reorder(jo, io, ko, ki, ii, ji)
    c.parallel(jo)
    c.unroll(ii)
    c.vectorize(ji)
    if extra == "cache":
        c.cache_write(jo)
        c.prefetch(c.operands[1], ki, 4)
    elif extra:
        c.pack(c.operands[1], {"whole": None, "outside": jo, "inside": ko}[extra])
    return schedule


@pytest.mark.parametrize("extra", [None, "whole", "outside", "inside", "cache"])
@pytest.mark.parametrize("columns", [96, 101])
def test_strips_compute_the_whole_tile(columns, extra):
    rng = np.random.default_rng(0)
    x, w, bias = (rng.standard_normal(s, np.float32) for s in ((13, 21), (211, 21), 211))
    schedule = wide("relu(dense(f32[13,21], f32[211,21]) + f32[211])", columns, extra)
    kernel = tuner.compile(schedule.workload, schedule=schedule)
    np.testing.assert_allclose(kernel(x, w, bias), np.maximum(x @ w.T + bias, 0), atol=1e-4)


@pytest.mark.parametrize(("cpu", "accumulators"), [("haswell", 12), ("skylake-avx512", 24)])
def test_only_what_fits_is_held_at_once(cpu, accumulators, monkeypatch):
    monkeypatch.setattr(reduction, "_STEPS", {})  # So that each accumulator has one product.
    schedule = wide("dense(f32[12,16], f32[128,16])", 64, "whole", f"cpu -mcpu={cpu}")
    lines = generate(schedule, []).source.splitlines()
    assert sum("@llvm.fmuladd" in line and "call" in line for line in lines) == accumulators
