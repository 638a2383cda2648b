"""The generated CUDA: its barriers, its arithmetic, and what NVRTC makes of it."""

import contextlib
import dataclasses
import random
import re
from pathlib import Path

import numpy as np
import pytest

from registry import Schedule, Workload, ops, te
from registry.errors import TargetError
from registry.rules import default_schedule, sample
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
from tuner.lower.gpu import driver
from tuner.reference.compare import mismatch
from tuner.reference.interpreter import evaluate

BARRIER = "__syncthreads();"
OPERATORS = {
    "argmax": "argmax(f32[5,131], 1)",
    "argmin": "argmin(i8[67,9], 0)",
    "attention": "attention(f32[4,9,8], f32[2,13,8], f32[2,13,8], bool[9,13])",
    "concat": "concat([f32[3,37], f32[3,5]], 1)",
    "log": "log(exp(f32[67]) + 1)",
    "min": "min(i32[7,133], axis=1)",
    "pad": "pad(u8[5,33], ((1,0),(2,3)), 'edge')",
    "rms_norm": "rms_norm(f32[5,132], const.f32[132])",
    "silu": "silu(bf16[9,31])",
    "avg_pool2d": "avg_pool2d(f32[2,3,9,11], 3, stride=2, padding=1)",
    "cast": "cast(f32[7,33] * 300, 'int8')",
    "clip": "clip(f64[5,67], -0.5, 0.5)",
    "conv1d": "conv1d(f32[2,5,37], const.f32[7,5,3], padding=2, dilation=2)",
    "conv2d": "conv2d(f32[1,9,11,13], const.f32[17,9,3,3], padding=1)",
    "conv2d_transpose": "conv2d_transpose(f32[1,5,6,7], const.f32[5,3,3,3], stride=2)",
    "conv3d": "conv3d(f32[1,3,5,6,7], f32[5,3,2,3,2], stride=2, padding=1)",
    "dense": "dense(i8[33,68], const.i8[21,68])",
    "einsum": "einsum('bik,jk,b->bij', f32[3,13,19], f32[11,19], f32[3])",
    "exp": "exp(f32[3,1028])",
    "gelu": "gelu(f32[13,36] + const.f32[36])",
    "layer_norm": "layer_norm(f32[3,5,132], const.f32[132], const.f32[132])",
    "matmul": "matmul(f32[67,44], f32[44,132])",
    "max": "max(f32[5,1031], axis=1)",
    "max_pool2d": "max_pool2d(f32[1,9,11,5], 3, stride=2, padding=1, layout='NHWC')",
    "mean": "mean(f64[131,7], axis=0)",
    "relu": "relu(i32[129])",
    "reshape": "reshape(u8[6,35], (21,10))",
    "sigmoid": "sigmoid(f64[9,31])",
    "softmax": "softmax(f32[7,260])",
    "sqrt": "sqrt(f32[257] * f32[257] + 9)",
    "sum": "sum(f32[37,129])",
    "take": "take(f32[11,36], i64[5,3], axis=0)",
    "tanh": "tanh(f32[1])",
    "tf32": "matmul(tf32(f32[19,21]), tf32(const.f32[21,35]))",
    "transpose": "transpose(f32[3,37,45], (2,0,1))",
}


@pytest.fixture(autouse=True)
def _compilers():
    require_compilers()


def test_every_operator_has_a_case():
    assert set(OPERATORS) == set(ops.__all__)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.sampled
def test_operators_match_the_reference(name, long):
    workload, rng = Workload.parse(OPERATORS[name]), random.Random(name)
    schedules = [
        default_schedule(workload, TARGET),
        *(sample(workload, TARGET, rng) for _ in range(3 if long else 1)),
    ]
    for schedule in {str(schedule): schedule for schedule in schedules}.values():
        prove(schedule)


@pytest.mark.parametrize("tile", ["tile 2", "tile 4"])
@pytest.mark.parametrize("weights", ["const.f32", "f32"])
@pytest.mark.sampled
def test_winograd_matches_the_reference(tile, weights):
    spec = f"relu(conv2d(f32[2,8,9,11], {weights}[12,8,3,3], padding=1) + const.f32[12,1,1])"
    program, binary = prove(decided(spec, winograd=tile))
    assert len(program.run.launches) >= 3
    assert set(re.findall(r"(\d+) bytes stack frame", binary.log)) == {"0"}


