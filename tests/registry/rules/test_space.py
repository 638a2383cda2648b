"""The space of schedules: what it prefers, what it offers, and how it is walked."""

import math
import os
import random
import re
from pathlib import Path

import pytest

from registry import Schedule, Workload, te
from registry.analysis.view import offsets
from registry.rules import RULES, complete, default_schedule, derive, mutate, sample
from registry.rules.common import memo

TARGET = "cpu -mcpu=x86-64-v4 -threads=4"
GOLDEN = {
    "dense": "gelu(dense(f32[127,509], const.f32[769,509]) + const.f32[769])",
    "convolution": "relu(conv2d(f32[1,64,28,28], const.f32[64,64,3,3], padding=1))",
    "transposed": "conv2d_transpose(f32[2,64,14,14], const.f32[64,64,4,4], stride=2, padding=1)",
    "softmax": "softmax(f32[1536,128])",
    "sum": "sum(f32[1024,1024])",
}


def steps(schedule, op):
    return [step for step in schedule.trace if step["op"] == op]


@pytest.mark.parametrize("name", GOLDEN)
def test_default_loop_nests(name):
    """Set TUNEBOOK_REFRESH_GOLDEN=1 to accept a change."""
    path = Path(__file__).parent / "golden" / f"{name}.txt"
    printed = f"{default_schedule(Workload.parse(GOLDEN[name]), TARGET, strict=True)}\n"
    if os.environ.get("TUNEBOOK_REFRESH_GOLDEN"):
        path.write_text(printed)
    assert printed == path.read_text()


@pytest.mark.parametrize("name", GOLDEN)
def test_decisions_rebuild_a_sample_and_completing_it_adds_nothing(name):
    workload, rng = Workload.parse(GOLDEN[name]), random.Random(0)
    for _ in range(10):
        schedule = sample(workload, TARGET, rng)
        assert derive(workload, TARGET, schedule.decisions).trace == schedule.trace
        assert complete(schedule).trace == schedule.trace


def test_a_seed_reproduces_its_samples_and_a_mutation_changes_a_decision():
    workload = Workload.parse(GOLDEN["dense"])
    first, second = (sample(workload, TARGET, random.Random(3)) for _ in range(2))
    assert first.trace == second.trace
    rng = random.Random(0)
    assert all(mutate(first, rng).decisions != first.decisions for _ in range(20))


def test_a_workload_without_choices_has_no_mutation():
    schedule = default_schedule(Workload.parse("matmul(f32[1,1], f32[1,1])"), TARGET)
    assert mutate(schedule, random.Random(0)) is None


