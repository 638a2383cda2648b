"""8-bit products are exact with every dot-product instruction, by hand and by the rules."""

import itertools
import random

import numpy as np
import pytest

import tuner
from registry import Schedule, ScheduleError, Workload, dispatch, ops, te
from registry.rules import complete, default_schedule, derive, sample
from registry.schedule import replay
from registry.target.instructions import INSTRUCTIONS
from tests.tuner.foreign import require_qemu, run_on_arm
from tests.tuner.random_cases import random_steps
from tests.tuner.test_random_schedules import run_guarded
from tuner.backends.cpu.codegen import generate
from tuner.reference.interpreter import evaluate
from tuner.runtime import jit

CPUS = ("x86-64", "haswell", "alderlake", "skylake-avx512", "znver4", "neoverse-n1", "neoverse-v1")
SIGNS = list(itertools.product(("u8", "i8"), repeat=2))
SPECS = [
    "dense({a}[13,67], const.{b}[37,67])",
    "dense({a}[1,256], {b}[19,256])",
    "cast(matmul({a}[3,7,34], {b}[3,34,21]) + const.i32[21], 'float32') * 0.5",
    "matmul(const.{a}[5,3], {b}[3,1])",
    "relu(conv2d({a}[2,6,9,11], const.{b}[20,6,3,3], padding=1))",
    "conv2d({a}[1,9,9,3], const.{b}[17,3,3,3], stride=2, padding=1, layout='NHWC')",
    "conv2d({a}[1,16,5,19], const.{b}[6,8,2,2], groups=2)",
]


def extreme_inputs(workload, seed):
    """Mostly the ends of each range, where a saturating instruction would go wrong."""
    rng = np.random.default_rng(seed)
    arrays = []
    for tensor in workload.inputs:
        limits = np.iinfo(tensor.dtype if tensor.dtype != "int32" else "int16")
        values = rng.integers(2 * limits.min - 256, 2 * limits.max + 256, tensor.shape)
        arrays.append(values.clip(limits.min, limits.max).astype(tensor.dtype))
    return arrays


def check(schedule, seed, folder):
    inputs = extreme_inputs(schedule.workload, seed)
    if schedule.target.machine == "aarch64" and not jit.can_run(schedule.target):
        require_qemu()
        (actual,) = run_on_arm(schedule, inputs, folder)
    else:
        (actual,) = run_guarded(schedule, inputs, random.Random(seed))
    np.testing.assert_array_equal(actual, evaluate(schedule.workload, inputs)[0], str(schedule))


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("case", range(len(SPECS) + 1))
@pytest.mark.sampled
def test_every_instruction_is_exact(cpu, case, tmp_path):
    seed = case + CPUS.index(cpu)
    rng, (a, b) = random.Random(seed), SIGNS[seed % len(SIGNS)]
    workload = Workload.parse(SPECS[case % len(SPECS)].format(a=a, b=b))
    schedule = Schedule(workload, f"cpu -mcpu={cpu} -threads=2")
    schedule.anchor.tensorize(next(x for x in schedule.anchor.loops if x.kind == "reduce"))
    check(complete(schedule), seed, tmp_path)
    other = rng.choice((sample, random_steps))(workload, schedule.target, rng)
    check(other, seed, tmp_path)


@pytest.mark.parametrize(
    "instruction", [x for x in INSTRUCTIONS if x.isa != "cuda"], ids=lambda each: each.intrinsic
)
def test_the_rules_reach_each_entry_of_the_table(instruction):
    order = -1 if instruction.name == "pmaddubsw4" else 1  # Its narrow operand is the weight.
    workload = bounded(instruction.fields[::order], (instruction.most or (None, None))[::order])
    made = (default_schedule(workload, f"cpu -mcpu={cpu}") for cpu in CPUS)
    sources = ((generate(x).source, x.target) for x in made if instruction.name in str(x))
    using = next(pair for pair in sources if f"@llvm.{instruction.intrinsic}(" in pair[0])
    assert jit.compile_object(*using)


def bounded(dtypes, limits):
    """A product of operands that are clipped to these magnitudes."""
    x, w = te.placeholder((13, 67), dtypes[0]), te.placeholder((37, 67), dtypes[1], constant=True)

    def clipped(tensor, most):
        if most in (None, 128, 255):
            return tensor
        least = 0 if tensor.dtype == "uint8" else -most
        return te.compute(
            tensor.shape, lambda i, j: te.minimum(te.maximum(tensor[i, j], least), most)
        )

    return Workload([x, w], [ops.dense(*map(clipped, (x, w), limits))])


