"""What happens on a miss, and what it says."""

import pytest

from registry import Schedule, Task, dispatch, resolve
from registry.dispatch import MissWarning
from registry.errors import ArgumentError, DispatchError, ScheduleError
from registry.rules import default_schedule
from registry.workload.files import read_workloads
from tests.registry.dispatch.support import AVX2, AVX512, dense, factors, tiled


@pytest.mark.parametrize(
    ("asked", "target", "difference"),
    [
        (dense(7, "tanh({})"), AVX512, "its input x0 is f32[48,256], not f32[7,256]"),
        (dense(), AVX512, "it also computes tanh"),
        (dense(48, "exp(tanh({}))"), AVX512, "it does not compute exp"),
        (dense(48, "tanh({})", "f64"), AVX512, "its input x0 is f32[48,256], not f64[48,256]"),
        ("tanh(dense(f32[48,256], f32[512,256]))", AVX512, "const.f32[512,256], not f32[512,256]"),
        (dense(48, "tanh({})"), AVX2, "icelake-server (avx512), not haswell (avx2)"),
        (dense(48, "tanh({})"), "cpu -mcpu=icelake-server -threads=5", "thread count is 2, not 5"),
        (dense(48, "tanh({})"), "cuda -arch=sm_90", "its target is cpu, not cuda"),
        ("softmax(f32[4,4])", AVX512, "its input count is 2, not 1"),
    ],
)
def test_a_miss_names_the_nearest_record_and_how_it_differs(db, asked, target, difference):
    db.commit(tiled(dense(4000, "tanh({})")), seconds=1e-6)
    near = db.commit(tiled(dense(48, "tanh({})", name="pooler")), seconds=1.0)
    with dispatch(db, share=False):
        miss = resolve(asked, target)
    db.close()
    assert (miss.kind, miss.record) == ("default", None)
    assert difference in miss.explain()
    if "softmax" not in miss.task.name:
        assert miss.nearest == near
        assert near.id[:8] in miss.explain()
        assert "pooler" in miss.explain()


def test_a_miss_in_an_empty_registry_or_outside_any_block_says_so(db):
    assert "No dispatch block" in resolve(dense()).explain()
    with dispatch(db):
        assert "no other record" in resolve(dense()).explain()


def test_a_miss_can_warn_or_raise_and_is_listed_either_way(db):
    db.commit(tiled(dense()), seconds=1.0)
    wanted = Task(dense(dtype="f64", name="wide"), AVX512)
    with dispatch(db, on_miss="warn"), pytest.warns(MissWarning, match="f64") as caught:
        assert resolve(wanted).kind == "default"
        assert resolve(dense(50), AVX512).kind == "shared"
    assert [warning.filename for warning in caught] == [__file__]
    block = dispatch(db, on_miss="error")
    with block, pytest.raises(DispatchError, match=r"(?s)'wide'.*nearest"):
        resolve(wanted)
    assert block.misses == [wanted]


def test_a_handler_may_answer_decline_or_resolve_the_same_task():
    def handler(task):
        assert resolve(task).kind == "default"
        return tiled(task.workload, 3) if task.name == "mine" else None

    with dispatch(on_miss=handler) as block:
        mine, theirs = resolve(dense(name="mine"), AVX2), resolve(dense(50), AVX2)
    assert (mine.kind, factors(mine.schedule), mine.schedule.target) == ("manual", [3, 64], AVX2)
    assert theirs.schedule.trace == default_schedule(dense(50), AVX2).trace
    assert block.resolutions == [mine, theirs]
    assert len(block.misses) == 2


def test_a_handler_that_stores_its_answer_is_called_once(db):
    def handler(task):
        return db.commit(tiled(task.workload), seconds=1.0).schedule

    with dispatch(db, on_miss=handler):
        first, second = resolve(dense(), AVX512), resolve(dense(), AVX512)
    assert [(r.kind, r.missed) for r in (first, second)] == [("exact", True), ("exact", False)]
    assert db.records() == [first.record]


def test_a_handler_must_return_a_schedule_of_the_task():
    with dispatch(on_miss=lambda task: True), pytest.raises(ArgumentError, match="on_miss"):
        resolve(dense())
    block = dispatch(on_miss=lambda task: Schedule(dense(7)))
    with block, pytest.raises(ScheduleError, match="not the same workload"):
        resolve(dense())


def test_what_is_untuned_is_listed_once_and_written_as_a_workload_file(db, tmp_path):
    db.commit(tiled(dense()), seconds=1.0)
    missed = Task("relu(f32[8])", AVX512, name="activation")
    with dispatch(db) as block:
        for workload in (dense(), dense(50), missed, dense(50), missed):
            resolve(workload, AVX512)
        resolve(missed, AVX2)
    assert [task.target for task in block.misses] == [AVX512, AVX2]
    assert block.shared == [Task(dense(50), AVX512)]
    assert block.untuned == [*block.shared, *block.misses]
    block.write_untuned(tmp_path / "untuned.txt")
    written = read_workloads(tmp_path / "untuned.txt")
    assert written == [dense(50), missed.workload]
    assert written[1].name == "activation"
