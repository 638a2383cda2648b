"""The code of a default schedule stays in proportion to its workload, and is still right."""

import numpy as np
import pytest

from registry import Workload, ops, te
from registry.rules import default_schedule
from tests.tuner.backends.cuda import proof
from tests.tuner.lower.test_rounding import emulated
from tuner.backends.cpu import codegen
from tuner.backends.cuda import codegen as cuda_codegen
from tuner.kernel.compile import build
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

CPU = "cpu -mcpu=skylake-avx512 -threads=2"


@pytest.mark.parametrize(
    "link",
    [
        lambda v, i, n: te.where(v > n / 50, v * 0.9, v + 0.25),
        lambda v, i, n: te.where(i % (n + 2) == 0, v * 0.5, v + 1),
    ],
    ids=["on values", "on indices"],
)
def test_a_chain_of_wheres_is_written_once(link):
    x = te.placeholder((37,), "float64")

    def element(i):
        value = x[i]
        for n in range(12):
            value = link(value, i, n)
        return value

    workload = Workload([x], [te.compute((37,), element)])
    on_gpu = default_schedule(workload, proof.TARGET)
    assert codegen.generate(default_schedule(workload, CPU)).source.count("\n") < 3000
    assert len(cuda_codegen.generate(on_gpu, []).source) < 10_000
    inputs = sample_inputs(workload)
    for actual in (build(default_schedule(workload))(*inputs), emulated(on_gpu, inputs)):
        assert mismatch(actual, evaluate(workload, inputs)) is None


def test_a_tile_does_not_repeat_a_write_back_that_divides_lane_by_lane():
    x, w = te.placeholder((67, 99), "int32"), te.placeholder((131, 99), "int32")
    product = ops.dense(x, w)
    y = te.compute(product.shape, lambda i, j: product[i, j] % (product[i, j] // 7 + 3))
    source = codegen.generate(default_schedule(Workload([x, w], [y]), CPU)).source
    assert 0 < source.count("sdiv") <= 16


def test_a_long_chain_of_lookups_is_not_too_deep_to_lower():
    x = y = te.placeholder((5,), "int64")
    for _ in range(100):
        y = ops.take(x, y, 0)
    kernel = build(default_schedule(Workload([x], [y])))
    assert kernel(np.array([1, 2, 3, 4, 0])).tolist() == [1, 2, 3, 4, 0]


def test_only_a_huge_block_goes_without_llvms_optimisations():
    def stencil(side):
        x, taps = te.placeholder((side, side + 16)), range(side)
        y = te.compute((17,), lambda j: sum(sum(x[r, j + s] * (s + 2) for s in taps) for r in taps))
        return default_schedule(Workload([x], [y]))

    assert "optnone" not in codegen.generate(stencil(7)).source
    kernel = build(huge := stencil(31))
    inputs = sample_inputs(huge.workload)
    assert "optnone" in kernel.source
    assert mismatch(kernel(*inputs), evaluate(huge.workload, inputs)) is None
