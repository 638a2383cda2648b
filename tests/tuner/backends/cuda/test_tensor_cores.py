"""Products on tensor cores: right in the emulator at odd sizes, and as lean as they should be."""

import contextlib
import dataclasses
import random
import re
from pathlib import Path

import numpy as np
import pytest

from registry import Schedule, ScheduleError, Target, Workload
from registry.rules import complete, default_schedule, derive, sample
from registry.schedule import replay
from registry.workload.files import read_workloads
from tests.tuner.backends.cuda.emulator import EmulatorFault, Library
from tests.tuner.backends.cuda.proof import (
    TARGET,
    decided,
    emulate,
    mismatches,
    prove,
    require_compilers,
)
from tuner.backends.cuda import nvrtc
from tuner.backends.cuda.codegen import generate
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate
from tuner.reference.samples import sample_inputs

AMPERE = Target.parse("cuda -arch=sm_80")
PAIRS = [("f16", "f16"), ("bf16", "bf16"), ("i8", "i8"), ("u8", "i8"), ("i8", "u8"), ("tf32",) * 2]
SUITE = {w.name: w.spec for w in read_workloads(Path(__file__).parents[4] / "scripts/suite.txt")}
PRODUCTS = ["matmul_1024", "bert_ffn", "dense_batch_5", "dense_prime", "attention_scores"]
PRODUCTS += ["resnet_3x3", "resnet_deep", "pointwise", "mask_upsample"]


@pytest.fixture(autouse=True)
def _compilers():
    require_compilers()


def operand(dtype, shape, rng):
    plain = f"{rng.choice(['', 'const.'])}{dtype.replace('tf', 'f')}[{','.join(map(str, shape))}]"
    return f"tf32({plain})" if dtype == "tf32" else plain


def random_product(rng, plain=False):
    first, second = rng.choice(PAIRS)
    m, n, k = (rng.choice([rng.randrange(9, 90), 8 * rng.randrange(2, 12)]) for _ in "mnk")
    k *= rng.choice([1, 1, 3])
    c, o, size = rng.choice([5, 8, 16, 32]), rng.randrange(9, 30), rng.randrange(5, 11)
    forms = [
        ("matmul({}, {})", (m, k), (k, n)),
        ("dense({}, {})", (m, k), (n, k)),
        ("einsum('ki,kj->ij', {}, {})", (k, m), (k, n)),
        ("matmul({}, {})", (2, m, k), (2, k, n)),
        ("conv2d({}, {}, padding=1)", (2, c, size, 7), (o, c, 3, 3)),
        ("conv2d({}, {}, stride=2, padding=1, layout='NHWC')", (1, size, 9, c), (o, c, 3, 3)),
        ("conv2d({}, {})", (1, 2 * c, size, 8), (2 * o, 2 * c, 1, 1)),
    ]
    form, a, b = rng.choice(forms[:3] if plain else forms)
    product = form.format(operand(first, a, rng), operand(second, b, rng))
    return Workload.parse(rng.choice(["{}", "relu({} + 3)", "transpose({})"]).format(product))


def by_hand(schedule, rng):
    c = schedule.anchor
    i, j, k = c.loops if rng.random() < 0.7 else [c.loops[n] for n in (1, 0, 2)]
    name = rng.choice(
        [each for each in ("mma", "wgmma") if each == "mma" or schedule.target == TARGET]
    )
    bi, wi, ii = c.split(i, rng.choice([1, 2, 3]), rng.choice([5, 16, 24, 64]))
    bj, wj, jj = c.split(j, rng.choice([1, 2]), rng.choice([8, 16, 40, 48]))
    *outer, ki = c.split(k, *rng.choice([[16], [32], [20], [64], [2, 32]]))
    c.reorder(bi, bj, wi, wj, *outer, ki, ii, jj)
    for loop, axis in (
        (bi, "blockIdx.y"),
        (bj, "blockIdx.x"),
        (wi, "threadIdx.y"),
        (wj, "threadIdx.z"),
    ):
        if rng.random() < 0.85:
            c.bind(loop, axis)
    for copy in c.tensorize(ki, name):
        if rng.random() < 0.5:
            copy.inline()
    if rng.random() < 0.8:
        c.prefetch(c.operands[0], outer[-1], rng.choice([1, 2, 3, 8]))
    return complete(schedule)


