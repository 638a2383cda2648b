"""Whole kernels against NumPy, at the sizes and in the uses that have broken other compilers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tuner
from registry import Registry, Schedule, Workload, ops, te
from registry.rules import default_schedule, derive
from registry.workload.files import read_workloads
from tuner.backends.cpu.codegen import generate
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

ROOT = Path(__file__).parents[3]
TARGET = "cpu -threads=2"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def check(workload, **options):
    inputs = sample_inputs(workload, 0)
    named = list(zip(workload.inputs, inputs, strict=True))
    constants = {tensor.name: array for tensor, array in named if tensor.constant}
    kernel = tuner.compile(workload, TARGET, constants=constants, **options)
    result = kernel(*(array for tensor, array in named if not tensor.constant))
    assert mismatch([result], evaluate(workload, inputs)) is None
    return kernel


@pytest.mark.parametrize(
    "workload", read_workloads(ROOT / "scripts/suite.txt"), ids=lambda workload: workload.name
)
def test_every_line_of_the_suite_is_right_by_default(workload):
    check(workload)


@pytest.mark.parametrize(
    "spec",
    [
        "matmul(f32[127,131], f32[131,137])",
        "conv2d(f32[1,61,7,7], const.f32[67,61,3,3], padding=1)",
        "conv2d(f32[1,31,13,13], const.f32[37,31,3,3], padding=1)",
    ],
)
def test_prime_sizes_are_right_vectorised_and_threaded(spec):
    source = check(Workload.parse(spec)).source
    assert "llvm.fmuladd.v" in source
    assert "call void %parallel_for" in source


@pytest.mark.parametrize("form", ["tile 2", "tile 4"])
@pytest.mark.parametrize(
    "spec",
    [
        "relu(conv2d(f32[2,19,13,10], const.f32[21,19,3,3], padding=1) + const.f32[21,1,1])",
        "conv2d(f32[1,9,11,16], f32[33,16,3,3], layout='NHWC') + f32[1,7,9,33]",
        "conv2d(f32[2,9,13,11], const.f32[10,9,3,3], padding=2, dilation=(3,2))",
        "conv2d(f32[2,9,8,11], const.f32[10,9,3,5], padding=1)",
        "conv2d(f32[1,9,8,11], const.f32[10,9,1,3])",
        "conv1d(f32[3,8,21], const.f32[17,8,3], padding=1)",
        "conv3d(f32[2,8,5,6,7], const.f32[9,8,3,3,3], padding=1, dilation=(2,1,1))",
    ],
)
@pytest.mark.sampled
def test_winograd_is_right_with_ragged_tiles_and_an_epilogue(spec, form):
    workload = Workload.parse(spec)
    schedule = derive(workload, TARGET, {"s1.winograd": form})
    assert "winograd" in str(schedule)
    check(workload, schedule=schedule)


@pytest.mark.parametrize(
    "spec",
    [
        "conv1d(f32[2,37,8], const.f32[9,8,11], padding=15, dilation=3, layout='NWC')",
        "conv1d(f32[1,8,30], const.f32[17,8,5], padding=2)",
        "conv2d(f32[2,8,9,13], const.f32[8,8,2,7], padding=1)",
    ],
)
def test_winograd_cuts_long_windows_into_groups(spec):
    workload = Workload.parse(spec)
    schedule = derive(workload, TARGET, {"s1.winograd": "tile 4"})
    assert "winograd" in str(schedule)
    check(workload, schedule=schedule)
    x, w = (normal(*tensor.shape) for tensor in workload.inputs)
    x.flat[x.size // 3], x.flat[-1] = np.nan, 1e9  # Each may reach only the windows that hold it.
    run = tuner.compile(workload, schedule=schedule, constants={workload.inputs[1].name: w})
    np.testing.assert_allclose(run(x), evaluate(workload, [x, w])[0], 1e-4, 1e-4)


def test_zero_sizes_give_an_empty_result_or_zeros():
    empty = tuner.compile(Workload.parse("matmul(f32[0,5], f32[5,7])"))
    assert empty(normal(0, 5), normal(5, 7)).shape == (0, 7)
    out = np.full((3, 7), np.nan, np.float32)
    tuner.compile(Workload.parse("matmul(f32[3,0], f32[0,7])"))(normal(3, 0), normal(0, 7), out=out)
    np.testing.assert_array_equal(out, np.zeros((3, 7)))


def test_one_tensor_or_one_array_as_both_operands():
    x = te.placeholder((33, 33), "float32", name="x")
    gram = tuner.compile(Workload([x], [ops.matmul(x, ops.transpose(x))]))
    product = tuner.compile(Workload.parse("dense(f32[33,33], f32[33,33])"))
    a = normal(33, 33)
    for _ in range(2):
        np.testing.assert_allclose(gram(a), a @ a.T, atol=1e-3)
        np.testing.assert_allclose(product(a, a), a @ a.T, atol=1e-3)
        a += 1  # A packed operand that is not constant must be packed again.


def test_a_split_reduction_reloads_in_a_new_process_and_ignores_what_out_held(tmp_path):
    spec = "matmul(f32[3,5001], f32[5001,1])"
    schedule = Schedule(Workload.parse(spec), TARGET)
    partial = schedule.anchor.rfactor(schedule.anchor.split(schedule.anchor.loops[2], 700)[0])
    partial.parallel(partial.loops[0])
    with Registry(tmp_path / "r.db") as db:
        db.commit(schedule, seconds=1e-5)
    program = f"""
