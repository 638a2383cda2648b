"""Each primitive does what it says, and an illegal step names its cause and changes nothing."""

import numpy as np
import pytest

from registry import Schedule, ScheduleError, Task, TunebookError, Workload, te

TARGET = "cpu -mcpu=haswell -threads=4"
DENSE = "relu(dense(f32[20,30], const.f32[70,30]) + const.f32[70])"


def dense():
    sch = Schedule(Workload.parse(DENSE), TARGET)
    return sch, sch.anchor, *sch.anchor.loops


def test_split_rounds_up_and_returns_the_outermost_first():
    _, c, i, j, _ = dense()
    assert [loop.extent for loop in c.split(j, 2, 16)] == [3, 2, 16]
    assert [loop.extent for loop in c.split(i, np.int64(6))] == [4, 6]
    assert [loop.extent for loop in c.loops] == [4, 6, 3, 2, 16, 30]


def test_a_factor_beyond_the_extent_is_clamped():
    _, c, i, _, _ = dense()
    assert [loop.extent for loop in c.split(i, 64)] == [1, 20]


def test_reorder_moves_only_the_named_loops():
    _, c, i, j, k = dense()
    c.reorder(k, i)
    assert c.loops == [k, j, i]


def test_operands_are_in_canonical_order_however_they_were_written():
    a = te.placeholder((4, 5), "float32", name="A")
    w = te.placeholder((6, 5), "float32", name="W", constant=True)
    k = te.reduce_axis(5)
    c = te.compute((4, 6), lambda i, j: te.sum(w[j, k] * a[i, k], axis=k))
    operands = Schedule(Workload([w, a], [c]), TARGET).anchor.operands
    assert [operand.name for operand in operands] == ["A", "W"]


def test_consumers_look_through_inlined_stages():
    sch, c, *_ = dense()
    _, add, relu = sch.stages
    assert c.consumers == [add]
    add.inline()
    assert c.consumers == [relu]
    relu.inline()
    assert c.consumers == []
    assert [stage.inlined for stage in (c, add, relu)] == [False, True, True]
    assert str(sch).count("# ") == 1


def test_a_box_covers_the_window_and_does_not_grow_when_its_consumer_is_tiled():
    sch = Schedule(Workload.parse("conv1d(f32[1,2,100], f32[3,2,5], padding=2)"), TARGET)
    pad, conv = sch.stages
    block, inside = conv.split(conv.loops[2], 16)
    pad.compute_at(block)
    assert [loop.extent for loop in pad.loops] == [1, 2, 20]
    conv.split(inside, 6)
    assert [loop.extent for loop in pad.loops] == [1, 2, 20]


def test_each_consumer_gets_a_cache_read_with_its_own_name():
    sch = Schedule(Workload.parse("dense(f32[8,8], f32[8,8])"), TARGET)
    c = sch.anchor
    copies = [c.cache_read(c.operands[0]), c.cache_read(c.operands[1], c.loops[0])]
    copies.append(c.cache_read(c.operands[0]))
    assert len({copy.name for copy in copies}) == 3
    assert sch.stages == [*copies, c]


def _split_twice(sch, c, i, j, k):
    c.split(i, 2)
    return lambda: c.split(i, 2)


def _split_marked(sch, c, i, j, k):
    c.parallel(i)
    return lambda: c.split(i, 2)


def _bury_vector(sch, c, i, j, k):
    c.vectorize(k)
    return lambda: c.reorder(k, j)


def _mark_twice(sch, c, i, j, k):
    c.unroll(i)
    return lambda: c.parallel(i)


def _unroll_much(sch, c, i, j, k):
    c.unroll(j)
    return lambda: c.unroll(k)


def _inlined(sch, c, i, j, k):
    add = sch.stages[1]
    add.inline()
    return lambda: add.parallel(add.loops[0])


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda s, c, i, j, k: lambda: c.parallel(k), r"'k'.*reduction loop.\nUse rfactor.*i, j"),
        (lambda s, c, i, j, k: lambda: c.vectorize(j), "innermost, but it encloses k"),
        (lambda s, c, i, j, k: lambda: c.split(i, 0), "positive integer"),
        (lambda s, c, i, j, k: lambda: c.split(i, 2.5), "positive integer"),
        (lambda s, c, i, j, k: lambda: c.split(i), "at least one inner factor"),
        (lambda s, c, i, j, k: lambda: c.split("i", 2), "takes one of stage.loops"),
        (lambda s, c, i, j, k: lambda: c.fuse(i, k), "adjacent"),
        (lambda s, c, i, j, k: lambda: c.fuse(j, k), "spatial and reduction"),
        (lambda s, c, i, j, k: lambda: c.reorder(i, i), "named twice"),
        (lambda s, c, i, j, k: lambda: c.rfactor(i), "not a reduction loop"),
        (lambda s, c, i, j, k: lambda: c.inline(), "it is a reduction"),
        (lambda s, c, i, j, k: lambda: c.compute_at(i), "does not read it"),
        (lambda s, c, i, j, k: lambda: c.rewrite("winograd"), "a window of 3 taps"),
        (lambda s, c, i, j, k: lambda: c.rewrite("winograd", tile=3), r"tile in \(2, 4\)"),
        (lambda s, c, i, j, k: lambda: c.rewrite("strassen"), "unknown rewrite 'strassen'"),
        (lambda s, c, i, j, k: lambda: c.unroll(s.stages[1].loops[0]), "belongs to stage 'add'"),
        (lambda s, c, i, j, k: lambda: c.unroll(dense()[2]), "another schedule"),
        (lambda s, c, i, j, k: lambda: c.compute_at(s.stages[2].loops[0]), "'add' reads it outs"),
        (lambda s, c, i, j, k: lambda: s.stage("dnse"), "The stages are: dense, add, relu"),
        (_split_twice, "'i' was split or fused"),
        (_split_marked, "marked parallel"),
        (_bury_vector, "innermost"),
        (_mark_twice, "already marked unroll"),
        (_unroll_much, "2100 copies"),
        (_inlined, "'add' is inlined"),
    ],
)
def test_an_illegal_step_names_its_cause_and_changes_nothing(prepare, message):
    sch, *handles = dense()
    step = prepare(sch, *handles)
    before = sch.trace, str(sch)
    with pytest.raises(ScheduleError, match=message):
        step()
    assert (sch.trace, str(sch)) == before


def test_a_reorder_may_not_take_a_reader_out_of_its_producers_loop():
    sch = Schedule(Workload.parse("dense(exp(f32[8,8]), f32[8,8])"), TARGET)
    exp, c = sch.stages
    i, j, _ = c.loops
    exp.compute_at(i)
    c.pack(c.operands[0], j)
    with pytest.raises(ScheduleError, match="packed outside that loop"):
        c.reorder(j, i)


@pytest.mark.parametrize("weight", [0, -1, float("nan"), "2"])
def test_a_task_needs_a_positive_weight(weight):
    with pytest.raises(TunebookError, match="weight"):
        Task(Workload.parse(DENSE), weight=weight)
