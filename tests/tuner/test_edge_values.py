"""Kernels agree with NumPy on edge values, in value and in dtype. `--long` runs the whole table."""

import contextlib
import random

import numpy as np
import pytest

import tuner
from registry import Schedule, Target, Workload, te
from registry.errors import WorkloadError
from registry.rules import default_schedule
from registry.workload.scalar.dtypes import is_float
from tests.tuner.backends.cuda import proof
from tests.tuner.backends.cuda.emulator import Library
from tests.tuner.edge_table import BINARY, groups
from tuner.backends.cuda import nvrtc
from tuner.backends.cuda.codegen import generate
from tuner.runtime import jit

GROUPS = {name: (rows, arrays) for name, rows, arrays in groups()}
_CPUS = ("", "-mcpu=skylake-avx512", "-mcpu=haswell", "-mcpu=x86-64")
_TARGETS = [Target.parse(f"cpu {cpu} -threads=1") for cpu in reversed(_CPUS)]
TARGETS = {target.isa: target for target in _TARGETS if jit.can_run(target)}
BACK_ENDS = [*(f"{isa} {form}" for isa in TARGETS for form in ("scalar", "vector")), "cuda"]
QUICK_ROWS = 26


def vectorised(workload, target):
    schedule, lanes = Schedule(workload, target), target.vector_bytes // 4
    if any(stage.reducer for stage in workload.stages):
        return default_schedule(workload, target)
    for stage in schedule.stages:
        stage.vectorize(stage.split(stage.loops[-1], lanes)[1])
    return schedule


def run(workload, arrays, back_end):
    if back_end == "cuda":
        proof.require_compilers()
        program = generate(default_schedule(workload, proof.TARGET), [])
        nvrtc.compile_program(program, proof.TARGET)
        named = {t.name: array for t, array in zip(workload.inputs, arrays, strict=True)}
        with contextlib.closing(Library(program.source)) as library:
            return proof.emulate(program, library, named)
    isa, form = back_end.split()
    schedule = (Schedule if form == "scalar" else vectorised)(workload, TARGETS[isa])
    outputs = tuner.compile(workload, TARGETS[isa], schedule=schedule)(*arrays)
    return outputs if isinstance(outputs, tuple) else [outputs]


def agreement(row, arrays, got, want):
    if not is_float(want.dtype.name):
        return got == want
    right = (got == want) | (np.isnan(got) & np.isnan(want))
    if not row.roundings:
        return right & ((np.signbit(got) == np.signbit(want)) | (want != 0) | (not row.signed))
    info = np.finfo(want.dtype)
    size = np.maximum(abs(want), row.scale(*arrays) if row.scale else 0)
    allowed = row.roundings * info.eps * size + 2 * info.smallest_subnormal
    return right | (np.isfinite(want) & (abs(got - want) <= allowed))


@np.errstate(all="ignore")
def faults(rows, arrays, back_end):
    """What differs from NumPy, and how many values were compared."""
    inputs = [te.placeholder(a.shape, a.dtype.name, f"x{n}") for n, a in enumerate(arrays)]
    found, cases = [], []
    for row in rows:
        ours = want = None
        with contextlib.suppress(WorkloadError):
            ours = row.ours(*inputs)
        with contextlib.suppress(TypeError, OverflowError, ValueError):
            want = row.numpy(*arrays)
        if ours is not None and want is not None:
            cases.append((row, ours, want))
        elif (ours is not None or want is not None) and not is_refused_here(row, arrays):
            found.append(f"{row.name}: only {'NumPy' if ours is not None else 'te'} refuses it")
    outputs = run(Workload(inputs, [ours for _, ours, _ in cases]), arrays, back_end)
    for (row, _, want), got in zip(cases, outputs, strict=True):
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            found.append(f"{row.name}: {got.dtype}{got.shape}, not {want.dtype}{want.shape}")
        elif len(wrong := np.argwhere(~agreement(row, arrays, got, want))):
            at = tuple(wrong[0])
            given = [array[at[0]].tolist() for array in arrays]
            found.append(f"{row.name} of {given}: {got[at]}, not {want[at]} ({len(wrong)} such)")
    return found, sum(want.size for *_, want in cases)


def is_refused_here(row, arrays):
    """NumPy takes conditions for numbers in these, where `te` asks for a cast."""
    return row.name in ("abs", "floordiv", "mod") and all(a.dtype == bool for a in arrays)


@pytest.mark.parametrize("name", GROUPS)
def test_operators_agree_with_numpy(name, long, record_property):
    rows, arrays = GROUPS[name]
    back_ends, rng = BACK_ENDS, random.Random(name)
    if not long:
        mixed = rows is BINARY and arrays[0].dtype != arrays[1].dtype
        rows = rng.sample(rows, min(len(rows), 3 if mixed else QUICK_ROWS))
        on_gpu = name in ("float32 with float32", "float32 alone", "int32 with int32")
        back_ends = [rng.choice(BACK_ENDS[:-1]), *["cuda"] * on_gpu]
    results = {back_end: faults(rows, arrays, back_end) for back_end in back_ends}
    record_property("values", sum(count for _, count in results.values()))
    found = [f"{where}: {fault}" for where, (each, _) in results.items() for fault in each]
    assert not found, "\n".join(found)


def test_the_comparison_tells_near_misses():
    rows, arrays = GROUPS["float32 with literals"]
    by_name = {row.name: row for row in rows}
    for name, almost in {
        "truediv(x, 41)": lambda x: x * (1 / 41),
        "add(x, 0)": lambda x: x,
        "mul(x, 1)": lambda x: x.astype("float64"),
    }.items():
        assert faults([by_name[name]._replace(numpy=almost)], arrays, BACK_ENDS[0])[0]