import sys, numpy as np, tuner
from registry import Workload, dispatch
with dispatch(sys.argv[1]):
    kernel = tuner.compile(Workload.parse({spec!r}), {TARGET!r})
assert kernel.resolution.kind == "exact" and "rfactor" in str(kernel.schedule.trace)
a, x = np.ones((3, 5001), "f4"), np.full((5001, 1), 2, "f4")
out = np.full((3, 1), np.nan, "f4")
print([kernel(a, x, out=out).sum().item() for _ in range(2)])
"""
    command = [sys.executable, "-c", program, str(tmp_path / "r.db")]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    assert result.stdout.strip() == "[30006.0, 30006.0]", result.stderr


def test_offsets_past_two_to_the_31():
    rows, columns = 40, 2**26 + 1
    x = te.placeholder((rows, columns), "uint8", name="x")
    last_column = te.compute((rows,), lambda i: x[i, columns - 1])
    last_row = te.compute((100,), lambda j: x[rows - 1, columns - 100 + j])
    data = np.zeros((rows, columns), np.uint8)  # Its pages are never touched, so never allocated.
    data[:, -1] = np.arange(rows)
    data[-1, -100:-1] = np.arange(99)
    column, row = tuner.compile(Workload([x], [last_column, last_row]))(data)
    np.testing.assert_array_equal(column, data[:, -1])
    np.testing.assert_array_equal(row, data[-1, -100:])
    assert tuner.compile(Workload([x], [ops.sum(x)]))(data) == sum(range(rows)) + sum(range(99))


_FUNCTIONS = {
    "floordiv": (lambda a, b: a // b, np.floor_divide),
    "mod": (lambda a, b: a % b, np.mod),
    "maximum": (te.maximum, np.maximum),
    "minimum": (te.minimum, np.minimum),
    "abs": (lambda a, b: te.abs(a) - b, lambda a, b: np.abs(a) - b),
    "less": (lambda a, b: (a < b) | (a == b), np.less_equal),
    "where": (lambda a, b: te.where(~(a != b), -a, b), lambda a, b: np.where(a == b, -a, b)),
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint8", "int32", "int64"])
def test_arithmetic_means_what_it_does_in_numpy_at_the_edges(dtype):
    if dtype.startswith("float"):
        edges = [0, 1, -1, 2.5, -7.25, 0.1, np.inf, -np.inf, np.nan]
    else:
        edges = [0, 1, -1, 2, -7, 7, np.iinfo(dtype).min, np.iinfo(dtype).max]
    a, b = (grid.ravel() for grid in np.meshgrid(*[np.array(edges).astype(dtype)] * 2))
    x, y = (te.placeholder(a.shape, dtype, name=name) for name in "xy")
    outputs = [
        te.compute(a.shape, (lambda f: lambda i: f(x[i], y[i]))(ours), name=name)
        for name, (ours, _) in _FUNCTIONS.items()
    ]
    results = tuner.compile(Workload([x, y], outputs))(a, b)
    for result, (name, (_, numpys)) in zip(results, _FUNCTIONS.items(), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(result, numpys(a, b), err_msg=name, strict=True)


def test_nan_survives_a_vectorised_maximum_and_masked_lanes_do_not_count():
    kernel = tuner.compile(Workload.parse("max(f32[38,37], axis=1)"))
    x = -np.abs(normal(38, 37)) - 1
    x[np.arange(37), np.arange(37)] = np.nan
    np.testing.assert_array_equal(kernel(x), x.max(axis=1))


def test_a_bad_index_from_data_is_an_error_unless_a_where_hides_it():
    table = te.placeholder((4,), "float32", name="table")
    at = te.placeholder((21,), "int64", name="at")
    hidden = te.compute((21,), lambda i: te.where(at[i] < 4, table[at[i]], -1.0))
    values, indices = normal(4), np.arange(21) - 2
    expected = np.where(indices < 4, values[np.minimum(indices, 3)], -1)
    kernel = tuner.compile(Workload([table, at], [hidden]))
    np.testing.assert_array_equal(kernel(values, indices), expected)
    with pytest.raises(ValueError, match="out of range"):
        tuner.compile(Workload([table, at], [ops.take(table, at)]))(values, indices)


@pytest.mark.parametrize("width", [16, 21])
def test_rows_that_data_picks_are_read_without_gathers(width):
    workload = Workload.parse(f"take(f32[50,{width}], i64[9], axis=0)")
    source = generate(default_schedule(workload, "cpu -mcpu=haswell")).source
    assert "<8 x float>" in source and "gather" not in source
