"""Manual GPU schedules: what `bind` refuses, and the limits of the device."""

import pytest

from registry import Schedule, ScheduleError, Task, Workload
from registry.rules import complete
from registry.schedule import replay
from tests.tuner.backends.cuda.proof import TARGET
from tuner.search.fingerprint import fingerprint
from tuner.search.learning.features import features
from tuner.search.space import Space

MATMUL = "matmul(f32[70000,2048], f32[2048,512])"


def _twice(c, i, j, k):
    c.bind(i, "blockIdx.x")
    c.bind(j, "blockIdx.x")


def _too_many_threads(c, i, j, k):
    c.bind(j, "threadIdx.x")
    c.bind(c.split(i, 4)[1], "threadIdx.y")


def _blocks_inside(c, i, j, k):
    copy = c.cache_read(c.operands[0], i)
    copy.bind(copy.loops[1], "blockIdx.x")


def _copy_with_no_block(c, i, j, k):
    c.reorder(j, i)
    c.bind(j, "threadIdx.x")
    c.cache_read(c.operands[0], j)


def _too_much_shared_memory(c, i, j, k):
    c.bind(i, "blockIdx.x")
    c.cache_read(c.operands[1], i)


def _too_many_registers(c, i, j, k):
    block, thread, tile = c.split(i, 1024, 128)
    c.reorder(block, j, thread, k, tile)
    c.bind(thread, "threadIdx.x")
    c.unroll(tile)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (lambda c, i, j, k: c.bind(i, "vthread"), "not an axis of a launch"),
        (lambda c, i, j, k: c.bind(i, ["blockIdx.x"]), "not an axis of a launch"),
        (lambda c, i, j, k: c.bind(k, "blockIdx.x"), "it is a reduction loop"),
        (lambda c, i, j, k: c.bind(i, "threadIdx.x"), "70,000 values of threadIdx.x"),
        (lambda c, i, j, k: c.bind(i, "blockIdx.y"), "the limit is 65,535"),
        (lambda c, i, j, k: c.parallel(i), "a GPU has blocks and threads"),
        (lambda c, i, j, k: c.pack(c.operands[0]), "Name the loop"),
        (_twice, "has blockIdx.x already"),
        (_too_many_threads, "2,048 threads a block"),
        (_blocks_inside, "Bind it to threads only"),
        (_copy_with_no_block, "by a whole block"),
        (_too_much_shared_memory, "4,194,304 bytes of shared memory"),
        (_too_many_registers, "128 registers a thread for accumulators, and the limit is 119"),
    ],
)
def test_refusals_name_the_cause(steps, message):
    schedule = Schedule(MATMUL, TARGET)
    with pytest.raises(ScheduleError, match=message):
        steps(schedule.anchor, *schedule.anchor.loops)
        complete(schedule)
    assert str(replay(schedule.workload, TARGET, schedule.trace)) == str(schedule)


def test_a_cpu_has_nothing_to_bind_to():
    c = Schedule(MATMUL, "cpu").anchor
    with pytest.raises(ScheduleError, match="Use parallel"):
        c.bind(c.loops[0], "blockIdx.x")


def test_a_copy_serves_all_threads_whichever_step_comes_first():
    nests = set()
    for bind_first in (True, False):
        schedule = Schedule("matmul(f32[64,64], f32[64,64])", TARGET)
        c = schedule.anchor
        i, j, k = c.loops
        ko, _ = c.split(k, 8)
        c.bind(i, "blockIdx.x")
        if bind_first:
            c.bind(j, "threadIdx.x")
        copy = c.cache_read(c.operands[1], ko)
        c.bind(j, "threadIdx.x")
        assert [loop.extent for loop in copy.loops] == [8, 64]
        nests.add(str(schedule))
    assert len(nests) == 1


def test_a_dynamic_loop_can_have_blocks_but_not_threads():
    stage = Schedule(Workload.parse("exp(f32[n,8])"), TARGET).anchor
    with pytest.raises(ScheduleError, match="not static"):
        stage.bind(stage.loops[0], "threadIdx.x")
    stage.bind(stage.loops[0], "blockIdx.x")
    assert stage.loops[0].mark == "blockIdx.x"


def test_the_search_tells_gpu_schedules_apart():
    space = Space(Task("exp(f32[4096])", TARGET))
    schedules = [space.derive({"s0.block_size": n}).schedule for n in (32, 64, 128)]
    assert len({fingerprint(schedule) for schedule in schedules}) == 3
    assert len({features(schedule)[:20].tobytes() for schedule in schedules}) == 3

    def copied(in_shared_memory):
        schedule = Schedule("exp(f32[1,64])", TARGET)
        c = schedule.anchor
        c.cache_read(c.operands[0], c.loops[0] if in_shared_memory else None)
        return fingerprint(schedule)

    assert copied(True) != copied(False)
