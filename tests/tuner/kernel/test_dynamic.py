"""Calling a dynamic kernel: every size from one compile, and shapes that fit none."""

import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tuner
from registry import Registry, Schedule, ScheduleError, Workload, dispatch, te
from registry.errors import ArgumentError, WorkloadError
from registry.rules import derive, for_every_size, sample
from registry.schedule import replay
from tests.tuner.random_cases import random_steps
from tests.tuner.test_random_schedules import TARGETS, run_guarded
from tuner.backends.cpu import backend, codegen
from tuner.kernel import variants
from tuner.kernel.roles import selector_for, typical_sizes
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs
from tuner.runtime import jit

DENSE = "dense(f32[n,24], const.f32[40,24])"
W = np.random.default_rng(0).random((40, 24), "float32")
SIZES = (0, 1, 1, 2, 3, 5, 7, 13, 16, 31, 67)
SPECS = [
    "gelu(dense(f32[n,67], const.f32[37,67]) + const.f32[37])",
    "dense(f32[b,s,96], const.f32[130,96]) + f32[b,s,130]",
    "matmul(f32[m,k], f32[k,n])",
    "dense(i8[n,31], const.i8[17,31])",
    "dense(tanh(dense(f64[n,13], const.f64[16,13])), const.f64[5,16])",
    "matmul(softmax(matmul(f32[b,s,8], f32[b,8,s])), f32[b,s,9])",
    "relu(conv2d(f32[n,9,7,7], const.f32[20,9,3,3], padding=1) + const.f32[20,1,1])",
    "conv2d(f32[n,h,w,8], const.f32[17,8,3,3], padding=1, layout='NHWC')",
    "conv2d(f32[2,3,h,w], const.f32[16,3,3,3], stride=2)",
    "conv2d(f32[n,5,9,w], const.f32[5,1,3,3], padding=1, groups=5)",
    "conv2d_transpose(f32[n,8,5,5], const.f32[8,19,2,2], stride=2)",
    "conv2d_transpose(f32[1,4,h,w], const.f32[4,6,3,3], stride=2, padding=1)",
    "max_pool2d(f32[n,3,h,9], 3, stride=2, padding=1)",
    "layer_norm(f32[b,s,37], const.f32[37], const.f32[37])",
    "softmax(f32[n,s], axis=0)",
    "mean(f32[3,s,17], axis=1)",
    "sum(f32[n,k])",
    "max(i32[n,k], axis=1)",
    "transpose(u8[a,b,c], (2,0,1))",
    "take(const.f32[13,19], i64[b,s], axis=0)",
    "f32[n,m] * f32[n,1] - f32[m] * sigmoid(const.f32[1])",
]


def rows(n):
    return np.random.default_rng(n).random((n, 24), "float32")


def points(workload, rng, count, least=0):
    """Sizes at which the workload is defined, with the workload there."""
    while count:
        sizes = {name: max(rng.choice(SIZES), least) for name in workload.dims}
        try:
            yield sizes, workload.bind(**sizes)
        except WorkloadError:
            continue
        count -= 1


def check_records(seed):
    rng = random.Random(seed)
    workload, target = Workload.parse(SPECS[seed % len(SPECS)]), rng.choice(TARGETS)
    _, bound = next(points(workload, rng, 1, least=1))
    given = zip(workload.inputs, sample_inputs(bound, seed), strict=True)
    constants = {t.name: array for t, array in given if t.constant and rng.random() < 0.9}
    with Registry(":memory:") as db, dispatch(db):
        stored = list(points(workload, rng, rng.choice((0, 2, 3)), least=1))
        db.commit_many((sample(bound, target, rng), 1.0) for _, bound in stored)
        kernel = tuner.compile(workload, target, constants=constants)
    for sizes, bound in [*stored, *points(workload, rng, 6)]:
        made = zip(bound.inputs, sample_inputs(bound, seed), strict=True)
        inputs = {t.name: constants.get(t.name, array) for t, array in made}
        actual = kernel(*(array for name, array in inputs.items() if name not in constants))
        assert mismatch([actual], evaluate(bound, list(inputs.values()))) is None, (workload, sizes)
        assert kernel.resolution_for(**sizes).explain().startswith(bound.name)


