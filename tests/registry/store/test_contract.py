"""What a registry promises, on SQLite and on PostgreSQL alike."""

import math
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from registry.errors import ArgumentError, DispatchError, RegistryError, ScheduleError
from registry.schedule import Schedule, Task
from registry.store import DamagedRecordWarning, Registry, Trial, queries
from registry.target import Target
from registry.workload import Workload, ops, te
from tests.registry.store.support import (
    AVX2,
    AVX2_ALONE,
    AVX512,
    CUDA,
    dense,
    fork,
    sql,
    tiled,
    wait,
)


def by_hand(task, sch):
    sch.anchor.split(sch.anchor.loops[0], 5)
    return True


def test_a_record_comes_back_whole_in_another_connection(db, location):
    schedule = tiled(4)
    schedule.decisions["tile"] = 4
    committed = db.commit(schedule, seconds=np.float32(0.5))
    with Registry(location, readonly=True) as reader:
        [record] = reader.records()
    assert record == committed == pickle.loads(pickle.dumps(record))
    assert (record.seconds, record.score, record.origin, record.status) == (0.5, 0.5, "user", "ok")
    assert (record.workload, record.target) == (dense(), Target.parse(AVX2))
    assert (record.schedule.trace, record.decisions) == (schedule.trace, {"tile": 4})
    assert abs(datetime.now(UTC) - record.created) < timedelta(hours=1)


def test_an_empty_registry_has_nothing(db):
    assert db.best(dense(), AVX2) is None
    assert db.pinned(dense(), AVX2) is None
    assert db.records() == db.workloads() == db.targets() == db.relatives(dense()) == []
    assert db.commit_many([]) == db.check() == []


def test_ranking_follows_the_score_and_ties_go_to_the_first(db):
    run = db.start_run(AVX2, compiler="1")
    trials = [Trial(tiled(2), 1.0, 3.0), Trial(tiled(3), 9.0, 2.0), Trial(tiled(4), 2.0)]
    lucky, first, second = db.commit_trials(run, trials)
    assert db.records(dense(), AVX2) == [first, second, lucky]
    assert db.records(dense().hash, AVX2, limit=2) == [first, second]
    assert db.records(dense(), AVX2, limit=0) == []
    assert db.best(Task(dense(), AVX2)) == db.best(dense().spec, AVX2) == first


def test_targets_are_never_ranked_together_and_pruning_keeps_each(db):
    times = {CUDA: 1e-5, AVX512: 1e-4, AVX2: 3e-4}
    stored = {t: db.commit(Schedule(dense(), t), seconds=s) for t, s in times.items()}
    assert db.prune(1) == (0, 3)
    assert {target: db.best(dense(), target) for target in times} == stored
    assert db.best(dense(), AVX2_ALONE) is None
    assert db.records(target=AVX512) == [stored[AVX512]]
    assert len(db.records(dense())) == 3
    assert set(map(str, db.targets())) == set(times)


def test_an_equal_workload_under_other_names_shares_the_stored_definition(db, location):
    a = te.placeholder((64, 32), "float32", name="A")
    w = te.placeholder((16, 32), "float32", name="W", constant=True)
    renamed = Workload([a, w], [ops.dense(a, w)], name="renamed")
    db.commit(tiled(2, dense(name="first")), seconds=2)
    record = db.commit(tiled(4, renamed), seconds=1)
    assert db.best(renamed, AVX2) == record
    assert record.workload.name == record.workload_name == "first"
    assert sql(location, "SELECT name FROM workloads") == [("first",)]


def test_false_times_are_refused_and_nothing_of_the_batch_is_stored(db):
    for seconds in (0, -1, math.nan, math.inf, 1e10, None, True, "1", 10**400):
        with pytest.raises(ArgumentError, match="measured time"):
            db.commit_many([(tiled(2), 1.0), (tiled(4), seconds)])
    with pytest.raises(ArgumentError, match="pairs"):
        db.commit_many([tiled(2)])
    with pytest.raises(ArgumentError, match="expected a Schedule"):
        db.commit(dense(), seconds=1)
    assert list(db.find()) == []


def test_the_schema_refuses_false_times_from_any_client(db, location):
    db.commit(tiled(2), seconds=1)
    for change in ("score = 0", "seconds = 1e10", "seconds = NULL", "status = 'wrong'"):
        with pytest.raises(Exception, match="ck_records_true_times"):
            sql(location, f"UPDATE records SET {change}")


