"""Products on AMX are right, on the real thing where there is one and emulated elsewhere."""

import contextlib
import ctypes
import random
import re
import struct
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

import tuner
from registry import Schedule, ScheduleError, Target, Workload, te
from registry.analysis.estimate import estimate
from registry.rules import complete, default_schedule, derive, sample
from registry.schedule import Task, replay
from tests.tuner.random_cases import _PLACING
from tests.tuner.test_random_schedules import run_guarded
from tests.tuner.test_tensorize import SIGNS, extreme_inputs
from tuner.backends.cpu.codegen import generate
from tuner.kernel.samples import resolve_samples
from tuner.kernel.variants import reconcile
from tuner.reference.compare import mismatch, tolerance_for
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs
from tuner.runtime import jit

RAPIDS = Target.parse("cpu -mcpu=sapphirerapids -threads=2")
if "amx-tile" not in RAPIDS.extensions:
    pytest.skip("this machine is a Sapphire Rapids that withholds AMX", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
on_amx = pytest.mark.skipif(
    not {"amx-int8", "amx-bf16"} <= Target.host().extensions, reason="this machine has no AMX"
)


def uses_amx(schedule):
    return "amx for" in str(schedule)


def forced(workload, decisions=()):
    return derive(workload, RAPIDS, {**dict(decisions), f"{anchor_of(workload)}.amx": True})


def anchor_of(workload):
    return Schedule(workload, RAPIDS).anchor.handle


def check(schedule, seed, sizes=None):
    workload = schedule.workload.bind(**sizes) if sizes else schedule.workload
    whole = all(x.dtype.endswith(("int8", "int32")) for x in (*workload.inputs, *workload.outputs))
    inputs = (extreme_inputs if whole else sample_inputs)(workload, seed)
    found = run_guarded(schedule, inputs, random.Random(seed), sizes)
    allowed = 0 if whole else tolerance_for(workload)
    assert not mismatch(found, evaluate(workload, inputs), allowed), schedule


def random_product(rng):
    a, b = rng.choice([*SIGNS, *[("bf16", "bf16")] * 3])
    m, n, k = (rng.choice((least, 7, 16, 17, 28, 33, 50, 70)) for least in (1, 2, 3))
    k, w = k * rng.choice((2, 3, 4)), rng.choice(("const.", "const.", "")) + b
    size, c = rng.choice((5, 7, 14, 19)), rng.choice((3, 8, 20, 64))
    moves = f"stride={rng.choice((1, 2))}, padding={rng.choice((0, 1))}"
    specs = [
        f"dense({a}[{m},{k}], {w}[{n},{k}])",
        f"gelu(cast(dense({a}[{m},{k}], {w}[{n},{k}]), f32) * 0.001 + const.f32[{n}])",
        f"transpose(matmul({a}[{m},{k}], {w}[{k},{n}]))",
        f"matmul({a}[2,{m},{k}], {w}[2,{k},{n}])",
        f"softmax(cast(dense({a}[{m},{k}], {w}[{n},{k}]), f32) * 0.00001)",
        f"relu(conv2d({a}[2,5,{size},{c}], {w}[{n},{c},3,3], {moves}, layout='NHWC'))",
        f"conv2d({a}[1,{c},4,{size}], {w}[{n},{c},2,2], {moves})",
        f"conv2d({a}[1,3,{size},16], {w}[{2 * n},8,1,2], groups=2, layout='NHWC')",
        f"conv2d_transpose({a}[1,{c},3,{size}], const.{b}[{c},{n},3,3], stride=2)",
    ]
    return Workload.parse(rng.choice(specs))


def check_seed(seed):
    """A sample with AMX, and then whatever further steps are accepted."""
    rng = random.Random(seed)
    workload = random_product(rng)
    schedule = forced(workload, sample(workload, RAPIDS, rng).decisions)
    schedule = schedule if uses_amx(schedule) else forced(workload)
    for _ in range(rng.choice((0, 0, 6))):
        with contextlib.suppress(ScheduleError, IndexError):
            rng.choice(_PLACING)(schedule.anchor, rng)
    check(schedule, seed)
    exec(schedule.to_python(), program := {})
    assert program["sch"].trace == schedule.trace
    return uses_amx(schedule)


def test_random_products_match_the_reference(long):
    seeds = range(600 if long else 20)
    assert sum(map(check_seed, seeds)) > len(seeds) * 0.7


@on_amx
def test_the_emulator_agrees(monkeypatch):
    monkeypatch.setattr(jit, "can_run", lambda target: False)
    for a, b in (*SIGNS[1:3], ("bf16", "bf16")):
        check(forced(Workload.parse(f"dense({a}[19,70], const.{b}[21,70])")), 0)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("dense(bf16[128,768], const.bf16[768,768])", True),
        ("dense(i8[8,768], const.i8[768,768])", True),
        ("conv2d(u8[1,14,14,64], const.i8[64,64,3,3], padding=1, layout='NHWC')", True),
        ("dense(bf16[2,768], const.bf16[768,768])", False),
        ("dense(u8[512,16], const.i8[512,16])", False),
        ("dense(u8[16,64], const.i8[32,64])", False),
    ],
)
def test_it_is_the_default_where_the_product_is_large_on_all_sides(spec, expected):
    workload = Workload.parse(spec)
    default = default_schedule(workload, RAPIDS)
    other = derive(workload, RAPIDS, {f"{anchor_of(workload)}.amx": not expected})
    assert (uses_amx(default), uses_amx(other)) == (expected, not expected)
    assert not expected or estimate(default) < estimate(other)
    assert not uses_amx(derive(workload, "cpu -mcpu=znver4", default.decisions))