def check(schedule, seed):
    _, binary = prove(schedule, seed, bind_constants=seed % 4 > 0)
    assert str(replay(schedule.workload, schedule.target, schedule.trace)) == str(schedule)
    return binary.ptx


def check_sampled(seed):
    rng = random.Random(seed)
    workload, target = random_product(rng), rng.choice([TARGET, TARGET, AMPERE])
    chosen = sample(workload, target, rng).decisions
    anchor = default_schedule(workload, target).anchor.handle
    forced = {
        f"{anchor}.instruction": rng.choice(["mma", "wgmma"]),
        f"{anchor}.dot_products": False,
    }
    assert "mma" in check(derive(workload, target, chosen | forced), seed)


def check_by_hand(seed):
    rng = random.Random(-seed)
    schedule = Schedule(random_product(rng, plain=True), rng.choice([TARGET, TARGET, AMPERE]))
    assert "mma" in check(by_hand(schedule, rng), seed)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled
def test_sampled_schedules_match_the_reference(seed):
    check_sampled(seed)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sampled
def test_schedules_by_hand_match_the_reference(seed):
    check_by_hand(seed)


@pytest.mark.parametrize("target", [AMPERE, TARGET], ids=str)
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.sampled
def test_the_suite_s_defaults_stream_through_the_tensor_cores_and_do_not_spill(name, target):
    narrow = "i8" if name == "pointwise" else "bf16" if name == "bert_ffn" else "f16"
    workload = Workload.parse(SUITE[name].replace("f32", narrow))
    constants = [tensor.name for tensor in workload.inputs if tensor.constant]
    binary = nvrtc.compile_program(generate(default_schedule(workload, target), constants), target)
    assert all(word in binary.ptx for word in ("mma.sync", "ldmatrix", "cp.async.cg"))
    assert set(re.findall(r"(\d+) bytes stack frame", binary.log)) == {"0"}


def conflicts_of(schedule):
    """In its first block."""
    program = generate(schedule)
    (launch,) = program.run.launches
    arrays = [np.zeros(x.shape, x.dtype) for x in (*program.run.inputs, *program.run.outputs)]
    with contextlib.closing(Library(program.source, counting=True)) as library:
        own = [arrays[slot] for slot in launch.slots]
        library.launch(launch.symbol, (1, 1, 1), launch.block, launch.shared_bytes, own)
        accesses, conflicts = library.bank_counts()
    assert accesses > 100
    return conflicts


@pytest.mark.parametrize(
    ("spec", "decisions"),
    [
        ("matmul(f16[4096,192], f16[192,4096])", {}),
        ("matmul(f16[4096,192], f16[192,4096])", {"mma_depth": 64}),
        ("matmul(bf16[256,192], bf16[192,256])", {"mma_depth": 32}),
        ("dense(i8[1024,512], i8[1024,512])", {}),
        ("matmul(f32[4096,64], f32[64,4096])", {}),
        ("matmul(f32[4096,64], f32[64,4096])", {"depth0": 32, "ahead": 1}),
        ("matmul(f32[4096,64], f32[64,4096])", {"depth0": 32, "ahead": 2}),
    ],
)
def test_no_access_of_shared_memory_has_a_bank_conflict(spec, decisions):
    assert conflicts_of(decided(spec, **decisions)) == 0


def test_without_the_swizzle_the_emulator_counts_conflicts(monkeypatch):
    plain = "__device__ inline int tb_swizzle(int at, int) { return at; }"
    monkeypatch.setitem(generate.__globals__["HELPERS"], "tb_swizzle", plain)
    assert conflicts_of(decided("matmul(f16[256,192], f16[192,256])")) > 100


@pytest.mark.parametrize(
    ("instruction", "right", "wrong"),
    [
        ("mma", "cp.async.wait_group 1;", ""),
        ("mma", "cp.async.wait_group 1;", "cp.async.wait_group 2;"),
        ("wgmma", "wgmma.wait_group.sync.aligned 0;", ""),
        ("wgmma", "wgmma.wait_group.sync.aligned 1;", "wgmma.wait_group.sync.aligned 2;"),
    ],
)
def test_a_missing_wait_gives_a_wrong_result(instruction, right, wrong):
    spec, ahead = "matmul(f16[64,512], f16[512,32])", {f"{instruction}_ahead": 2}
    program, _ = prove(schedule := decided(spec, instruction=instruction, **ahead))
    assert right in program.source
    spoiled = dataclasses.replace(program, source=program.source.replace(right, wrong))
    assert all(mismatches(schedule, spoiled))