def check_bounds(seed):
    rng = random.Random(seed)
    workload, target = Workload.parse(SPECS[seed % len(SPECS)]), rng.choice(TARGETS)
    _, home = next(points(workload, rng, 1, least=1))
    try:
        schedule = replay(workload, target, sample(home, target, rng).trace)
    except ScheduleError:
        schedule = sample(workload, target, rng)
    for each in (schedule, random_steps(workload, target, rng)):
        for sizes, bound in points(workload, rng, 2):
            inputs = sample_inputs(bound, seed)
            actual = run_guarded(each, inputs, rng, sizes)
            assert mismatch(actual, evaluate(bound, inputs)) is None, f"{sizes}\n{each}"


@pytest.mark.parametrize("seed", range(2 * len(SPECS)))
@pytest.mark.sampled
def test_variants_from_random_records_match_the_reference(seed, monkeypatch, empty_cache):
    monkeypatch.setattr(variants, "SPARE_BYTES", 0)  # So that small weights need one layout too.
    check_records(seed)


@pytest.mark.parametrize("seed", range(len(SPECS)))
@pytest.mark.sampled
def test_random_schedules_stay_inside_their_buffers_at_any_size(seed):
    check_bounds(seed)


@pytest.mark.parametrize(
    "spec",
    [
        "dense(f32[n,1531], const.f32[169,1531])",
        "dense(u8[n,4099], const.i8[100,4099])",
        "conv2d(f32[n,131,3,4], const.f32[110,131,3,3], padding=1)",
    ],
)
def test_cache_blocks_do_not_shape_the_packed_layout(spec):
    workload, rng = Workload.parse(spec), random.Random(0)
    bound, traces, layouts = workload.bind(n=13), [], set()
    inputs = sample_inputs(bound, 0)
    for depth, columns in [(66, 1), (256, 3), (10**6, 1), (10**6, 4)]:
        wanted = {"depth_block": depth, "column_block": columns, "vectors": 2}
        wanted["winograd"] = "direct"
        decisions = {f"s{n}.{name}": size for n in (0, 1) for name, size in wanted.items()}
        schedule = for_every_size(workload, derive(bound, "cpu -mcpu=haswell", decisions))
        traces.append(str(schedule.trace))
        layouts.add(tuple(codegen.generate(schedule, ["x1"]).layouts.values()))
        assert (
            mismatch(run_guarded(schedule, inputs, rng, {"n": 13}), evaluate(bound, inputs)) is None
        )
    assert len(set(traces)) >= 3 and len(layouts) == 1


def test_no_call_compiles_or_packs(monkeypatch):
    weights = W.copy()
    kernel = tuner.compile(DENSE, constants={"x1": weights})
    weights[...] = 0
    for module, name in [(jit, "load"), (codegen, "generate"), (backend, "aligned_zeros")]:
        monkeypatch.delattr(module, name)
    for n in (0, 1, 2, 13, 100, 1009):
        np.testing.assert_allclose(kernel(rows(n)), rows(n) @ W.T, rtol=1e-5)
        np.testing.assert_array_equal(kernel.at(n=n)(rows(n)), kernel(rows(n)))


def test_a_repeated_size_is_not_worked_out_again(monkeypatch):
    kernel = tuner.compile(DENSE, constants={"x1": W})
    first, fixed = kernel(rows(5)), kernel.at(n=5)
    monkeypatch.delattr("tuner.runtime.device.typed_array")
    np.testing.assert_array_equal(kernel(rows(5)), first)
    assert kernel.at(n=5) is fixed and fixed.workload == kernel.workload.bind(n=5)


def test_arguments_are_taken_as_by_any_kernel():
    kernel, x, out = tuner.compile(DENSE), rows(6), np.empty((6, 40), "float32")
    assert kernel(x, W, out=out) is out
    for result in (out, kernel(x1=W, x0=x), kernel(np.asfortranarray(x), x1=W)):
        np.testing.assert_allclose(result, x @ W.T, rtol=1e-5)
    with pytest.raises(ArgumentError, match=r"must have shape \(6, 40\), not \(5, 40\)"):
        kernel(x, W, out=out[:5])


