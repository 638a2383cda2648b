"""Which source answers, and with which record."""

import subprocess
import sys

import pytest

from registry import Schedule, Task, Workload, dispatch, resolve, te
from registry.errors import ArgumentError, DispatchError, RegistryError, WorkloadError
from registry.store import DamagedRecordWarning
from tests.registry.dispatch.support import (
    AVX2,
    AVX512,
    ROOT,
    damage,
    dense,
    factors,
    tiled,
    tiling,
)


def test_the_fastest_record_answers_under_the_callers_names(db):
    db.commit(tiled(dense(), 2), seconds=2e-3)
    fast = db.commit(tiled(dense(), 4), seconds=1e-3)
    x = te.placeholder((48, 256), "float32", name="tokens")
    w = te.placeholder((512, 256), "float32", name="weights", constant=True)
    r = te.reduce_axis(256, name="r")
    y = te.compute((48, 512), lambda a, b: te.sum(w[b, r] * x[a, r], axis=r), name="y")
    with dispatch(db):
        answer = resolve(Workload([x, w], [y]), AVX512)
    assert (answer.kind, answer.record, factors(answer.schedule)) == ("exact", fast, [4, 64])
    assert [t.name for t in answer.schedule.workload.inputs] == ["tokens", "weights"]
    assert fast.id[:8] in answer.explain()
    assert "ahead of" in answer.explain()


def test_each_machine_gets_its_own_record_even_after_pruning(db):
    db.commit(Schedule(dense(), "cuda -arch=sm_90"), seconds=1e-5)
    db.commit(tiled(dense(), 6, 64, AVX512), seconds=1e-4)
    own = db.commit(tiled(dense(), 6, 16, AVX2), seconds=3e-4)
    db.prune(1)
    with dispatch(db):
        answer = resolve(dense(), AVX2)
    assert (answer.kind, answer.record, len(db.records())) == ("exact", own, 3)


@pytest.mark.parametrize("trace", ["{", "7", '[{"op": "split"}]', '["rm -rf"]'])
def test_a_damaged_best_record_warns_and_the_next_is_used(db, trace):
    records = [db.commit(tiled(dense(), n), seconds=n * 1e-3) for n in range(1, 7)]
    for record in records[:4]:
        damage(db.path, record, trace)
    with dispatch(db):
        with pytest.warns(DamagedRecordWarning) as caught:
            exact = resolve(dense(), AVX512)
        with pytest.warns(DamagedRecordWarning):
            shared = resolve(dense(50), AVX512)
    assert len(caught) == 4
    assert (exact.kind, exact.record) == ("exact", records[4])
    assert (shared.kind, shared.record) == ("shared", records[4])
    assert f"Skipped record {records[0].id[:8]}" in exact.explain()


def test_when_every_record_is_damaged_the_default_is_used(db):
    (pin,) = db.commit_manual([dense()], tiling(3), AVX512)
    damage(db.path, pin, "{")
    with dispatch(db), pytest.warns(DamagedRecordWarning) as caught:
        assert resolve(dense(), AVX512).kind == "default"
    assert len(caught) == 1


def test_a_pin_beats_any_time_at_any_thread_count_until_it_is_removed(db):
    fast = db.commit(tiled(dense(), 4), seconds=1e-9)
    slow = db.commit(tiled(dense(), 2), seconds=1.0)
    (manual,) = db.commit_manual([dense()], tiling(3), AVX512)
    with dispatch(db):
        for target in (AVX512, "cpu -mcpu=icelake-server -threads=7"):
            answer = resolve(dense(), target)
            assert (answer.kind, answer.record) == ("manual", manual)
            assert answer.schedule.target == answer.task.target
        db.pin(slow)
        assert resolve(dense(), AVX512).record == slow
        db.unpin(dense(), AVX512)
        answer = resolve(dense(), AVX512)
    assert (answer.kind, answer.record) == ("exact", fast)


def test_sources_are_asked_in_order_and_any_exact_answer_beats_sharing(db, other):
    db.commit(tiled(dense(48), 4), seconds=1.0)
    other.commit_manual([dense(48)], tiling(3), AVX512)
    other.commit(tiled(dense(50), 5), seconds=1.0)

    def rows(size, *sources):
        with dispatch(*sources):
            return factors(resolve(dense(size), AVX512).schedule)[0]

    assert [rows(48, db, other), rows(48, other, db), rows(50, db, other)] == [4, 3, 5]
    assert [rows(48, tiling(2), db), rows(48, db, tiling(2)), rows(50, db, tiling(2))] == [2, 4, 2]


def test_a_function_sees_the_task_and_may_decline_after_taking_steps(db):
    def picky(task, sch):
        tiling(3)(task, sch)
        return task.name == "mine"

    db.commit(tiled(dense(), 4), seconds=1.0)
    with dispatch(picky, db):
        mine, theirs = (resolve(Task(dense(), AVX512, name=name)) for name in ("mine", "theirs"))
    assert (mine.kind, mine.record, factors(mine.schedule)) == ("manual", None, [3, 64])
    assert (theirs.kind, factors(theirs.schedule)) == ("exact", [4, 64])
    assert "declined by the function picky" in theirs.explain()


@pytest.mark.parametrize("function", [lambda task, sch: 1 / 0, lambda task, sch: None])
def test_a_failing_function_names_the_task(function):
    with dispatch(function), pytest.raises(DispatchError, match="'ffn'"):
        resolve(dense(name="ffn"))


def test_a_path_is_read_and_never_created_or_written(db, tmp_path):
    with pytest.raises(RegistryError, match="missing"):
        dispatch(tmp_path / "missing.db")
    assert not (tmp_path / "missing.db").exists()

    db.commit(tiled(dense()), seconds=1.0)
    for source in (db.path, str(db.path), f"sqlite:///{db.path}"):
        with dispatch(source):
            kinds = [resolve(w, AVX512).kind for w in (dense(), dense(50), "relu(f32[8])")]
        assert kinds == ["exact", "shared", "default"]
    assert (len(list(db.find())), len(db.workloads())) == (1, 1)


def test_wrong_arguments_are_named(db):
    for sources, options, message in (
        ([[db]], {}, "separate arguments"),
        ([None], {}, "NoneType"),
        ([db], {"on_miss": "raise"}, "'warn'"),
        ([db], {"share": "no"}, "True or False"),
    ):
        with pytest.raises(ArgumentError, match=message):
            dispatch(*sources, **options)
    with pytest.raises(WorkloadError, match="bind"):
        resolve("relu(f32[n])")


@pytest.mark.parametrize("first", ["pass", "import registry.dispatch.sharing"])
def test_dispatch_is_the_function_in_any_import_order_and_loads_no_sql(first):
    script = f"""
import sys
{first}
from registry import dispatch, resolve
from registry.dispatch import Resolution, dispatch as inner
import registry
assert dispatch is inner is registry.dispatch
with dispatch(lambda task, sch: False):
    assert isinstance(resolve("relu(f32[8])", "{AVX2}"), Resolution)
assert not {{"sqlalchemy", "alembic", "lightgbm"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