SQUARE = {"results0": 8, "results1": 8, "threads0": 16, "threads1": 16}
SMALL = {"results0": 2, "results1": 2, "threads0": 8, "threads1": 8, "depth0": 8}
NEEDING_BARRIERS = [
    ("matmul(f32[16,32], f32[32,16])", SMALL | {"double_buffer": False}, 2),
    ("matmul(f32[16,32], f32[32,16])", SMALL | {"double_buffer": True}, 1),
    ("matmul(f32[16,32], f32[32,16])", SMALL | {"ahead": 1}, 1),
    ("matmul(f16[32,256], f16[256,32])", {"mma_ahead": 2}, 1),
    ("sum(f32[3,512], axis=1)", {"reducers": 128}, 1),
    ("softmax(f32[3,512])", {"row_threads": 128}, 4),
    ("transpose(f32[40,40])", {}, 1),
]


@pytest.mark.parametrize(("spec", "decisions", "count"), NEEDING_BARRIERS)
def test_removing_any_one_barrier_gives_a_wrong_result(spec, decisions, count):
    schedule = decided(spec, **decisions)
    program, _ = prove(schedule)
    pieces = program.source.split(BARRIER)
    assert len(pieces) == count + 1
    for gap in range(1, len(pieces)):
        source = BARRIER.join(pieces[:gap]) + BARRIER.join(pieces[gap:])
        assert any(mismatches(schedule, dataclasses.replace(program, source=source))), gap


def test_a_generator_that_places_no_barriers_fails_the_proof(monkeypatch):
    monkeypatch.setattr(driver, "with_barriers", lambda block: block)
    with pytest.raises(AssertionError, match="matmul"):
        prove(decided("matmul(f32[16,32], f32[32,16])", **SMALL, ahead=1))


LARGE = "matmul(f32[4096,4096], f32[4096,4096])"


def test_a_large_matmul_moves_only_vectors_and_stays_in_registers():
    program = generate(decided(LARGE, ahead=1))
    binary = nvrtc.compile_program(program, TARGET)
    (stack,) = re.findall(r"(\d+) bytes stack frame", binary.log)
    moves = set(re.findall(r"\b(?:ld\.shared|ld\.global|st\.global)\S*", binary.ptx))
    # From the same source, NVRTC now and then adds a load of half a vector.
    assert binary.ptx.count("ld.shared.v2.f32") <= 2
    moves.discard("ld.shared.v2.f32")
    assert moves == {"ld.shared.v4.f32", "ld.global.v4.f32", "st.global.v4.f32"}
    assert (int(stack), program.source.count(BARRIER)) == (0, 1)


def test_the_next_slice_is_loaded_before_this_one_s_arithmetic():
    ptx = nvrtc.compile_program(generate(decided(LARGE, ahead=1)), TARGET).ptx
    loop = ptx[ptx.index("st.shared") :]
    assert loop.rindex("ld.global") < loop.index("fma.rn")


@pytest.mark.parametrize(("arch", "copies"), [("sm_75", False), ("sm_80", True)])
def test_copies_run_in_the_background_where_the_architecture_has_them(arch, copies):
    schedule = default_schedule(
        Workload.parse("matmul(f32[70,300], f32[300,68])"), f"cuda -arch={arch}"
    )
    assert ("cp.async" in prove(schedule)[1].ptx) == copies


@pytest.mark.parametrize("weights", ["f32", "f16", "bf16", "i8"])
@pytest.mark.parametrize("rows", [1, 3])
def test_a_warp_streams_each_row_of_a_matrix_in_whole_vectors(weights, rows):
    schedule = default_schedule(
        Workload.parse(f"dense({weights}[{rows},1024], const.{weights}[7,1024])"), TARGET
    )
    program, binary = prove(schedule)
    (run,) = (entry for entry in binary.ptx.split(".entry ") if entry.startswith("run"))
    assert "shfl" in run and len(program.run.launches) == 1
    assert {x[-6:-4] for x in re.findall(r"ld\.global\S*", run)} == {"v4"}
    assert ("dp4a" in binary.ptx) == (weights == "i8")