def test_threads_call_at_many_sizes_while_sizes_are_forgotten(monkeypatch):
    monkeypatch.setattr(backend.CpuBackend, "ready_sizes", 4)
    kernel = tuner.compile(DENSE, constants={"x1": W})
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda n: np.allclose(kernel(rows(n)), rows(n) @ W.T), range(200)))
    assert len(kernel._calls) <= 4 + 8


@pytest.mark.parametrize(
    ("spec", "shapes", "message"),
    [
        (DENSE, [(3, 25), (40, 24)], r"'x0' must have shape \(n, 24\), not \(3, 25\)"),
        (DENSE, [(24,), (40, 24)], r"'x0' must have shape \(n, 24\), not \(24,\)"),
        (DENSE, [(3, 24)], "missing input 'x1'"),
        ("matmul(f32[m,k], f32[k,n])", [(2, 3), (4, 5)], "'x1'.* axis 0 is 4, but k=3 in 'x0'"),
        ("max(f32[n,k], axis=1)", [(2, 0)], "not defined for n=2,k=0.* extent 0"),
        ("conv1d(f32[1,1,w], f32[1,1,5])", [(1, 1, 2), (1, 1, 5)], "not defined for w=2"),
    ],
)
def test_shapes_that_fit_no_size(spec, shapes, message):
    with pytest.raises(ArgumentError, match=message):
        tuner.compile(spec)(*(np.zeros(shape, "float32") for shape in shapes))


def test_sizes_are_solved_for_or_asked_for():
    n, m = te.dim("n"), te.dim("m")
    x, y = te.placeholder((2 * n + 1,), name="x"), te.placeholder((n * m,), name="y")
    kernel = tuner.compile(
        Workload([x, y], [te.compute((n, m), lambda i, j: x[2 * i] + y[i * m + j])])
    )
    a, b = np.arange(7, dtype="float32"), np.arange(6, dtype="float32")
    np.testing.assert_array_equal(kernel(a, b), a[:6:2, None] + b.reshape(3, 2))
    with pytest.raises(ArgumentError, match=r"axis 0 is 6, but n \* 2 \+ 1 is never that"):
        kernel(b, b)
    with pytest.raises(ArgumentError, match=r"do not determine m: call kernel.at\(n=..., m=...\)"):
        kernel(a[:1], b[:0])
    assert kernel.at(n=0, m=4)(a[:1], b[:0]).shape == (0, 4)


def test_other_mistakes():
    kernel = tuner.compile(DENSE, constants={"x1": W})
    kernel.at(n=1)
    for sizes in ({}, {"n": -1}, {"n": 1.0}, {"n": True}, {"n": [1]}, {"n": 1, "m": 2}):
        with pytest.raises(ArgumentError, match=r"no size|whole number|no dimension 'm'"):
            kernel.at(**sizes)
    for value in (rows(2).tolist(), rows(2).astype("float64")):
        with pytest.raises(ArgumentError, match=r"input 'x0' must .*float32"):
            kernel(value)
    with pytest.raises(ArgumentError, match="has the dynamic shape"):
        tuner.compile("f32[n] + const.f32[n]", constants={"x1": W[0]})
    with pytest.raises(ArgumentError, match="cannot be pickled"):
        pickle.dumps(kernel)
    assert "(x0: float32[n,24]) -> (" in repr(kernel) and "; For n=1" in kernel.source


def test_constants_go_with_the_kernel():
    kernel = tuner.compile(DENSE, constants={"x1": W})
    kernel(rows(3)), kernel.at(n=4)
    packed = weakref.ref(kernel.modules[0].bound[0])
    gc.disable()
    try:
        del kernel
        assert packed() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("row", range(7))
def test_a_guarded_read_follows_each_rows_own_condition(row):
    x, last = te.placeholder((7, 5)), te.placeholder((m := te.dim("m"),))
    k = te.reduce_axis(5)
    total = te.compute((7,), lambda i: te.sum(x[i, k], k))
    y = te.compute(
        (7,), lambda i: te.where((te.cast(m, "int64") > 0) & (total[i] < 0), last[m - 1], 1)
    )
    given = np.ones((7, 5), "float32")
    given[row] = -1
    result = tuner.compile(Workload([x, last], [y]))(given, np.float32([3, 9]))
    assert result.tolist() == [9 if i == row else 1 for i in range(7)]