def test_failures_keep_their_cause_and_are_never_served(db):
    run = db.start_run(AVX2, compiler="1", seed=2**70)
    wrong = Trial(tiled(2), 1e-9, status="wrong", error="off by \0 3")
    hung = [Trial(tiled(n), status="timeout", error="10 s") for n in (3, 4)]
    stored = db.commit_trials(run, [wrong, *hung])
    assert db.best(dense(), AVX2) is None
    assert db.records() == db.relatives(dense()) == db.recent(AVX2, "1", 9) == []
    assert db.history(dense(), AVX2) == stored
    assert stored[0].seconds is None
    assert db.failures() == [("timeout", "10 s", 2), ("wrong", "off by \ufffd 3", 1)]
    assert [(r.id, r.seed) for r in db.runs()] == [(run, str(2**70))]
    with pytest.raises(RegistryError, match="cannot be pinned"):
        db.pin(stored[0])
    with pytest.raises(RegistryError, match="start_run"):
        db.commit_trials("0" * 32, hung)


def test_trials_are_counted_once_and_by_compiler(db):
    old, new = db.start_run(AVX2, compiler="1"), db.start_run(AVX2, compiler="2")
    trials = [Trial(tiled(2), 1.0), Trial(tiled(2), 1.1), Trial(tiled(3), status="crash")]
    first, twin, _ = db.commit_trials(old, trials)
    db.commit(tiled(9), seconds=1)
    retimed = db.retime(first, seconds=2, score=2, run=new)
    assert [db.trial_count(dense(), AVX2, compiler) for compiler in "12"] == [2, 0]
    assert db.recent(AVX2, "1", 9) == [twin]
    [later] = db.commit_trials(new, [Trial(tiled(2, dense(7)), 1.0)])
    assert db.recent(AVX2, "2", 9) == [later, retimed]


def test_a_pin_beats_any_time_at_any_thread_count_until_unpinned(db):
    fast, slow = db.commit_many([(tiled(2), 1.0), (tiled(4), 5.0)])
    assert db.pin(slow.id[:10]).pinned
    assert db.best(dense(), AVX2) == db.best(dense(), AVX2_ALONE) == slow
    assert db.pinned(dense(), AVX512) is None
    assert db.records(dense(), AVX2) == [slow, fast]
    alone = db.pin(db.commit(tiled(8, target=AVX2_ALONE), seconds=9))
    assert (db.pinned(dense(), AVX2), db.pinned(dense(), AVX2_ALONE)) == (slow, alone)
    assert db.unpin(fast) == []
    assert db.unpin(alone.id) == [alone]
    assert db.unpin(dense(), AVX2_ALONE) == [slow]
    assert db.best(dense(), AVX2) == fast


def test_a_manual_schedule_is_pinned_without_a_time_and_can_be_measured(db):
    fast = db.commit(tiled(2), seconds=1e-6)
    [manual] = db.commit_manual(
        [dense(), dense(7)], lambda t, s: t.workload == dense() and by_hand(t, s), AVX2
    )
    assert (manual.origin, manual.seconds, manual.pinned) == ("manual", None, True)
    assert db.best(dense(), AVX2) == manual
    timed = db.retime(manual, seconds=3.0)
    assert (timed.origin, timed.pinned, timed.trace) == ("manual", True, manual.trace)
    assert db.records(dense(), AVX2) == [timed, fast]


def test_a_manual_function_that_raises_stores_nothing(db):
    def fails_second(task, sch):
        return 1 / (task.name == "good") > 0

    with pytest.raises(DispatchError, match="broken"):
        db.commit_manual([dense(name="good"), dense(7, "broken")], fails_second, AVX2)
    assert db.workloads() == []


def test_retiming_appends_and_only_the_newest_version_is_live(db):
    first, rival = db.commit_many([(tiled(2), 1.0), (tiled(4), 2.0)])
    second = db.retime(first, seconds=3.0, score=2.5)
    third = db.retime(first, seconds=4.0)  # As from a process that has not seen the second.
    assert db.records(dense(), AVX2) == [rival, third]
    assert (second.original, third.original) == (first.id, first.id)
    assert [r.retired for r in db.find(retired=True)] == [True, False, True, False]
    assert db.pin(first) == third