def test_weights_of_four_bits_stay_packed_and_are_read_as_vectors():
    x = te.placeholder((1, 2048), name="x")
    packed = te.placeholder((9, 1024), "uint8", "packed", constant=True)
    scales = te.placeholder((9, 64), name="scales", constant=True)
    w = te.compute(
        (9, 2048),
        lambda j, k: (
            te.cast(
                (te.cast(packed[j, k // 2], "int32") >> te.cast(k % 2 * 4, "int32") & 15) - 8,
                "float32",
            )
            * scales[j, k // 32]
        ),
    )
    program, _ = prove(default_schedule(Workload([x, packed, scales], [ops.dense(x, w)]), TARGET))
    assert program.prepare is None
    assert re.search(r"\(const int4\*\)&packed", program.source)


def test_a_convolution_reads_its_weights_from_shared_memory_in_vectors():
    spec = "conv2d(f32[32,128,28,28], const.f32[128,128,3,3], padding=1)"
    program = generate(default_schedule(Workload.parse(spec), TARGET), ["x1"])
    assert nvrtc.compile_program(program, TARGET).ptx.count("ld.shared.v4") >= 2 * 9


def test_more_than_48_kib_of_shared_memory_is_dynamic():
    program, _ = prove(decided("matmul(f32[129,70], f32[70,132])", **SQUARE, depth0=32))
    assert program.run.launches[0].shared_bytes > 48 << 10


def test_names_stay_text():
    x = te.placeholder((8, 8), "float32", name="*/ int #error float")
    y = te.compute((8, 8), lambda i, j: x[j, i], name="__shared__ é; }")
    program, _ = prove(default_schedule(Workload([x], [y]), TARGET))
    assert "#error" not in program.source


def test_an_index_out_of_range_is_reported_and_not_followed():
    program = generate(default_schedule(Workload.parse("take(f32[4,8], i64[2], axis=0)"), TARGET))
    inputs = {"x0": np.ones((4, 8), np.float32), "x1": np.array([1, 1 << 40])}
    with contextlib.closing(Library(program.source)) as library, pytest.raises(IndexError):
        emulate(program, library, inputs)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "uint8", "int32", "int64"])
def test_arithmetic_at_the_edges(dtype):
    if dtype.startswith("float"):
        values = [0, -0.0, 0.5, -1.5, 2.5, 7, -3, 3e9, np.inf, -np.inf, np.nan]
    else:
        info = np.iinfo(dtype)
        values = [v for v in (0, 1, -1, 7, -3, info.min, info.max) if v >= info.min]
    x = te.placeholder((len(values),), dtype, name="x")
    functions = [
        *(te.maximum, te.minimum, lambda a, b: a // b, lambda a, b: a % b),
        *(lambda a, b: a * b - a, lambda a, b: te.where((a < b) | (a == 7), -a, te.abs(b))),
        *(lambda a, b: te.cast(a, "int32"), lambda a, b: te.cast(b, "uint8")),
        lambda a, b: te.round(te.cast(a, "float32")) + te.floor(te.cast(b, "float32")),
    ]

    def table(function):
        return te.compute(x.shape * 2, lambda i, j: function(x[i], x[j]))

    workload, given = Workload([x], list(map(table, functions))), np.array(values, dtype)
    program = generate(default_schedule(workload, TARGET))
    nvrtc.compile_program(program, TARGET)
    with contextlib.closing(Library(program.source)) as library:
        actual = emulate(program, library, {"x": given})
    assert mismatch(actual, evaluate(workload, [given]), 1e-12) is None


def test_a_tensor_of_over_two_billion_elements_is_indexed_in_64_bits():
    program = generate(default_schedule(Workload.parse("relu(i8[70000,70000])"), TARGET))
    assert "(long long)" in program.source
    assert nvrtc.compile_program(program, TARGET).cubin.startswith(b"\x7fELF")


def test_an_architecture_that_nvrtc_lacks_is_named():
    source = generate(Schedule("exp(f32[1])", TARGET)).source
    with pytest.raises(TargetError, match="cannot compile for sm_10: use one of"):
        nvrtc.compile_source(source, "sm_10")


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("if (threadIdx.x < 40) __syncthreads();", "wait together"),
        ("if (threadIdx.x % 2) x[0] = __shfl_xor_sync(~0u, 1.0f, 1);", "wait together"),
        ("__shared__ float s[63]; s[threadIdx.x] = 1;", "outside its shared"),
        ("extern __shared__ float4 pool[]; ((float*)pool)[threadIdx.x / 8] = 1;", "outside"),
        ("*(float4*)&x[2] = make_float4(1, 2, 3, 4);", "misaligned"),
        ("__builtin_assume(threadIdx.x < 63);", "assumption"),
    ],
)
def test_the_emulator_catches_what_a_gpu_might_let_pass(body, fault):
    source = f'extern "C" __global__ void k(float* x) {{ {body} }}'
    with contextlib.closing(Library(source)) as library, pytest.raises(EmulatorFault, match=fault):
        library.launch("k", (1, 1, 1), (64, 1, 1), 16, [np.zeros(64, np.float32)])


def test_the_manuals_schedule_is_right():
    page = (Path(__file__).parents[4] / "docs" / "gpu.md").read_text("utf-8")
    namespace = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], namespace)
    small = Schedule("matmul(f32[70,37], f32[37,68])", TARGET)
    namespace["by_hand"](None, small)
    prove(small)