def test_the_innermost_loop_is_four_loads_and_four_products_under_one_configuration():
    workload = Workload.parse("gelu(dense(bf16[128,768], const.bf16[768,768]) + const.bf16[768])")
    text = jit.assembly(generate(default_schedule(workload, RAPIDS), ["x1", "x2"]).source, RAPIDS)
    loops = re.findall(r"(?m)^(\.LBB\w+):\n((?:\t.*\n)*?)\t\S+\t\1$", text)
    (body,) = (body for _, body in loops if "tdp" in body)
    assert (body.count("tileloadd"), body.count("tdpbf16ps"), body.count("zmm")) == (4, 4, 0)
    assert text.count("ldtilecfg") == 2 and "tilecfg" not in body


@pytest.mark.parametrize("columns", [40, 300])  # The rows are packed only for many.
@pytest.mark.sampled
def test_every_count_of_rows_is_right(columns):
    workload = Workload.parse(f"dense(u8[n,144], const.i8[{columns},144])")
    schedule = default_schedule(workload, RAPIDS)
    assert uses_amx(schedule)
    for n in (0, 1, 16, 17, 33, 70):
        check(schedule, n, {"n": n})


def by_hand(workload, rows=16, step=16, columns=32):
    schedule = Schedule(workload, RAPIDS)
    c = schedule.anchor
    i, j, k = c.loops
    c.tensorize(k)
    (io, ii), (jo, ji), (ko, ki) = c.split(i, rows), c.split(j, columns), c.split(k, step)
    c.reorder(io, jo, ko, ii, ki, ji)
    c.unroll(ii)
    c.vectorize(ji)
    c.tensorize(ki, "amx")
    return complete(schedule)


def test_a_nan_reaches_only_its_row_and_its_column():
    """The last tiles overhang the sum, where the next row of each factor begins."""
    workload = Workload.parse("dense(bf16[20,40], bf16[35,40])")
    x, w = (np.ones(tensor.shape, ml_dtypes.bfloat16) for tensor in workload.inputs)
    x[5, 0] = w[17, 0] = np.nan
    expected = np.full((20, 35), 40.0)
    expected[5] = expected[:, 17] = np.nan
    for schedule in (by_hand(workload), forced(workload)):
        (found,) = run_guarded(schedule, [x, w], random.Random(0))
        np.testing.assert_array_equal(found.astype("float64"), expected)


def test_a_long_sum_does_not_drop_its_small_terms():
    x, w = (te.placeholder((2, 40_000), "bfloat16") for _ in "xw")
    k = te.reduce_axis(40_000)
    y = te.compute(
        (2, 2), lambda i, j: te.sum(te.cast(x[i, k], "float32") * te.cast(w[j, k], "float32"), k)
    )
    values = np.full((2, 40_000), 0.25, ml_dtypes.bfloat16)
    values[:, 0] = 4096  # Beside its square, float32 cannot hold one instruction's share.
    schedule = by_hand(Workload([x, w], [y]), step=4)
    (found,) = run_guarded(schedule, [values, values], random.Random(0))
    np.testing.assert_allclose(found - 4096**2, 2500, atol=300)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"rows": 17}, "at most 16 rows"), ({"columns": 64}, "a block of 2 × 2, 1 × 3")],
)
def test_too_large_a_tile_is_refused(changes, message):
    with pytest.raises(ScheduleError, match=message):
        by_hand(Workload.parse("dense(u8[64,256], i8[64,256])"), **changes)


