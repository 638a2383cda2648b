"""Proves a GPU schedule without a GPU: NVRTC compiles it, and the emulator runs it.

The emulator takes the threads in forward and in reverse order. Shared memory starts as NaN, and
arrays lie between guard pages. Real warps, memory ordering and the GPU's maths functions go
untested.
"""

import contextlib
import math
import shutil

import numpy as np
import pytest

from registry import Target, Workload
from registry.errors import TargetError
from registry.rules import derive
from tests.tuner.backends.cuda.emulator import Library
from tests.tuner.guarded import Guarded
from tuner.backends.cuda import nvrtc
from tuner.backends.cuda.arrays import ALIGNMENT
from tuner.backends.cuda.codegen import generate
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

TARGET = Target.parse("cuda -arch=sm_90")


def require_compilers():
    missing = None if shutil.which("g++") else "the emulator needs g++"
    try:
        nvrtc.library(TARGET.arch)
    except TargetError as error:
        missing = str(error)
    if missing:
        pytest.skip(missing)


def emulate(program, library, inputs, reverse=False, sizes=None):
    """The outputs, given inputs by name. Every array touches a guard page, at one end or the
    other as the threads' order changes, and starts out as all ones: NaN, if it holds floats."""
    guards = []

    def place(shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        guards.append(Guarded((-(-size // ALIGNMENT) * ALIGNMENT,), "uint8", at_end=not reverse))
        guards[-1].array[...] = 0xFF
        tails.append(guards[-1].array[size:])
        return guards[-1].array[:size].view(dtype).reshape(shape)

    arrays, tails = {}, []
    for name, values in inputs.items():
        arrays[name] = place(values.shape, values.dtype)
        arrays[name][...] = values
    for routine in filter(None, (program.prepare, program.run.at(sizes or {}))):
        outputs, scratch = (
            [place(a.shape, a.dtype) for a in side] for side in (routine.outputs, routine.scratch)
        )
        given, bound = ([arrays[a.name] for a in side] for side in (routine.inputs, routine.bound))
        scratch += [sizes[name] for name in routine.dims]
        if routine.checks_indices:
            scratch.append(place((), "int32"))
            scratch[-1][...] = 0
        pointers = [*given, *outputs, *bound, *scratch]
        for x in routine.launches:
            own = [pointers[slot] for slot in x.slots]
            library.launch(x.symbol, x.grid, x.block, x.shared_bytes, own, reverse)
        if routine.checks_indices and scratch[-1]:
            raise IndexError("an index read from data is out of range")
        arrays |= {a.name: array for a, array in zip(routine.outputs, outputs, strict=True)}
    assert all(guard.intact() for guard in guards) and all((tail == 0xFF).all() for tail in tails)
    return [output.copy() for output in outputs]


def mismatches(schedule, program, seed=0):
    """What is wrong with the results in forward order, and in reverse order; None if nothing."""
    workload = schedule.workload
    inputs = sample_inputs(workload, seed)
    expected = evaluate(workload, inputs)
    named = {t.name: array for t, array in zip(workload.inputs, inputs, strict=True)}
    with contextlib.closing(Library(program.source)) as library:
        return [
            mismatch(emulate(program, library, named, reverse), expected, schedule.tolerance)
            for reverse in (False, True)
        ]


def prove(schedule, seed=0, bind_constants=True):
    """Returns the program and its binary."""
    constants = [t.name for t in schedule.workload.inputs if t.constant and bind_constants]
    program = generate(schedule, constants)
    assert mismatches(schedule, program, seed) == [None, None], f"{schedule.workload}\n{schedule}"
    return program, nvrtc.compile_program(program, schedule.target)


def decided(spec, **decisions):
    """The schedule with these decisions, for whichever stages ask for them."""
    workload, given = Workload.parse(spec), {}
    for _ in decisions:
        names = derive(workload, TARGET, given).choices
        given = {n: decisions[kind] for n in names if (kind := n.split(".")[-1]) in decisions}
    return derive(workload, TARGET, given)
