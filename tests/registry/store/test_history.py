"""Who changed what; tags, reverts, renaming and deleting; and what production wants."""

import io
import itertools
import random
import sqlite3
import warnings

import pytest

import tuner
from registry import Registry, Task, dispatch, resolve
from registry.errors import ArgumentError, RegistryError
from registry.exchange import export_records, import_records
from registry.store import Trial
from tests.registry.store.support import AVX2, dense, sql, tiled


def run(db, *times, workload=None, note=None):
    """Each time is that of another schedule, unless it is a pair of a factor and a time."""
    id = db.start_run(AVX2, compiler="1", note=note)
    pairs = (x if isinstance(x, tuple) else (n, x) for n, x in enumerate(times, 2))
    return id, db.commit_trials(id, [Trial(tiled(n, workload), time) for n, time in pairs])


def served(db):
    return sorted((x.workload_name, x.id, x.pinned) for x in db.find(top=1))


def test_every_change_has_its_author_and_its_note(db, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_USER", "builder")
    id, (first, second) = run(db, 2.0, 1.0, note="nightly")
    db.pin(first, note="steadier")
    db.unpin(first, note="no longer")
    db.commit_manual(dense(8), lambda task, sch: True, AVX2, note="by hand")
    db.demote(second, status="wrong", error="off by one")
    db.tag("v1", note="release")
    db.revert(id[:8], note="busy")
    assert [(x.kind, x.note) for x in reversed(db.log())] == [
        *[("run", "nightly"), ("pin", "steadier"), ("unpin", "no longer"), ("commit", "by hand")],
        *[("pin", "by hand"), ("demote", "off by one"), ("tag", "release"), ("revert", "busy")],
    ]
    assert {x.user for x in db.log()} == {"builder"} and all(x.host for x in db.log())


def test_a_revert_undoes_a_runs_trials_retimings_and_demotions(db, location):
    _, (slow, good) = run(db, 2.0, 1.0)
    db.pin(slow)
    bad, (lucky,) = run(db, (9, 0.01))
    db.retime(good, seconds=5.0, run=bad)
    db.demote(slow, status="wrong", error="noise", run=bad)
    later = db.retime(lucky, seconds=0.02, run=run(db)[0])
    for _ in range(2):
        db.revert(bad)
        db.revert(bad)
        assert db.records(dense(), AVX2) == [slow, good] and db.pinned(dense(), AVX2) == slow
        assert sql(location, "SELECT id FROM best_records") == [(slow.id,)]
        assert db.trial_count(dense(), AVX2, "1") == 2 and db.check() == []
        with pytest.raises(RegistryError, match="was reverted"):
            db.pin(lucky)
        db.revert(bad, undo=True)
        assert db.best(dense(), AVX2) == later and db.check() == []


def test_a_commit_is_reverted_by_its_record_and_the_pin_before_it_returns(db):
    db.pin(old := db.commit(tiled(2), seconds=1.0))
    (new,) = db.commit_manual(dense(), lambda task, sch: True, AVX2)
    commit = db.revert(new)
    assert db.pinned(dense(), AVX2) == old
    db.revert(commit.id, undo=True)
    assert db.pinned(dense(), AVX2) == new


def test_a_tag_serves_the_same_records_whatever_happens(db):
    id, (_, best) = run(db, 2.0, 1.0)
    _, (pinned, _) = run(db, 2.0, 1.0, workload=dense(8))
    db.pin(pinned)
    db.tag("v1")
    then = served(db)
    assert db.diff("v1") == []
    with Registry(":memory:") as other:
        run(other, (7, 0.5))
        changes = (
            lambda: db.retime(best, seconds=3.0),
            lambda: db.unpin(pinned),
            lambda: import_records(db, other),
            lambda: db.revert(id),
            lambda: db.delete(dense(8)),
            lambda: db.prune(1),
        )
        for change in changes:
            change()
            assert served(db.at("v1")) == then
    with dispatch(db.at("v1")):
        assert resolve(dense(), AVX2).record == best
        assert resolve(dense(8), AVX2).kind == "manual"
    assert {(x.before, x.after and x.after.seconds) for x in db.diff("v1")} == {
        (best, 0.5),
        (pinned, None),
    }
    with pytest.raises(RegistryError, match="at v1 is read-only: a tag never changes"):
        db.at("v1").commit(tiled(2), seconds=1)
    db.untag("v1")
    assert db.prune(1).removed == 3


def test_mistakes_are_named(db):
    run(db, 1.0)
    db.tag("v1")
    with Registry(":memory:") as other:
        other.tag("v1")
        import_records(other, db)
        for error, words, call in (
            (RegistryError, "the tag v1 exists", lambda: db.tag("v1")),
            (ArgumentError, "a tag's name", lambda: db.tag("v 1")),
            (RegistryError, "no tag 'v2'. Its latest are: v1", lambda: db.at("v2")),
            (RegistryError, "several tags named v1", lambda: other.at("v1")),
            (RegistryError, "no run, commit or deletion", lambda: db.revert("0" * 32)),
            (ArgumentError, "the id of a run", lambda: db.revert(None)),
            (RegistryError, "no stored workload", lambda: db.delete(dense(3))),
            (ArgumentError, "a note is text", lambda: db.tag("v3", note=3)),
        ):
            with pytest.raises(error, match=words):
                call()
        assert served(other.at(db.tags()[0].id[:8])) == served(db)


def test_a_deleted_workload_stays_away_until_it_is_tuned_again(db, tmp_path):
    _, (record,) = run(db, 1.0)
    db.pin(record)
    export_records(db, tmp_path / "old.jsonl")
    event = db.delete(dense())
    db.revert(event.id)
    assert db.pinned(dense(), AVX2) == record
    db.delete(dense())
    db.prune(1)
    import_records(db, tmp_path / "old.jsonl")
    assert (served(db), db.workloads()) == ([], [])
    _, (fresh,) = run(db, 3.0)
    assert db.best(dense(), AVX2) == fresh


def test_history_merges_in_any_order(tmp_path):
    files = []

    def export(db, **filters):
        files.append(tmp_path / f"{len(files)}.jsonl")
        export_records(db, files[-1], **filters)

    with Registry(":memory:") as db:
        _, (slow, good) = run(db, 2.0, 1.0, note="first")
        db.pin(run(db, 4.0, 3.0, workload=dense(8))[1][0])
        run(db, 1.0, workload=dense(9))
        db.tag("v1")
        then = served(db)
        export(db)
        bad, _ = run(db, (9, 0.01))
        db.retime(good, seconds=7.0, run=bad)
        committed = db.commit(tiled(11), seconds=0.001)
        db.rename(dense(), "first name")
        export(db)
        for undo in (False, True, False):
            db.revert(bad, undo=undo)
        db.revert(committed)
        db.rename(dense(), "ffn")
        export(db, workload=dense())
        db.delete(dense(9))
        db.prune(1)
        export(db)
        for order in random.Random(0).sample(list(itertools.permutations(files)), 8):
            with Registry(":memory:") as merged:
                assert not any(import_records(merged, file).problems for file in order)
                assert (served(merged), merged.log()) == (served(db), db.log())
                assert sorted(x[1:] for x in served(merged.at("v1"))) == sorted(x[1:] for x in then)
        with Registry(":memory:") as part:
            import_records(part, files[2])
            assert served(part) == [("ffn", good.id, False)] and part.tags() == []
    assert slow.id in files[0].read_text()


def test_an_export_that_is_cut_inside_its_history_says_so(tmp_path):
    with Registry(":memory:") as db:
        for n in range(30):
            db.tag(f"v{n}", note="n" * 4000)
        export_records(db, path := tmp_path / "all.jsonl")
        assert import_records(":memory:", path).problems == []
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
        (problem,) = import_records(db, path).problems
    assert "before its end" in problem.message


def test_a_repeated_answer_follows_every_change(db, location):
    first = db.commit(tiled(2), seconds=2.0)
    with Registry(location) as other, dispatch(db), dispatch(location):

        def record():
            answers = [resolve(dense(), AVX2) for _ in range(2)]
            answers[0].schedule.anchor.unroll(answers[0].schedule.anchor.loops[1])
            assert answers[0].schedule.trace != answers[1].schedule.trace
            return answers[1].record

        assert record() == first
        for writer in (other, db):
            faster = writer.commit(tiled(4), seconds=1.0)
            assert record() == faster
            writer.pin(first)
            assert record() == first
            writer.unpin(first)
            writer.revert(faster)
            assert record() == first


def test_misses_and_shared_answers_are_wanted_by_weight(db):
    db.commit(tiled(2), seconds=1.0)
    with dispatch(db, on_miss=db.want):
        for workload in (dense(), dense(65), "exp(f32[9])", dense(65)):
            resolve(workload, AVX2)
    with dispatch(db) as block:
        resolve(Task("exp(f32[9])", AVX2, weight=5))
    db.want(block)
    assert [(x.workload.inputs[0].shape[0], x.weight) for x in db.wanted()] == [(9, 6), (65, 2)]
    assert db.workloads() == [dense()]
    db.commit(tiled(2, dense(65)), seconds=1.0)
    assert len(db.wanted()) == 1
    export_records(db, io.StringIO())


def test_a_dynamic_kernels_real_sizes_are_wanted(tmp_path):
    import numpy as np

    with Registry(tmp_path / "a.db") as db:
        for sizes, wanted in (((3, 50), [3, 50]), ((3, 50, 7), [7])):
            with dispatch(db, on_miss=db.want):
                kernel = tuner.compile("exp(f32[n,8])")
            for n in sizes:
                kernel(np.zeros((n, 8), "float32"))
            assert sorted(task.workload.point["n"] for task in db.wanted()) == wanted
            tuner.tune(db.wanted(), db, trials=1)


def test_wanting_never_fails_the_caller(tmp_path, monkeypatch):
    monkeypatch.setattr("registry.store.wants.PATIENCE_SECONDS", 0.01)
    with Registry(path := tmp_path / "a.db") as db, Registry(path, readonly=True) as reader:
        locker = sqlite3.connect(path, isolation_level=None)
        locker.execute("BEGIN IMMEDIATE")
        for each in (db, reader):
            with dispatch(each, on_miss=each.want), warnings.catch_warnings(action="error"):
                assert resolve(dense(), AVX2).kind == "default"
                assert each.wanted() == []
        locker.close()
        assert len(db.wanted()) == 1