def test_other_refusals_name_the_cause():
    workload = Workload.parse("dense(u8[64,256], const.i8[64,256])")
    with pytest.raises(ScheduleError, match="has no AMX"):
        replay(workload, "cpu -mcpu=znver4", by_hand(workload).trace)
    c = Schedule(workload, RAPIDS).anchor
    with pytest.raises(ScheduleError, match="Use tensorize without a name first"):
        c.tensorize(c.loops[2], "amx")
    c.tensorize(c.loops[2])
    with pytest.raises(ScheduleError, match="between unrolled rows and the vector loop"):
        c.tensorize(c.loops[2], "amx")


@on_amx
@pytest.mark.parametrize("threads", [1, 2])
def test_a_threads_own_configuration_is_put_back(threads):
    library = jit.load_forever("""
        define void @set(ptr %p) { call void @llvm.x86.ldtilecfg(ptr %p) ret void }
        define void @get(ptr %p) { call void @llvm.x86.sttilecfg(ptr %p) ret void }
        declare void @llvm.x86.ldtilecfg(ptr)
        declare void @llvm.x86.sttilecfg(ptr)""")
    put, get = (ctypes.CFUNCTYPE(None, ctypes.c_char_p)(library.address(f)) for f in ("set", "get"))
    kernel = tuner.compile("dense(u8[64,256], i8[64,256])", f"cpu -threads={threads}")
    assert "tdpb" in kernel.source
    found = ctypes.create_string_buffer(64)
    for theirs in (struct.pack("<B15xH30xB15x", 1, 8, 3), bytes(64)):
        put(theirs)
        assert (kernel(np.ones((64, 256), "uint8"), np.ones((64, 256), "int8")) == 256).all()
        get(found)
        assert found.raw == theirs


@pytest.mark.parametrize("types", [("u8", "i8"), ("bf16", "bf16")])
def test_all_sizes_share_the_weights_that_were_packed_for_tiles(types, monkeypatch):
    monkeypatch.setattr("tuner.runtime.jit.require_runnable", lambda _: None)  # Nothing is run.
    workload = Workload.parse("dense({}[n,768], const.{}[768,768])".format(*types))
    task = Task(workload, RAPIDS)
    choices = reconcile(task, resolve_samples(task)[0], ["x1"])
    schedules = [replay(workload, RAPIDS, choice.trace) for choice in choices]
    assert uses_amx(schedules[-1])
    assert len({tuple(generate(each, ["x1"]).layouts.values()) for each in schedules}) == 1
    fixed = (forced(workload.bind(n=n)) for n in (1, 100))
    assert len({tuple(generate(each, ["x1"]).layouts.values()) for each in fixed}) == 1


_PRODUCT = """<ir_version: 8, opset_import: ["": 17]>
product (uint8[64,256] x, int8[256,64] w) => (int32[64,64] y) { y = MatMulInteger(x, w) }"""
_SERVE = """
import ctypes, os, sys, numpy as np
if sys.argv[2] == "refused":  # Linux refuses while a signal stack is too small for the tiles.
    stack = ctypes.create_string_buffer(8192)
    described = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
    assert ctypes.CDLL(None).sigaltstack(described, None) == 0
import tuner
run = tuner.load(sys.argv[1])
child = os.fork()
assert (run({"x": np.ones((64, 256), "uint8"), "w": np.ones((256, 64), "int8")})["y"] == 256).all()
assert not child or os.waitpid(child, 0)[1] == 0
"""


@on_amx
@pytest.mark.parametrize("permission", ["granted", "refused"])
def test_a_process_that_only_loads_a_model_asks_for_amx(permission, tmp_path):
    onnx.save(onnx.parser.parse_model(_PRODUCT), tmp_path / "product.onnx")
    tuner.compile(tuner.load_onnx(tmp_path / "product.onnx")).save(saved := tmp_path / "saved")
    assert b'"amx"' in saved.read_bytes()
    done = subprocess.run(
        [sys.executable, "-c", _SERVE, saved, permission], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert ("this machine lacks amx" in done.stderr) == (permission == "refused")