@pytest.mark.parametrize(("cpu", "lanes", "registers"), [("haswell", 8, 16), ("x86-64-v4", 16, 32)])
def test_register_tiles_fit_the_machine(cpu, lanes, registers):
    workload, rng = Workload.parse(GOLDEN["dense"]), random.Random(0)
    for _ in range(40):
        loops = sample(workload, f"cpu -mcpu={cpu} -threads=4", rng).anchor.loops
        held = -(-loops[-1].extent // lanes)
        for loop in loops:
            held *= loop.extent if loop.mark == "unroll" and loop.kind == "spatial" else 1
        assert held < registers


def test_an_invented_computation_is_tiled_like_a_product():
    a = te.placeholder((256, 300), "float32", name="a")
    b = te.placeholder((512, 300), "float32", name="b", constant=True)
    k = te.reduce_axis(300)
    shortest = te.compute((256, 512), lambda i, j: te.min(a[i, k] + b[j, k], axis=k))
    schedule = default_schedule(Workload([a, b], [shortest]), TARGET)
    assert all(steps(schedule, op) for op in ("vectorize", "unroll", "parallel", "pack"))


def test_winograd_is_the_default_for_3x3_filters_unless_its_weights_outweigh_the_gain():
    default = default_schedule(Workload.parse(GOLDEN["convolution"]), TARGET)
    assert [step["name"] for step in steps(default, "rewrite")] == ["winograd"]
    small = Workload.parse("conv2d(f32[1,512,3,3], const.f32[512,512,3,3], padding=1)")
    assert default_schedule(small, TARGET).choices["s1.winograd"][0] == "direct"
    strided = Workload.parse("conv2d(f32[1,64,28,28], const.f32[64,64,3,3], stride=2)")
    assert "s1.winograd" not in default_schedule(strided, TARGET).choices


def test_rfactor_is_offered_only_when_results_are_few():
    assert steps(default_schedule(Workload.parse(GOLDEN["sum"]), TARGET), "rfactor")
    rows = default_schedule(Workload.parse("sum(f32[1024,1024], axis=1)"), TARGET)
    assert not any("rfactor" in name for name in rows.choices)


@pytest.mark.parametrize(
    "spec",
    [
        "conv2d(f32[1,240,28,28], const.f32[60,80,1,1], groups=3)",
        "conv2d(f32[1,28,28,96], const.f32[96,24,3,3], padding=1, groups=4, layout='NHWC')",
        "conv3d(f32[1,144,8,28,28], const.f32[64,144,3,1,1], padding=(1,0,0))",
    ],
)
def test_neither_groups_nor_even_blocks_leave_a_division_in_the_tile(spec):
    schedule = default_schedule(Workload.parse(spec), "cpu -mcpu=haswell -threads=2")
    nest = schedule.plan.nest(schedule.anchor.handle)
    tile = {
        nest.loops[x.handle] for x in schedule.anchor.loops if x.mark in ("unroll", "vectorize")
    }
    indices = (*offsets(schedule.anchor), *nest.guards)
    assert tile and all(index.stride(var) is not None for index in indices for var in tile)


def test_a_product_with_one_row_reads_a_few_long_rows_at_a_time():
    loops = default_schedule(
        Workload.parse("matmul(f32[1,2048], f32[2048,2048])"), TARGET
    ).anchor.loops
    assert [(x.kind, x.extent) for x in loops[-4:-1:2]] == [("reduce", 256), ("reduce", 8)]
    assert loops[-3].extent * loops[-1].extent == 512


def test_a_transpose_is_done_in_blocks():
    loops = default_schedule(Workload.parse("transpose(f32[2048,2048])"), TARGET).anchor.loops
    assert [loop.name[:2] for loop in loops] == ["i0", "i1", "i1", "i0", "i0", "i1"]
    assert loops[3].extent * loops[4].extent == 256


@pytest.mark.parametrize(("side", "packs"), [(64, 2), (62, 1)])
def test_an_image_is_packed_if_its_planes_crowd_into_few_cache_sets(side, packs):
    workload = Workload.parse(f"conv2d(f32[1,256,{side},{side}], const.f32[256,256,1,1], stride=2)")
    assert len(steps(default_schedule(workload, "cpu -mcpu=haswell -threads=2"), "pack")) == packs


@pytest.mark.parametrize(("depth", "crowded"), [(2048, True), (2000, False)])
def test_a_tile_has_few_rows_if_they_share_a_cache_set(depth, crowded):
    workload = Workload.parse(f"dense(f32[700,{depth}], const.f32[8,{depth}])")
    rows = default_schedule(workload, "cpu -mcpu=haswell -threads=2").decisions["s0.rows"]
    assert (rows <= 8) == crowded


@pytest.mark.parametrize("cpu", ["haswell", "x86-64-v4"])
@pytest.mark.parametrize(("taps", "stride"), [(7, 1), (13, 1), (31, 1), (7, 2)])
def test_a_wide_stencil_unrolls_the_taps_that_its_rows_share(cpu, taps, stride):
    spec = (
        f"conv2d(f32[1,64,56,56], const.f32[64,1,{taps},{taps}], "
        f"padding={taps // 2}, stride={stride}, groups=64)"
    )
    printed = str(default_schedule(Workload.parse(spec), f"cpu -mcpu={cpu} -threads=2"))
    assert re.search(rf" for rx in {taps}:\s+unroll for ry in {taps}:\s+unroll for y", printed)


def test_a_stencil_over_long_rows_keeps_its_padded_blocks_in_the_cache():
    x, taps = te.placeholder((12, 400, 256)), (te.reduce_axis(5), te.reduce_axis(5))
    inside = te.compute(
        (16, 404, 256), lambda h, w, c: te.where((h < 12) & (w < 400), x[h, w, c], 0.0), name="pad"
    )
    y = te.compute(x.shape, lambda h, w, c: te.sum(inside[h + taps[0], w + taps[1], c], taps))
    schedule = default_schedule(Workload([x], [y]), TARGET)
    block = schedule.steps.plan.box(next(iter(schedule.steps.plan.flow.stages)))
    assert 4 * math.prod(block.shape) < schedule.target.caches.l2


def test_attention_runs_in_one_parallel_region():
    spec = "matmul(softmax(matmul(f32[12,128,64], f32[12,64,128]) * 0.125), f32[12,128,64])"
    schedule = default_schedule(Workload.parse(spec), TARGET)
    live = [stage for stage in schedule.stages if not stage.inlined]
    assert len(steps(schedule, "compute_at")) == len(live) - 1


def test_a_users_rule_joins_the_space():
    def unroll_rows(stage, choose):
        _, rows = stage.split(stage.loops[0], choose.one_of("mine", (2, 3)))
        stage.unroll(rows)

    workload = Workload.parse("exp(f32[512,512])")
    schedule = derive(workload, TARGET, {"s0.mine": 3}, rules=(unroll_rows, *RULES))
    assert steps(schedule, "split")[0]["factors"] == [3]
    assert schedule.choices["s0.mine"] == (2, 3)
    assert steps(schedule, "parallel")


def test_completing_leaves_a_scheduled_stage_as_it_is():
    schedule = Schedule(Workload.parse("relu(dense(f32[64,64], f32[64,64]))"), TARGET)
    schedule.anchor.parallel(schedule.anchor.loops[0])
    assert [step["op"] for step in complete(schedule).trace] == ["parallel", "inline"]
    assert len(schedule.trace) == 1


@pytest.mark.parametrize("name", GOLDEN)
def test_remembered_rules_give_what_they_give_afresh(name):
    rng = random.Random(1)
    family = [sample(Workload.parse(GOLDEN[name]), TARGET, rng)]
    for _ in range(12):
        family.append(mutate(rng.choice(family), rng))
    for schedule in family:
        memo._outcomes.cache_clear()
        fresh = derive(schedule.workload, TARGET, schedule.decisions)
        assert (fresh.trace, fresh.choices) == (schedule.trace, schedule.choices)


@pytest.mark.parametrize(
    "scale",
    [lambda i, j, k: (0, k), lambda i, j, k: (j, k // 32), lambda i, j, k: (i, 0)],
    ids=["for each term", "for each group of weights", "for each row"],
)
def test_a_product_with_a_third_operand_is_blocked_for_the_caches(scale):
    x = te.placeholder((512, 2048), name="x")
    w = te.placeholder((512, 2048), name="w", constant=True)
    s = te.placeholder((512, 2048), name="s")
    k = te.reduce_axis(2048, name="k")
    y = te.compute((512, 512), lambda i, j: te.sum(x[i, k] * w[j, k] * s[scale(i, j, k)], axis=k))
    decisions = default_schedule(Workload([x, w, s], [y]), TARGET).decisions
    assert {"s0.row_block", "s0.column_block", "s0.depth_block"} <= set(decisions)
