"""One CUDA program computes every size of a dynamic workload, on the emulator."""

import contextlib
import random

import pytest

from registry import ScheduleError, Workload
from registry.rules import default_schedule, for_every_size, sample
from tests.tuner.backends.cuda.emulator import Library
from tests.tuner.backends.cuda.proof import TARGET, emulate, require_compilers
from tests.tuner.kernel.test_dynamic import SPECS, points
from tuner.backends.cuda import nvrtc
from tuner.backends.cuda.codegen import generate
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs


def check(seed):
    rng = random.Random(seed)
    workload = Workload.parse(SPECS[seed % len(SPECS)])
    schedule = default_schedule(workload, TARGET)
    assert "blockIdx.x" in str(schedule) or "threadIdx.x" in str(schedule)
    if seed >= len(SPECS):
        _, home = next(points(workload, rng, 1, least=1))
        with contextlib.suppress(ScheduleError):
            schedule = for_every_size(workload, sample(home, TARGET, rng))
    program = generate(schedule, [tensor.name for tensor in workload.inputs if tensor.constant])
    nvrtc.compile_program(program, TARGET)
    with contextlib.closing(Library(program.source)) as library:
        for turn, (sizes, bound) in enumerate(points(workload, rng, 4)):
            inputs = sample_inputs(bound, seed)
            named = {t.name: array for t, array in zip(bound.inputs, inputs, strict=True)}
            actual = emulate(program, library, named, turn % 2, sizes)
            assert mismatch(actual, evaluate(bound, inputs)) is None, f"{sizes}\n{schedule}"


@pytest.mark.parametrize("seed", range(2 * len(SPECS)))
@pytest.mark.sampled
def test_default_and_sampled_schedules_hold_at_any_size(seed):
    require_compilers()
    check(seed)
