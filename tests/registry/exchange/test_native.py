"""tunebook's own export: a faithful copy, a union when merged, and only ever data."""

import io
import itertools
import json
import math
import random
import warnings

import pytest

from registry.errors import ArgumentError, RegistryError
from registry.exchange import export_records, import_records, importer
from registry.store import DamagedRecordWarning, Registry, Trial
from tests.registry.store.support import AVX2, AVX512, dense, sql, tiled


def populate(db):
    run = db.start_run(AVX2, compiler="1", seed=3)
    trials = [Trial(tiled(n), n, n / 2) for n in (1, 2, 3)]
    first, second, _, _ = db.commit_trials(
        run, [*trials, Trial(tiled(9), None, None, "crash", "é")]
    )
    db.demote(first, status="wrong", error="NaN", run=run)
    db.pin(db.retime(second, seconds=9.0, run=run))
    db.commit_many((tiled(n, dense(7), AVX512), n) for n in (1, 2))
    return db


def state(db):
    return {(record, record.retired, record.pinned) for record in db.find(retired=True)}


def exported(db):
    stream = io.StringIO()
    export_records(db, stream)
    return [json.loads(line) for line in stream.getvalue().splitlines()]


def load(db, values, tmp_path):
    path = tmp_path / "edited.jsonl"
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return import_records(db, path)


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz", "out.db"])
def test_an_export_is_faithful_and_importing_twice_adds_nothing(db, name, tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "BATCH_ROWS", 3)
    source = populate(Registry(":memory:"))
    assert export_records(source, tmp_path / name) == 8
    for added in (8, 0):
        report = import_records(db, tmp_path / name)
        assert (report.added, report.present, report.problems) == (added, 8 - added, [])
        assert state(db) == state(source)
    assert sorted(exported(db), key=str) == sorted(exported(source), key=str)


def test_a_registry_is_merged_by_its_address_or_into_itself(db, location):
    copy = Registry(":memory:")
    populate(db)
    report = import_records(copy, location)
    assert (report.added, report.source, state(copy)) == (8, db.location, state(db))
    assert import_records(db, location).added == import_records(db, db).added == 0


def test_merging_in_any_order_gives_the_same_registry():
    base, retimer, demoter = (Registry(":memory:") for _ in range(3))
    a, b, c = base.commit_many((tiled(n), n) for n in (1, 2, 3))
    for branch in (retimer, demoter):
        import_records(branch, base)
    last = retimer.retime(retimer.retime(a, seconds=4), seconds=5)
    demoter.retime(a, seconds=6)
    demoter.demote(b, status="wrong", error="NaN")
    for registry in (retimer, demoter):
        registry.prune(9)  # Only the newest version of each record is left to travel.
    for order in itertools.permutations((base, retimer, demoter)):
        merged = Registry(":memory:")
        for source in order:
            import_records(merged, source)
        assert merged.records() == [c, last]


def test_of_two_rival_pins_the_same_one_stands_on_both_sides():
    ours, theirs = Registry(":memory:"), populate(Registry(":memory:"))
    ours.pin(ours.commit(tiled(7), seconds=50))
    winner = theirs.best(dense(), AVX2)  # Its registry had seen more.
    assert import_records(theirs, ours).pins_declined == 1
    assert import_records(ours, theirs).pins_declined == 0
    assert ours.best(dense(), AVX2) == theirs.best(dense(), AVX2) == winner


def test_the_best_make_a_small_registry_that_answers_the_same(db, location, tmp_path):
    leader = populate(db).best(dense(7), AVX512)
    sql(location, "UPDATE records SET trace = '[{}]' WHERE id = :id", id=leader.id)
    path = tmp_path / "deploy" / "best.db"
    with pytest.warns(DamagedRecordWarning):
        assert export_records(db, path, best=True) == 2
    with Registry(path, readonly=True) as small:
        assert small.pinned(dense(), AVX2) == db.best(dense(), AVX2)
        assert small.best(dense(7), AVX512).seconds == 2
    assert list(path.parent.iterdir()) == [path]
    assert sql(path, "PRAGMA journal_mode") == [("delete",)]


