"""A kernel rounds as its workload says, but for the order of sums; and long sums stay accurate."""

import contextlib
import random

import numpy as np
import pytest

import tuner
from registry import Schedule, Workload, ops, te
from registry.rules import complete, default_schedule, sample
from tests.tuner.backends.cuda import proof
from tests.tuner.backends.cuda.emulator import Library
from tests.tuner.random_cases import random_steps
from tests.tuner.test_random_schedules import TARGETS, run_guarded
from tuner.backends.cuda import codegen, nvrtc
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

# One accumulator that took in all of a sum's terms would be off by 1e-4 or more.
LONG_SUMS = [
    "sum(f32[400003])",
    "sum(f32[3,100003], axis=1)",
    "sum(f32[70001,5], axis=0)",
    "sum(f32[301,7,3,59], axis=(0,2,3))",
    "mean(f32[100003,3])",
    "dense(f32[1,200003], f32[1,200003])",
    "matmul(f32[3,50021], const.f32[50021,17])",
    "conv1d(f32[1,9001,9], f32[2,9001,7], padding=1)",
]


def tenths(workload):
    """Equal terms all round the same way, which is the worst case."""
    return [np.full(tensor.shape, 0.1, "float32") for tensor in workload.inputs]


def emulated(schedule, inputs, sizes=None):
    proof.require_compilers()
    program = codegen.generate(schedule, [])
    named = {t.name: array for t, array in zip(schedule.workload.inputs, inputs, strict=True)}
    with contextlib.closing(Library(program.source, "-O1")) as library:
        return proof.emulate(program, library, named, sizes=sizes)


def assert_accurate(schedule, outputs, expected):
    # A tile of products takes in up to 4,096 terms at a stretch.
    allowed = 6e-5 if len(expected[0].shape) > 1 else 1e-5
    np.testing.assert_allclose(outputs[0], expected[0], rtol=allowed, err_msg=str(schedule))


@pytest.mark.parametrize("spec", LONG_SUMS)
def test_long_sums_are_accurate_under_any_schedule(spec, long):
    workload, rng = Workload.parse(spec), random.Random(spec)
    inputs = tenths(workload)
    expected = evaluate(workload, inputs)
    schedules = [Schedule(workload), default_schedule(workload, "cpu -threads=2")]
    for _ in range(20 if long else 1):
        target = rng.choice(TARGETS)
        by_hand = random_steps(workload, target, rng)
        schedules += [sample(workload, target, rng), rng.choice((by_hand, complete(by_hand)))]
    for schedule in schedules:
        assert_accurate(schedule, run_guarded(schedule, inputs, rng), expected)
        # Equal terms would not show one that is taken twice in place of another.
        whole = [np.random.default_rng(0).integers(-3, 4, a.shape).astype(a.dtype) for a in inputs]
        if long or schedule is schedules[1]:
            (actual,) = run_guarded(schedule, whole, rng)
            np.testing.assert_allclose(actual, evaluate(workload, whole)[0], rtol=2e-7)


@pytest.mark.parametrize("spec", LONG_SUMS)
def test_long_sums_are_accurate_on_a_gpu(spec, long):
    workload, rng = Workload.parse(spec), random.Random(spec)
    inputs = tenths(workload)
    schedules = [Schedule(workload, proof.TARGET)]
    if long:
        schedules += [default_schedule(workload, proof.TARGET)]
        schedules += [sample(workload, proof.TARGET, rng) for _ in range(3)]
    for schedule in schedules:
        assert_accurate(schedule, emulated(schedule, inputs), evaluate(workload, inputs))


@pytest.mark.parametrize("target", ["cpu -threads=2", proof.TARGET], ids=["cpu", "cuda"])
@pytest.mark.parametrize("make", [Schedule, default_schedule])
def test_sums_of_dynamic_length_are_accurate(target, make):
    workload = Workload.parse("sum(f32[n,m])")
    schedule = make(workload, target)
    for n, m in [(0, 5), (1, 257), (100_003, 3), (3, 100_003)]:
        bound = workload.bind(n=n, m=m)
        inputs = tenths(bound)
        if schedule.target.kind == "cuda":
            outputs = emulated(schedule, inputs, {"n": n, "m": m})
        else:
            outputs = [tuner.compile(workload, target, schedule=schedule)(*inputs)]
        assert_accurate(schedule, outputs, evaluate(bound, inputs))


