"""Any schedule that the primitives accept computes the reference, and stays inside its buffers."""

import random

import numpy as np
import pytest

from registry import Target, Workload
from registry.rules import complete, default_schedule, sample
from registry.schedule import replay
from tests.tuner.foreign import portable
from tests.tuner.guarded import Guarded
from tests.tuner.random_cases import random_steps, random_workload
from tuner.backends.cpu.codegen import generate
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs
from tuner.runtime import jit
from tuner.runtime.entry import as_callable

_NAMES = ("cpu -threads=2", "cpu -threads=1", "cpu -mcpu=haswell -threads=3", "cpu -mcpu=x86-64")
TARGETS = [t for t in map(Target.parse, _NAMES[:1] * 2 + _NAMES) if jit.can_run(t)]


def run_guarded(schedule, inputs, rng, sizes=None):
    """The outputs, with every argument, packed constant and output between guard pages."""
    tensors = schedule.workload.inputs
    program = generate(schedule, [t.name for t in tensors if t.constant and rng.random() < 0.9])
    source, target = program.source, schedule.target
    if not jit.can_run(target):
        jit.compile_object(source, target)
        source, target = portable(source), Target.host()
    library = jit.load(jit.compile_object(source, target), target)
    guards = []

    def place(shape, dtype, values=None):
        guards.append(Guarded(shape, dtype, at_end=rng.random() < 0.7))
        if values is not None:
            guards[-1].array[...] = values
        return guards[-1].array

    arrays = {t.name: place(a.shape, a.dtype, a) for t, a in zip(tensors, inputs, strict=True)}
    for function in filter(None, (program.prepare, program.run.at(sizes or {}))):
        outputs = tuple(place(a.shape, a.dtype) for a in function.outputs)
        vector = [np.array([sizes[d] for d in function.dims], "int64")] if function.dims else []
        call = as_callable(library, function, [arrays[a.name] for a in function.bound] + vector)
        call(*(arrays[a.name] for a in function.inputs), out=outputs)
        arrays |= {a.name: array for a, array in zip(function.outputs, outputs, strict=True)}
    assert all(guard.intact() for guard in guards)
    return list(outputs)


def check_seed(seed, targets=TARGETS):
    rng = random.Random(seed)
    workload, target = random_workload(rng), rng.choice(targets)
    inputs = sample_inputs(workload, seed)
    expected = evaluate(workload, inputs)
    by_hand = random_steps(workload, target, rng)
    for schedule in (sample(workload, target, rng), rng.choice((by_hand, complete(by_hand)))):
        actual = run_guarded(schedule, inputs, rng)
        assert mismatch(actual, expected) is None, f"{workload}\n{schedule}"
        assert str(replay(workload, target, schedule.trace)) == str(schedule)
        namespace = {}
        exec(schedule.to_python(), namespace)
        assert namespace["sch"].trace == schedule.trace
        assert [s.name for s in namespace["sch"].stages] == [s.name for s in schedule.stages]


@pytest.mark.parametrize("seed", range(200))
@pytest.mark.sampled
def test_random_workloads_and_schedules_match_the_reference(seed):
    check_seed(seed)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("spec", ["matmul(f32[7,5], f32[5,n])", "softmax(f32[3,n])"])
@pytest.mark.sampled
def test_every_dynamic_tail_along_the_vectors_is_right(spec, target):
    workload, rng = Workload.parse(spec), random.Random(0)
    schedule = replay(workload, target, default_schedule(workload.bind(n=256), target).trace)
    for n in (1, 15, 16, 17, 32, 33, 48, 49, 64 + 9):
        inputs = sample_inputs(bound := workload.bind(n=n))
        actual = run_guarded(schedule, inputs, rng, {"n": n})
        assert mismatch(actual, evaluate(bound, inputs)) is None, n
