"""Scans and updates on the emulated GPU, in both orders of its threads."""

import contextlib

import numpy as np
import pytest

from registry import Schedule, ScheduleError, te
from registry.rules import default_schedule
from tests.tuner.backends.cuda.emulator import Library
from tests.tuner.backends.cuda.proof import TARGET, emulate, prove, require_compilers
from tests.tuner.sequential_cases import CASES
from tuner.backends.cuda.codegen import generate
from tuner.reference.samples import sample_inputs

QUICK = ("recurrence_with_a_product",)


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_they_match_the_reference(name):
    require_compilers()
    prove(default_schedule(CASES[name](19)[0], TARGET))


@pytest.mark.slow
def test_a_dynamic_update_reports_a_bad_index():
    require_compilers()
    workload, in_numpy = CASES["rows_add"](te.dim("n"))
    program = generate(default_schedule(workload, TARGET))
    inputs = dict(zip(("x0", "x1", "x2"), sample_inputs(workload.bind(n=5)), strict=True))
    with contextlib.closing(Library(program.source)) as library:
        (got,) = emulate(program, library, inputs, sizes={"n": 5})
        np.testing.assert_array_equal(got, in_numpy(*inputs.values())[0])
        inputs["x1"][3] = 9
        with pytest.raises(IndexError):
            emulate(program, library, inputs, sizes={"n": 5})


def test_they_take_no_schedule():
    product = Schedule(CASES["recurrence_with_a_product"](3)[0], TARGET).anchor
    with pytest.raises(ScheduleError, match="take no schedule"):
        product.bind(product.loops[0], "blockIdx.x")