def test_demoting_unpins_and_reaches_every_record_of_the_trace(db):
    bad, _, good = db.commit_many([(tiled(2), 1.0), (tiled(2), 1.5), (tiled(4), 2.0)])
    db.pin(bad)
    demoted = db.demote(bad, status="wrong", error="NaN")
    assert (demoted.status, demoted.seconds, demoted.pinned) == ("wrong", None, False)
    assert db.records(dense(), AVX2) == [good]
    assert db.check() == []
    with pytest.raises(ArgumentError, match="status"):
        db.demote(good, status="ok", error=None)


def test_damaged_leaders_are_skipped_reported_and_never_cost_the_good_one(db, location):
    damages = ["[", "{}", '[{"op": "__import__"}]', "[" * 5000]
    *bad, good, slow = db.commit_many((tiled(n), n) for n in range(1, len(damages) + 3))
    db.pin(bad[0])
    for record, text in zip(bad, damages, strict=True):
        sql(location, "UPDATE records SET trace = :text WHERE id = :id", text=text, id=record.id)
    with pytest.warns(DamagedRecordWarning) as caught:
        assert db.best(dense(), AVX2) == good
    assert len(caught) == len(db.check()) == len(bad)
    with pytest.raises(ScheduleError):
        db.pin(bad[1].id)
    assert db.prune(1) == (1, len(bad) + 1)
    assert slow.id not in [record.id for record in db.find()]


def test_a_definition_that_does_not_match_its_hash_is_not_served(db, location):
    db.commit(tiled(2), seconds=1)
    sql(location, "UPDATE workloads SET definition = :other", other=dense(7).to_json())
    with pytest.warns(DamagedRecordWarning, match="does not match"):
        assert db.best(dense(), AVX2) is None
    assert "has a hash that does not match" in db.check()[0]


def test_relatives_are_the_sizes_with_a_record_to_serve(db):
    fused = Workload.parse("relu(dense(f32[3,32], const.f32[16,32]))")
    dynamic = Workload.parse("dense(f32[n,32], const.f32[16,32])")
    for workload in (dense(7), dense(7), fused, dynamic, Workload.parse("relu(f32[8,8])")):
        db.commit(tiled(2, workload), seconds=1)
    db.commit_manual(dense(9), by_hand, AVX512)
    assert {(r.workload_hash, str(r.target), r.sizes) for r in db.relatives(dense())} == {
        (dense(7).hash, AVX2, dense(7).sizes),
        (dense(9).hash, AVX512, dense(9).sizes),
    }
    by_anchor = sorted(r.anchor_sizes for r in db.relatives(dense(), by="anchor"))
    assert by_anchor == [(3, 16, 32), (7, 16, 32), (9, 16, 32)]


def test_find_by_each_condition(db, monkeypatch):
    monkeypatch.setattr(queries, "PAGE", 2)
    run = db.start_run(AVX2, compiler="1")
    odd = dense(7, "50%_'; --")
    a, b = db.commit_trials(run, [Trial(tiled(n, dense(name="ffn")), 1 / n) for n in (2, 4)])
    c = db.commit(tiled(2, odd, AVX2_ALONE), seconds=1)
    d = db.commit(tiled(2, Workload.parse("relu(f32[8])", "50 act"), AVX512), seconds=1)

    def find(**filters):
        return list(db.find(**filters))

    assert find() == [a, b, c, d]
    assert find(top=1) == [b, c, d]
    assert find(workload=Task(odd, AVX2)) == []
    assert find(name="FF*") == find(workload=dense().hash[:6]) == find(run=run[:6]) == [a, b]
    assert find(name="50%*") == find(name=odd.name) == find(target=AVX2_ALONE) == [c]
    assert find(family=dense(100)) == find(family=odd.hash[:8]) == [a, b, c]
    assert find(family=odd.family_hash[:8]) == find(target="cpu -mcpu=haswell") == [a, b, c]
    assert find(origin="user") == find(origin="user", top=3) == find(since=c.created) == [c, d]
    assert find(until=a.created) == [a, b]
    assert find(since=a.created.date(), until=d.created.date()) == [a, b, c, d]
    assert find(until=a.created.date() - timedelta(1)) == find(dialect="meta_schedule") == []
    for bad in ({"origin": "x"}, {"run": "%"}, {"since": "today"}, {"top": 0}, {"colour": 1}):
        with pytest.raises(ArgumentError):
            find(**bad)


