"""A summary's counts match what the loop nest does, worked out by hand."""

import pytest

from registry import Schedule, Target, Workload
from registry.analysis.summarize import summarize
from registry.errors import WorkloadError

TARGET = Target.parse("cpu -mcpu=icelake-server -threads=4")


def tiled(spec, rows=6, columns=64):
    sch = Schedule(spec, TARGET)
    c = sch.anchor
    i, j, k = c.loops
    io, ii = c.split(i, rows)
    jo, ji = c.split(j, columns)
    c.reorder(jo, io, k, ii, ji)
    c.parallel(jo)
    c.unroll(ii)
    c.vectorize(ji)
    return sch


def by_name(stage):
    return {access.name: access for access in stage.accesses}


def test_tails_are_tiles_of_their_own():
    (stage,) = summarize(tiled("dense(f32[20,32], const.f32[84,32])").plan, TARGET)
    # 20 rows are 3 × 6 + 2, and 84 columns are 4 vectors + 2 vectors, the last of 4 lanes.
    found = sorted((tile.vectors, round(tile.steps)) for tile in stage.tiles)
    assert found == [(4, 32), (8, 32), (12, 96), (24, 96)]
    assert stage.lane_use == pytest.approx(84 / 96)
    assert (stage.accumulators, stage.registers, stage.chain, stage.tile_bytes) == (24, 29, 32, 0)
    assert stage.parallelism == (1, 2, pytest.approx(84 / 64))


def test_a_short_last_block_of_tiles_is_left_out_once():
    sch = tiled("dense(f32[40,32], const.f32[64,32])")
    sch.anchor.split(sch.anchor.loops[1], 5)
    (stage,) = summarize(sch.plan, TARGET)
    # 40 rows are 6 × 6 + 4, however many tiles a block has.
    assert sorted((x.vectors, round(x.steps)) for x in stage.tiles) == [(16, 32), (24, 192)]


def test_packing_makes_a_strided_read_contiguous_and_is_free_for_a_constant():
    sch = tiled("dense(f32[12,32], const.f32[128,32])")
    plain = by_name(summarize(sch.plan, TARGET)[0])
    assert (plain["x0"].stride, plain["x1"].stride) == (0, 32)
    assert plain["x0"].walk.elements == (384, 384, 192, 6, 1, 1)
    assert plain["x0"].walk.bytes[3] == 6 * 64

    sch.anchor.pack(sch.anchor.operands[1])
    (stage,) = summarize(sch.plan, TARGET)
    weights = by_name(stage)["x1"]
    assert (weights.stride, weights.packed, stage.packs[0].constant) == (1, True, True)


def test_an_attached_stage_counts_what_it_recomputes():
    sch = Schedule("conv1d(f32[1,2,32], const.f32[4,2,3], padding=1)", TARGET)
    pad, conv = sch.stages
    outer, _ = conv.split(conv.loops[2], 8)
    conv.parallel(conv.loops[1])
    pad.compute_at(outer)
    padding, convolution = summarize(sch.plan, TARGET)
    assert (padding.runs, padding.points) == (4 * 4, 4 * 4 * 2 * 10)
    assert padding.parallelism == convolution.parallelism == (1, 4, 4.0)
    assert by_name(convolution)[pad.name].local


def test_a_stage_of_constants_is_marked_and_a_dynamic_plan_is_refused():
    stages = summarize(Schedule("f32[8] + exp(const.f32[8])", TARGET).plan, TARGET)
    assert [(s.constant, s.body.transcendentals) for s in stages] == [(True, 1), (False, 0)]
    with pytest.raises(WorkloadError, match="bind"):
        summarize(Schedule(Workload.parse("relu(f32[n])"), TARGET).plan, TARGET)


@pytest.mark.parametrize("spec", ["dense(f32[0,8], f32[4,8])", "dense(f32[4,0], f32[4,0])"])
def test_an_empty_workload_does_no_work(spec):
    (stage,) = summarize(tiled(spec).plan, TARGET)
    assert stage.points == stage.vectors == 0