def test_an_export_destroys_nothing(tmp_path, monkeypatch):
    db = populate(Registry(tmp_path / "own.db"))
    notes, earlier = tmp_path / "notes.txt", tmp_path / "earlier.jsonl"
    notes.write_text("precious")
    with pytest.raises(RegistryError, match="the registry itself"):
        export_records(db, db.path, overwrite=True)
    with pytest.raises(RegistryError, match="--force"):
        export_records(db, notes)
    assert export_records(db, earlier, best=True) < export_records(db, earlier)
    before = earlier.read_text()
    db.close()
    with pytest.raises(RegistryError, match="closed"):
        export_records(db, earlier)
    assert (notes.read_text(), earlier.read_text()) == ("precious", before)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_newer_a_cut_and_a_thinned_export_each_say_so(tmp_path):
    values, db = exported(populate(Registry(":memory:"))), Registry(":memory:")
    with pytest.raises(RegistryError, match="newer tunebook"):
        load(db, [{**values[0], "version": 2}, *values[1:]], tmp_path)
    assert list(db.find()) == []
    [problem] = load(db, values[:-2], tmp_path).problems
    assert (problem.line, "before its end" in problem.message) == (len(values) - 2, True)
    [problem] = load(db, values[:-2] + values[-1:], tmp_path).problems
    assert problem.message == "the export had 8 records, and 7 are here"
    assert load(db, values + values, tmp_path).problems == []


def test_false_times_are_kept_but_never_best(db, tmp_path):
    source = Registry(":memory:")
    *_, true = source.commit_many((tiled(n), n) for n in range(1, 8))
    values = exported(source)
    for value, seconds in zip(values[2:], (0, -1, math.nan, 1e10, None, "1"), strict=False):
        value["seconds"] = seconds
    assert load(db, values, tmp_path).added == 7
    assert db.records() == [true]


def test_a_claimed_hash_is_not_believed(tmp_path):
    source, db = Registry(":memory:"), Registry(":memory:")
    source.commit(tiled(2, dense(7)), seconds=1)
    text = json.dumps(exported(source)).replace(dense(7).hash, dense().hash)
    load(db, json.loads(text), tmp_path)
    assert db.best(dense(), AVX2) is None
    assert db.best(dense(7), AVX2).seconds == 1


def test_any_value_in_any_field_is_at_worst_declined(db, tmp_path):
    marker = tmp_path / "ran"
    code = f"__import__('os').mkdir({str(marker)!r})"
    odd = [None, True, -1, 10**30, 1e308, "", "\0\ud800", "cpu", "f" * 32, "x" * 5000, code, [], {}]
    odd += [[{"op": code}], [{"op": "split", "stage": code}], "9999-12-31T23:59:59-12:00"]
    clean, rng = exported(populate(Registry(":memory:"))), random.Random(0)
    values = clean[:-1]
    for line in clean[1:]:
        for name, value in itertools.product(line, odd):
            fresh = {"id": f"{rng.getrandbits(128):032x}"} if "id" in line else {}
            values.append({**line, **fresh, name: value})
    report = load(db, values, tmp_path)
    assert report.added > 100 < report.skipped
    with warnings.catch_warnings(action="ignore", category=DamagedRecordWarning):
        for workload, target in ((dense(), AVX2), (dense(7), AVX512)):
            assert db.best(workload, target).schedule.workload == workload
    assert all("does not replay" in problem for problem in db.check())
    assert not marker.exists()


def test_a_registry_may_be_given_by_its_address(tmp_path):
    first, second, file = (tmp_path / name for name in ("first.db", "second.db", "all.jsonl"))
    with pytest.raises(RegistryError, match="no registry"):
        export_records(first, file)
    with Registry(first) as db:
        expected = state(populate(db))
    assert export_records(first, file) == import_records(second, file).added == len(expected)
    with Registry(second) as db:
        assert state(db) == expected


def test_wrong_arguments_are_named_and_write_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Registry(":memory:") as db:
        with pytest.raises(ArgumentError, match="goes to a file"):
            export_records(db, ":memory:")
        with pytest.raises(ArgumentError, match="unknown filter 'top'"):
            export_records(db, "out.jsonl", best=True, top=3)
    with pytest.raises(ArgumentError, match="at a time"):
        import_records("new.db", ["a.jsonl", "b.jsonl"])
    assert list(tmp_path.iterdir()) == []