def test_a_loop_that_is_short_only_at_the_sample_keeps_the_rest_of_its_schedule():
    workload = Workload.parse("sum(f32[n,128], axis=0)")
    made = replay(workload.bind(n=64), "cpu", [])
    outer, _ = made.anchor.split(made.anchor.loops[1], 16)
    made.anchor.unroll(outer)
    made.anchor.parallel(made.anchor.loops[0])
    steps = [step["op"] for step in for_every_size(workload, made).trace]
    assert steps == [step["op"] for step in made.trace if step["op"] != "unroll"]


@pytest.mark.parametrize("stride", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_transposed_convolution_skips_its_zeros_at_any_size(stride):
    spec = f"conv2d_transpose(f32[1,4,h,w], const.f32[4,8,4,4], stride={stride}, padding=1)"
    kernel = tuner.compile(spec)
    for h, w in ((1, 1), (5, 2), (12, 31)):
        assert "stride_phases" in str(kernel.resolution_for(h=h, w=w).schedule.trace)
        arrays = sample_inputs(bound := kernel.workload.bind(h=h, w=w))
        assert mismatch(kernel(*arrays), evaluate(bound, arrays), 1e-5) is None


@pytest.mark.parametrize("types", ["f32[n,h,w,64], const.f32", "u8[n,h,w,64], const.i8"])
def test_winograd_is_a_default_at_any_size(types):
    workload = Workload.parse(f"conv2d({types}[32,64,3,3], padding=1, layout='NHWC')")
    kernel = tuner.compile(workload, "cpu -mcpu=x86-64 -threads=2")
    assert "winograd" in str(kernel.resolution_for(n=1, h=56, w=56).schedule)
    for n, h, w in ((1, 9, 14), (2, 1, 1), (1, 33, 20), (0, 3, 3), (1, 0, 3)):
        arrays = sample_inputs(bound := workload.bind(n=n, h=h, w=w))
        assert mismatch([kernel(*arrays)], evaluate(bound, arrays)) is None


@pytest.mark.parametrize("window", ["1,3", "2,3", "3,1", "2,5"])
def test_a_window_that_winograd_takes_only_at_fixed_sizes_is_still_scheduled(window):
    spec = f"conv2d(f32[n,h,w,64], const.f32[32,64,{window}], layout='NHWC')"
    workload, sizes = Workload.parse(spec), {"n": 2, "h": 4, "w": 23}
    inputs = sample_inputs(bound := workload.bind(**sizes), 0)
    kernel = tuner.compile(workload, constants={"x1": inputs[1]})
    assert "vectorize" in str(kernel.resolution_for(**sizes).schedule)
    assert mismatch([kernel(inputs[0])], evaluate(bound, inputs), 1e-4) is None


def test_a_tile_of_rows_joined_over_a_dynamic_width_is_guarded_as_a_whole():
    workload = Workload.parse("dense(f32[h,w,8], const.f32[8,8])")
    schedule = Schedule(workload)
    stage = schedule.stages[-1]
    rows, columns, *_ = stage.loops
    _, tile = stage.split(stage.fuse(stage.split(rows, 5)[1], columns), 4)
    guards = schedule.plan.nest(stage.handle).guards
    within = schedule.plan.nest(stage.handle).loops[tile.handle]
    assert guards and all(guard.stride(within) is not None for guard in guards)
    for sizes in ({"h": 7, "w": 3}, {"h": 5, "w": 1}, {"h": 2, "w": 0}):
        inputs = sample_inputs(bound := workload.bind(**sizes), 0)
        actual = run_guarded(schedule, inputs, random.Random(0), sizes)
        assert mismatch(actual, evaluate(bound, inputs)) is None


def test_a_few_rows_go_over_a_large_argument_once():
    workload = Workload.parse("dense(f32[n,512], f32[512,512])")
    selector = selector_for(workload, typical_sizes(workload))
    made_for = [selector.samples[selector.nearest({"n": n})]["n"] for n in (1, 3, 6, 20, 60)]
    assert made_for == [1, 4, 16, 48, 256]
    assert len(typical_sizes(Workload.parse("dense(f32[n,512], const.f32[512,512])"))) == 3