def test_a_missing_fence_is_a_fault():
    program = generate(schedule := decided("matmul(f16[64,128], f16[128,32])", instruction="wgmma"))
    source = program.source.replace("fence.proxy.async.shared::cta;", "")
    with pytest.raises(EmulatorFault, match="no fence"):
        mismatches(schedule, dataclasses.replace(program, source=source))


@pytest.mark.parametrize(
    "spec", ["dense(f16[n,72], const.f16[40,72])", "matmul(bf16[24,n], bf16[n,40])"]
)
def test_one_program_serves_every_size(spec):
    workload = Workload.parse(spec)
    program = generate(default_schedule(workload, TARGET))
    assert "tb_mma" in program.source
    with contextlib.closing(Library(program.source)) as library:
        for turn, n in enumerate((0, 1, 37, 200)):
            inputs = sample_inputs(bound := workload.bind(n=n))
            actual = emulate(
                program, library, dict(zip(("x0", "x1"), inputs, strict=True)), turn % 2, {"n": n}
            )
            assert mismatch(actual, evaluate(bound, inputs)) is None


def test_a_long_sum_is_emptied_into_a_second_tile():
    schedule = decided("dense(f16[9,20000], f16[9,20000])", split_reduction=False)
    assert re.search(r"runs_0\[\w+\] = runs_0", prove(schedule)[0].source)


def test_a_nan_stays_in_its_own_row_whatever_lies_past_the_edges():
    workload = Workload.parse("matmul(f16[19,24], f16[24,24])")
    a, b = sample_inputs(workload)
    a[7, 0] = b[0, 9] = np.nan
    program = generate(default_schedule(workload, TARGET))
    with contextlib.closing(Library(program.source)) as library:
        assert (
            mismatch(emulate(program, library, {"x0": a, "x1": b}), evaluate(workload, [a, b]))
            is None
        )


def test_float32_reaches_the_tensor_cores_only_if_both_operands_ask():
    for spec in ("matmul(f32[64,64], f32[64,64])", "matmul(tf32(f32[64,64]), f32[64,64])"):
        assert "tb_mma" not in generate(default_schedule(Workload.parse(spec), TARGET)).source
        c = Schedule(spec, TARGET).anchor
        with pytest.raises(ScheduleError, match="float16, bfloat16, tf32 or 8 bits"):
            c.tensorize(c.loops[-1])


def test_tensorize_alone_leaves_the_tiles_to_the_rules():
    schedule = Schedule("matmul(f16[70,100], f16[100,40])", TARGET)
    schedule.anchor.tensorize(schedule.anchor.loops[-1], "wgmma")
    assert "wgmma.mma_async" in prove(complete(schedule))[1].ptx


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda c, i, j, k: c.tensorize(i), "not a reduction loop"),
        (lambda c, i, j, k: (c.tensorize(k), c.tensorize(k)), "tensorized already"),
        (lambda c, i, j, k: c.tensorize(k, "wgmma"), "It has: mma, dp4a"),
        (
            lambda c, i, j, k: (c.tensorize(k), c.bind(i, "blockIdx.x")),
            "one loop of rows and one of",
        ),
        (
            lambda c, i, j, k: (c.tensorize(k), c.bind(i, "threadIdx.x")),
            "Bind warps to threadIdx.y",
        ),
        (
            lambda c, i, j, k: (c.tensorize(k), c.pack(c.operands[0], k)),
            "without cache_read or pack",
        ),
    ],
)
def test_what_tensor_cores_cannot_run_is_explained(steps, message):
    schedule = Schedule("matmul(i8[64,64], i8[64,64])", AMPERE)
    with pytest.raises(ScheduleError, match=message):
        steps(schedule.anchor, *schedule.anchor.loops)
        generate(schedule)


@pytest.mark.parametrize(("a", "b"), [("i8", "i8"), ("u8", "i8"), ("i8", "u8"), ("u8", "u8")])
def test_without_tensor_cores_bytes_are_summed_four_at_a_time(a, b):
    schedule = default_schedule(
        Workload.parse(f"dense({a}[19,70], const.{b}[21,70])"), "cuda -arch=sm_75"
    )
    assert "dp4a" in prove(schedule)[1].ptx
