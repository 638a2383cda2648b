"""What the GPU rules offer, and that every offer fits the device."""

import math
import random

import pytest

from registry import Schedule, Target, Task, Workload, ops, te
from registry.rules import RULES, apply_manual, default_schedule, derive, mutate, sample
from registry.schedule.launch import geometry, roots, shared_bytes

TARGET = Target.parse("cuda -arch=sm_90")
MATMUL = "matmul(f32[1024,1024], f32[1024,1024])"
CONVOLUTION = "conv2d(f32[1,64,56,56], const.f32[64,64,3,3], padding=1)"


def default(spec):
    return default_schedule(Workload.parse(spec), TARGET)


def launches(schedule):
    return [geometry(schedule.plan, root) for root in roots(schedule.plan)]


def two_products(n=256):
    a, b, c = (te.placeholder((n, n), "float32", name=name) for name in "ABC")
    k, r = te.reduce_axis(n, name="k"), te.reduce_axis(n, name="k")
    d = te.compute((n, n), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="D")
    e = te.compute((n, n), lambda i, j: te.sum(a[i, r] * c[r, j], axis=r), name="E")
    return Workload([a, b, c], [d, e])


def test_each_consumer_gets_its_own_copy_and_the_printed_program_rebuilds_them():
    workload, rng = two_products(), random.Random(0)
    for schedule in (
        default_schedule(workload, TARGET),
        *(sample(workload, TARGET, rng) for _ in range(8)),
    ):
        names = [stage.name for stage in schedule.stages]
        assert names == ["A_for_D", "B_for_D", "D", "A_for_E", "C_for_E", "E"]
        assert [len(launch.stages) for launch in launches(schedule)] == [3, 3]
        assert [step["op"] for step in schedule.trace].count("cache_write") == 2

        program = {}
        exec(schedule.to_python(), program)
        assert program["sch"].trace == schedule.trace
        assert str(program["sch"]) == str(schedule)


@pytest.mark.parametrize(
    ("spec", "offered"),
    [
        (MATMUL, False),
        ("sum(f32[64,4096], axis=1)", True),
        ("sum(f32[4096,33], axis=1)", True),
        ("sum(f32[4096,32], axis=1)", False),
        ("matmul(f32[32,2048], f32[2048,32])", True),
        ("matmul(f32[32,2048], f32[2048,33])", False),
        ("matmul(f32[16,256], f32[256,16])", False),
    ],
)
def test_where_cross_thread_reduction_is_offered(spec, offered):
    workload = Workload.parse(spec)
    whole = {"s0.split_reduction": False}
    choices = derive(workload, TARGET, whole).choices
    assert set(choices.get("s0.cross_thread", ())) == ({True, False} if offered else set())
    asked = derive(workload, TARGET, whole | {"s0.cross_thread": True})
    marks = [loop.mark for loop in asked.anchor.loops if loop.kind == "reduce"]
    assert ("threadIdx.x" in marks) == offered


def test_no_sample_of_a_large_matmul_reduces_across_threads():
    workload, rng = Workload.parse(MATMUL), random.Random(1)
    for schedule in (sample(workload, TARGET, rng) for _ in range(30)):
        bound = [x for stage in schedule.stages for x in stage.loops if x.mark == "threadIdx.x"]
        assert [loop.kind for loop in bound] == ["spatial"]


@pytest.mark.parametrize(
    ("size", "legal"), [(100_000, {32, 64, 128, 256, 512, 1024}), (300, {32, 64, 128, 256})]
)
def test_the_mutator_reaches_every_other_block_size(size, legal):
    workload, rng = Workload.parse(f"exp(f32[{size}])"), random.Random(2)
    for current in legal:
        parent = derive(workload, TARGET, {"s0.block_size": current})
        assert launches(parent)[0].threads == current
        children = [mutate(parent, rng) for _ in range(120)]
        assert all(child.decisions != parent.decisions for child in children)
        assert {launches(child)[0].threads for child in children} - {current} == legal - {current}


def test_a_stage_smaller_than_a_warp_has_no_choice():
    schedule = default("exp(f32[3,5])")
    assert (launches(schedule)[0].threads, schedule.choices) == (15, {})


def test_a_large_stage_can_stride_over_a_fixed_grid():
    decisions = {"s0.grid_stride": True, "s0.blocks": 256}
    (launch,) = launches(derive(Workload.parse("exp(f32[4096,4096])"), TARGET, decisions))
    assert launch.grid == (256, 1, 1)