def scaled_softmax():
    x, mask = te.placeholder((4, 37), name="x"), te.placeholder((4, 37), name="mask")
    return Workload([x, mask], [ops.softmax((x + mask) * 0.3)])


@pytest.mark.parametrize("target", dict.fromkeys(TARGETS), ids=str)
def test_a_product_that_is_used_twice_is_rounded_once(target):
    workload = scaled_softmax()
    inputs = [np.zeros((4, 37), "float32"), np.full((4, 37), -1e30, "float32")]
    inlined = Schedule(workload, target)
    for stage in inlined.stages[:2]:
        stage.inline()
    for schedule in (inlined, complete(inlined), default_schedule(workload, target)):
        kernel = tuner.compile(workload, target, schedule=schedule)
        np.testing.assert_allclose(kernel(*inputs), 1 / 37, rtol=1e-6)


@pytest.mark.parametrize(
    ("spec", "fused"),
    [("f32[64] * f32[64] + f32[64]", False), ("dense(f32[8,64], f32[8,64])", True)],
)
def test_only_a_sum_fuses_its_products(spec, fused):
    if (target := TARGETS[0]).isa != "sse2":
        assembly = tuner.compile(spec, target).assembly
        assert any(name in assembly for name in ("fmadd", "fmla")) == fused
    proof.require_compilers()
    assert ("fma.rn" in tuner.compile(spec, proof.TARGET).assembly) == fused


def test_parallel_loops_on_both_sides_of_an_accumulator_tile():
    schedule = Schedule("dense(f32[6,5], f32[7,5])", "cpu -threads=2")
    rows, columns, _ = (stage := schedule.anchor).loops
    stage.cache_write(rows)
    for loop in (rows, columns):
        stage.parallel(loop)
    a, b = (np.arange(n * 5, dtype="float32").reshape(n, 5) for n in (6, 7))
    np.testing.assert_array_equal(run_guarded(schedule, [a, b], random.Random(0))[0], a @ b.T)


def test_nvrtc_is_told_no_range_of_a_block_index():
    proof.require_compilers()
    program = codegen.generate(
        default_schedule(Workload.parse("exp(f32[99999])"), proof.TARGET), []
    )
    nvrtc.compile_program(program, proof.TARGET)
    lines = [line.strip() for line in program.source.splitlines()]
    assumed = [lines[n - 1] for n, line in enumerate(lines) if "__builtin_assume" in line]
    assert assumed and "blockIdx" in program.source
    assert not any("blockIdx" in line for line in assumed)


@pytest.mark.parametrize(("window", "stride"), [(3, 2), (5, 3), (1, 2)])
def test_a_nan_in_a_transposed_convolution_reaches_only_its_window(window, stride, long):
    spec = f"conv2d_transpose(f32[1,3,6,19], const.f32[3,17,{window},{window}], stride={stride})"
    workload, rng = Workload.parse(spec), random.Random(spec)
    inputs = sample_inputs(workload)
    inputs[0][0, 1, 2, 3], inputs[0][0, 0, 4, 11] = np.nan, np.inf
    expected = evaluate(workload, inputs)
    assert np.isnan(expected[0][0, 0]).sum() == window**2
    schedules = [default_schedule(workload, TARGETS[0])]
    schedules += [default_schedule(workload, proof.TARGET)] * (long or window == 3)
    for target in rng.choices([*TARGETS, proof.TARGET], k=12 * long):
        by_hand = random_steps(workload, TARGETS[0], rng)
        schedules += [sample(workload, target, rng), by_hand]
    for schedule in filter(lambda schedule: schedule.is_strict, schedules):
        on_gpu = schedule.target.kind == "cuda"
        actual = emulated(schedule, inputs) if on_gpu else run_guarded(schedule, inputs, rng)
        assert mismatch(actual, expected) is None, schedule