def test_prune_keeps_the_top_the_pin_and_demotions(db):
    stored = db.commit_many((tiled(n), n) for n in range(1, 7))
    pinned = db.pin(stored[5])
    demoted = db.demote(stored[0], status="wrong", error="NaN")
    other = db.commit_many((tiled(n, dense(7)), n) for n in range(1, 4))
    assert db.prune(2, dry_run=True) == (4, 6)
    assert len(list(db.find(retired=True))) == 10
    assert db.prune(2, workload=dense()) == (3, 4)
    assert list(db.find(retired=True)) == [*stored[1:3], pinned, demoted, *other]
    with pytest.raises(ArgumentError, match="keep"):
        db.prune(0)


def test_a_backup_is_one_whole_file_and_never_overwrites(db, tmp_path):
    run = db.start_run(AVX2, compiler="1")
    first, _ = db.commit_trials(run, [Trial(tiled(2), 1.0), Trial(tiled(4), 2.0)])
    db.pin(db.retime(first, seconds=3.0))
    path = tmp_path / "copies" / "backup.db"
    db.backup(path)
    with Registry(path, readonly=True) as copy:
        assert list(copy.find(retired=True)) == list(db.find(retired=True))
        assert copy.best(dense(), AVX2).pinned
        assert copy.runs() == db.runs()
    assert list(path.parent.iterdir()) == [path]
    assert sql(path, "PRAGMA journal_mode") == [("delete",)]
    with pytest.raises(RegistryError, match="never overwrites"):
        db.backup(path)


def test_a_reader_cannot_write_and_sees_each_new_record(db, location):
    with Registry(location, readonly=True) as reader:
        for seconds in (3, 2, 1):
            assert db.commit(tiled(2), seconds=seconds) == reader.best(dense(), AVX2)
        with pytest.raises(RegistryError, match="read-only"):
            reader.commit(tiled(2), seconds=1)
    with pytest.raises(RegistryError, match="closed"):
        reader.records()


def test_only_a_writer_creates_a_registry(location, tmp_path):
    for options in ({"readonly": True}, {"create": False}):
        with pytest.raises(RegistryError, match="no registry"):
            Registry(location, **options)
    assert list(tmp_path.iterdir()) == []


def _share_among_threads(db):
    def work(n):
        record = db.commit(tiled(2, dense(n % 3 + 1)), seconds=n + 1)
        assert db.best(record.workload, AVX2).seconds <= n + 1
        return db.retime(record, seconds=n + 1).id

    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(work, range(40)))
    assert {record.id for record in db.records()} == ids


def test_threads_share_one_registry(db):
    _share_among_threads(db)


def test_threads_share_a_registry_in_memory():
    _share_among_threads(Registry(":memory:"))


def test_parent_and_children_go_on_after_a_fork(db):
    def commit_ten():
        for n in range(10):
            db.commit(tiled(2), seconds=n + 1)

    commit_ten()
    children = [fork(commit_ten) for _ in range(2)]
    commit_ten()
    assert list(map(wait, children)) == [0, 0]
    assert len(db.records()) == 40
    assert db.check() == []


def test_the_start_of_a_hash_serves_wherever_a_hash_does(db):
    fast, slow = db.commit_many((tiled(n), n) for n in (1, 2))
    start = dense().hash[:8]
    assert db.best(start, AVX2) == fast
    assert db.records(start, AVX2) == db.history(start, AVX2) == [fast, slow]
    db.pin(slow)
    assert db.unpin(start, AVX2) == [slow]
    assert db.best(dense(7).hash[:8], AVX2) is None
    db.commit_many((tiled(1, dense(rows)), 1) for rows in range(1, 18))
    [(shared, _)] = Counter(workload.hash[0] for workload in db.workloads()).most_common(1)
    with pytest.raises(RegistryError, match="several workloads"):
        db.best(shared, AVX2)


def test_what_is_no_workload_is_refused_with_the_way_out():
    with Registry(":memory:") as db:
        with pytest.raises(ArgumentError, match=r"find\(name='ffn'\)"):
            db.best("ffn")
        with pytest.raises(ArgumentError, match="wrap tensors in Workload"):
            db.commit_manual(dense().outputs[0], lambda task, sch: True)
        with pytest.raises(ArgumentError, match="not function"):
            db.commit_manual(lambda task, sch: True, [dense()])