def test_winograds_transforms_are_unrolled_and_bound_with_a_sampled_block_size():
    workload = Workload.parse(CONVOLUTION)
    (name,) = (n for n in default_schedule(workload, TARGET).choices if n.endswith("winograd"))
    schedule = derive(workload, TARGET, {name: "tile 4"})
    for stage in (schedule.stage("conv2d_winograd_tiles"), schedule.stage("conv2d")):
        marks = [loop.mark for loop in stage.loops]
        assert marks == ["blockIdx.x", "threadIdx.x", "unroll", "unroll"]
        assert len(schedule.choices[f"{stage.handle}.block_size"]) == 6


@pytest.mark.parametrize(
    ("spec", "count"),
    [
        ("softmax(f32[1536,128])", 1),
        ("layer_norm(f32[4,128,768], const.f32[768], const.f32[768])", 1),
        (f"relu({CONVOLUTION} + const.f32[64,1,1])", 1),
        ("gelu(dense(f32[128,768], const.f32[3072,768]) + const.f32[3072])", 1),
        ("sum(f32[2048,2048])", 2),
    ],
)
def test_how_many_launches_the_default_takes(spec, count):
    assert len(launches(default(spec))) == count


@pytest.mark.parametrize("arch", ["sm_90", "sm_75", "sm_61"])
@pytest.mark.parametrize(
    "spec",
    [
        "matmul(f64[3,4096,4096], f64[4096,4096])",
        "conv2d(f32[8,256,224,224], f32[256,64,7,7], stride=3, dilation=2, groups=4)",
        "softmax(f32[2,3000000])",
        "transpose(f32[70000,300,70], (2,1,0))",
    ],
)
def test_every_sample_is_bound_and_fits_the_device(spec, arch):
    workload, target, rng = Workload.parse(spec), Target("cuda", arch), random.Random(3)
    for schedule in (sample(workload, target, rng) for _ in range(10)):
        for launch in launches(schedule):
            assert launch.threads <= 1024
            assert shared_bytes(schedule.plan, launch) <= target.limits.shared_bytes
            if math.prod(launch.stages[0].tensor.shape) > 1:
                assert launch.threads * math.prod(launch.grid) > 1


def test_a_window_and_its_padding_are_fetched_once():
    schedule = default(CONVOLUTION)
    assert [step["op"] for step in schedule.trace].count("cache_read") == 2


def test_a_tensor_that_is_read_twice_is_packed_twice():
    x = te.placeholder((512, 512), "float32", name="x")
    schedule = default_schedule(Workload([x], [ops.dense(x, x)]), TARGET)
    assert [step["op"] for step in schedule.trace].count("pack") == 2


@pytest.mark.parametrize("copy_at", [None, 0, 2])
def test_a_stage_that_was_scheduled_but_not_bound_is_bound(copy_at):
    def by_hand(task, sch):
        c = sch.anchor
        c.unroll(c.split(c.loops[2], 4)[1])
        if copy_at is not None:
            c.cache_read(c.operands[0], c.loops[copy_at])
        return True

    (launch,) = launches(apply_manual(by_hand, Task(MATMUL, TARGET)))
    assert launch.threads >= 32
    assert launch.grid[0] > 1


def test_a_rule_of_ones_own_goes_before_the_gpus():
    def own(stage, choose):
        stage.bind(stage.loops[0], "blockIdx.y")

    schedule = derive(Workload.parse("softmax(f32[9,8]) + f32[8]"), TARGET, {}, (own, *RULES))
    assert {launch.grid for launch in launches(schedule)} == {(1, 9, 1)}
    assert derive(Workload.parse(MATMUL), TARGET, {}, RULES).trace == default(MATMUL).trace


def test_a_common_rule_that_is_left_out_of_the_cpus_list_stays_out():
    workload = Workload.parse("conv2d(f32[1,16,14,14], const.f32[16,16,3,3], padding=1)")
    decisions = {f"{Schedule(workload, TARGET).anchor.handle}.winograd": "tile 2"}
    assert not derive(workload, TARGET, decisions, RULES).is_strict
    without = [rule for rule in RULES if rule.__name__ != "winograd"]
    assert (
        derive(workload, TARGET, decisions, without).trace
        == default_schedule(workload, TARGET).trace
    )