@pytest.mark.parametrize(
    ("dtypes", "limits", "cpu", "name"),
    [
        (("uint8", "int8"), (None, 64), "haswell", "pmaddubsw("),
        (("int8", "int8"), (None, 64), "skylake-avx512", "pmaddubsw("),
        (("uint8", "int8"), (None, 65), "haswell", "pmaddwd("),
        (("int8", "uint8"), (None, 15), "haswell", "pmaddubsw4"),
        (("int16", "int16"), (None, None), "haswell", "pmaddwd("),
        (("int16", "int8"), (None, None), "znver4", "vpdpwssd"),
    ],
)
def test_an_instruction_that_could_saturate_is_used_only_where_it_cannot(
    dtypes, limits, cpu, name, tmp_path
):
    schedule = default_schedule(bounded(dtypes, limits), f"cpu -mcpu={cpu}")
    assert name in str(schedule)
    check(schedule, 0, tmp_path)


@pytest.mark.parametrize("cpu", ["icelake-server", "alderlake"])
def test_llvm_leaves_a_dot_product_of_words_whole(cpu):
    spec = "dense(i16[64,256], const.i16[128,256])"
    schedule = default_schedule(Workload.parse(spec), f"cpu -mcpu={cpu}")
    code = jit.assembly(generate(schedule).source, schedule.target)
    assert "vpdpwssd" in code and "vpmaddwd" not in code


@pytest.mark.parametrize(("a", "b"), SIGNS)
def test_winograd_on_bytes_is_exact(a, b, tmp_path):
    spec = f"conv2d({a}[2,9,12,70], const.{b}[19,70,3,3], padding=1, layout='NHWC')"
    schedule = derive(Workload.parse(spec), "cpu -mcpu=haswell", {"s1.integer_winograd": True})
    assert "winograd" in str(schedule)
    check(schedule, 0, tmp_path)


@pytest.mark.parametrize("cpu", ["haswell", "znver4"])
@pytest.mark.parametrize(("a", "b"), SIGNS)
def test_a_transposed_convolution_skips_its_zeros_and_is_exact(cpu, a, b, tmp_path):
    spec = f"conv2d_transpose({a}[1,10,5,7], const.{b}[10,19,3,4], stride=2, padding=1)"
    schedule = default_schedule(Workload.parse(spec), f"cpu -mcpu={cpu}")
    assert [step["op"] for step in schedule.trace[:2]] == ["rewrite", "tensorize"]
    check(schedule, 0, tmp_path)


def test_by_hand_after_other_steps_and_at_any_size():
    def by_hand(task, sch):
        c = sch.anchor
        i, j, k = c.loops
        io, ii = c.split(i, 4)
        jo, ji = c.split(j, 16)
        c.reorder(jo, io, k, ii, ji)
        c.pack(c.operands[1])
        c.unroll(ii)
        c.vectorize(ji)
        c.tensorize(k)
        return True

    workload = Workload.parse("dense(u8[n,70], const.i8[40,70])")
    x, w = extreme_inputs(workload.bind(n=9), 0)
    with dispatch(by_hand):
        kernel = tuner.compile(workload, constants={"x1": w})
    for rows in (0, 1, 9):
        np.testing.assert_array_equal(kernel(x[:rows]), x[:rows].astype("int32") @ w.T)
    schedule, program = kernel.resolution_for(n=9).schedule, {}
    exec(schedule.to_python(), program)
    assert "tensorize" in schedule.to_python() and program["sch"].trace == schedule.trace


def test_an_unnamed_instruction_follows_the_target_and_a_named_one_does_not():
    workload = Workload.parse("dense(u8[8,64], const.i8[32,64])")
    trace = default_schedule(workload, "cpu -mcpu=znver4").trace
    assert "pmaddwd" in str(replay(workload, "cpu -mcpu=haswell", trace))
    named = Schedule(workload, "cpu -mcpu=znver4")
    named.anchor.tensorize(named.anchor.loops[2], "vpdpbusd")
    with pytest.raises(ScheduleError, match=r"no instruction 'vpdpbusd'.*\nIt has: .*pmaddwd"):
        replay(workload, "cpu -mcpu=haswell", named.trace)


@pytest.mark.parametrize(
    ("spec", "loop", "message"),
    [
        ("dense(f32[8,8], f32[8,8])", 2, "does not sum products of two 8-bit reads"),
        ("dense(u8[8,8], i8[8,8])", 0, "must come from one reduction axis"),
        ("conv1d(u8[1,4,9], i8[4,4,3])", 4, "must move along it by one element, in groups of 2"),
    ],
)
def test_refusals_name_the_cause(spec, loop, message):
    stage = Schedule(Workload.parse(spec), "cpu -mcpu=haswell").anchor
    with pytest.raises(ScheduleError, match=message):
        stage.tensorize(stage.loops[loop])
