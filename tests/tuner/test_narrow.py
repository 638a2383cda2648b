"""16-bit floats, bit operations and packed weights are right on every back end."""

import random

import ml_dtypes
import numpy as np
import pytest

import tuner
from registry import Workload, te
from registry.errors import WorkloadError
from registry.rules import default_schedule, sample
from registry.workload.scalar.dtypes import held
from tests.tuner.backends.cuda import proof
from tests.tuner.foreign import require_qemu, run_on_arm
from tests.tuner.test_random_schedules import run_guarded
from tuner.backends.cpu.codegen import generate
from tuner.reference.compare import mismatch, tolerance_for
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs
from tuner.runtime import jit

CPUS = ("x86-64", "haswell", "znver4", "neoverse-n1", "neoverse-v1")
HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def four_bits(rows, columns, blocks, activations):
    """A weight format of a user's own: two codes a byte, and a scale for 32."""
    x = te.placeholder((rows, 32 * blocks), activations)
    codes = te.placeholder((columns, 16 * blocks), "uint8", constant=True)
    scales = te.placeholder((columns, blocks), "float16", constant=True)
    w = te.compute(
        (columns, 32 * blocks), lambda j, k: (codes[j, k // 2] >> te.cast(k % 2 * 4, "uint8")) & 15
    )
    k, b = te.reduce_axis(32), te.reduce_axis(blocks, "b")
    sums = te.compute(
        (rows, columns, blocks), lambda i, j, n: te.sum(x[i, n * 32 + k] * w[j, n * 32 + k], k)
    )
    y = te.compute(
        (rows, columns),
        lambda i, j: te.sum(te.cast(sums[i, j, b], "float32") * scales[j, b], b),
    )
    return Workload([x, codes, scales], [y])


WORKLOADS = [
    *map(
        Workload.parse,
        [
            "dense(bf16[13,67], const.bf16[37,67])",
            "relu(conv2d(bf16[1,9,9,6], const.bf16[20,6,3,3], padding=1, layout='NHWC'))",
            "matmul(bf16[2,5,34], bf16[2,34,19])",
            "dense(f16[7,40], const.f16[35,40]) + const.f16[35]",
            "dense(f32[1,70], cast(const.i8[37,70], f32) * const.f32[37,1])",
            "silu(f16[3,37]) * f16[37], max(bf16[9,33], 1), softmax(bf16[3,21])",
            "attention(f16[1,4,9,16], f16[1,2,21,16], f16[1,2,21,16], causal=True)",
            "rms_norm(pad(concat([f32[3,5], f32[3,14]], 1), 2, 'reflect'), f32[23])",
            "argmin(i8[5,70], 1), argmax(f32[70,5], 0)",
        ],
    ),
    four_bits(1, 37, 3, "int8"),
    four_bits(9, 20, 2, "float32"),
]


def results(schedule, inputs, folder):
    if schedule.target.machine == "aarch64" and not jit.can_run(schedule.target):
        require_qemu()
        return run_on_arm(schedule, inputs, folder)
    return run_guarded(schedule, inputs, random.Random(0))


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("case", range(len(WORKLOADS)))
@pytest.mark.sampled
def test_default_and_sampled_schedules(cpu, case, tmp_path):
    workload, target = WORKLOADS[case], f"cpu -mcpu={cpu} -threads=2"
    inputs = sample_inputs(workload, case)
    expected, rng = evaluate(workload, inputs), random.Random(case + CPUS.index(cpu))
    for schedule in (default_schedule(workload, target), sample(workload, target, rng)):
        allowed = max(tolerance_for(workload), schedule.tolerance or 0)
        assert not mismatch(results(schedule, inputs, tmp_path), expected, allowed), schedule


@pytest.mark.parametrize("case", range(len(WORKLOADS)))
def test_cuda_in_the_emulator(case):
    proof.require_compilers()
    program, binary = proof.prove(default_schedule(WORKLOADS[case], proof.TARGET))
    assert program.run.launches and binary


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("name", HALVES)
def test_every_half_and_every_tie_converts_as_in_numpy(cpu, name, tmp_path):
    every = np.arange(1 << 16).astype("uint16").view(HALVES[name])
    with np.errstate(all="ignore"):
        exact = every.astype("float32")
        ties = (exact[:-1].astype("float64") / 2 + exact[1:] / 2).astype("float32")
        wide = np.concatenate(
            [exact, ties, *(np.nextafter(ties, x * np.float32("inf")) for x in (-1, 1))]
        )
        wide = np.append(wide, np.float32([65519.9, 65520, 3.4e38, -3.4e38]))
        rounded = wide.astype(HALVES[name]).astype("float32")
    workload = Workload.parse(f"cast({name}[{every.size}], f32), cast(f32[{wide.size}], {name})")
    schedule = default_schedule(workload, f"cpu -mcpu={cpu}")
    widened, narrowed = results(schedule, [every, wide], tmp_path)
    np.testing.assert_array_equal(widened, exact)
    np.testing.assert_array_equal(narrowed.astype("float32"), rounded)
    np.testing.assert_array_equal([held(float(x), name) for x in wide[::97]], rounded[::97])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int64"])
def test_bit_operations_are_numpys(dtype):
    info = np.iinfo(dtype)
    values = np.array([info.min, -1, 0, 1, 5, 7, 8, 31, 32, 63, 64, 100, info.max]).astype(dtype)
    a, b = (te.placeholder(values.shape, dtype) for _ in "ab")
    formulas = [
        lambda x, y: x & y,
        lambda x, y: x | y,
        lambda x, y: ~x ^ y,
        lambda x, y: x << y,
        lambda x, y: x >> y,
    ]
    outputs = [te.compute(values.shape * 2, lambda i, j, f=f: f(a[i], b[j])) for f in formulas]
    workload = Workload.from_json(Workload([a, b], outputs).to_json())
    for found in (tuner.compile(workload)(values, values), evaluate(workload, [values, values])):
        for result, formula in zip(found, formulas, strict=True):
            np.testing.assert_array_equal(result, formula(values[:, None], values), strict=True)


def test_bit_operations_refuse_floats():
    x = te.placeholder((2,))
    with pytest.raises(WorkloadError, match="integers"):
        te.compute((2,), lambda i: x[i] >> 1)


@pytest.mark.parametrize("cpu", ["znver4", "neoverse-v1"])
def test_packed_weights_stay_narrow_and_get_the_dot_product(cpu):
    workload = four_bits(1, 64, 4, "int8")
    program = generate(default_schedule(workload, f"cpu -mcpu={cpu}"), ["x1", "x2"])
    assert "vpdpbusd" in program.source or "dot.v4i32" in program.source

    def size(arrays):
        return sum(np.prod(x.shape) * np.dtype(x.dtype).itemsize for x in arrays)

    assert size(program.run.bound) == size(workload.inputs[1:])


def test_the_emulated_bfloat16_dot_product_is_right(monkeypatch):
    """So a machine that lacks the instruction still proves the code around it."""
    monkeypatch.setattr(jit, "can_run", lambda target: False)
    workload = WORKLOADS[0]
    schedule, inputs = default_schedule(workload, "cpu -mcpu=znver4"), sample_inputs(workload)
    assert "dpbf16ps" in generate(schedule).source
    assert not mismatch(run_guarded(schedule, inputs, random.Random(0)), evaluate(workload, inputs))
