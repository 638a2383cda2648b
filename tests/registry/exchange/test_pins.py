"""Pins and checks across registries: no order of imports undoes a later change."""

import itertools
import json

import pytest

from registry.exchange import export_records, import_records
from registry.store import Check, Registry, Trial
from tests.registry.store.support import AVX2, dense, tiled


def unpin(db, slow, fast):
    db.unpin(slow)


def move(db, slow, fast):
    return db.pin(fast).id


def unpin_and_prune(db, slow, fast):
    db.unpin(slow)
    assert db.prune(1).removed == 1


def demote_and_clear(db, slow, fast):
    db.retime(db.demote(slow, status="wrong", error="NaN"), seconds=3)


def pin_again(db, slow, fast):
    db.unpin(slow)
    return db.pin(db.retime(slow, seconds=3)).id


@pytest.mark.parametrize("change", [unpin, move, unpin_and_prune, demote_and_clear, pin_again])
@pytest.mark.parametrize(
    ("name", "best"), [("new.jsonl", False), ("new.db", False), ("best.jsonl", True)]
)
@pytest.mark.sampled
def test_the_later_change_stands_in_any_order(change, name, best, tmp_path):
    source, old, new = Registry(":memory:"), tmp_path / "old.jsonl", tmp_path / name
    slow, fast = source.commit_many([(tiled(2), 2), (tiled(4), 1)])
    source.pin(slow)
    export_records(source, old)
    expected = change(source, slow, fast)
    export_records(source, new, best=best)
    for paths in itertools.permutations([old, new]):
        with Registry(":memory:") as db:
            for path in (*paths, old):
                assert import_records(db, path).problems == []
            assert getattr(db.pinned(dense(), AVX2), "id", None) == expected
    import_records(source, old)
    assert getattr(source.pinned(dense(), AVX2), "id", None) == expected


def test_an_export_of_one_workload_removes_no_pin_of_another(db, tmp_path):
    source = Registry(":memory:")
    pinned = source.pin(source.commit(tiled(2), seconds=1))
    import_records(db, source)
    source.unpin(pinned)
    source.commit(tiled(2, dense(7)), seconds=1)
    export_records(source, tmp_path / "one.jsonl", workload=dense(7))
    import_records(db, tmp_path / "one.jsonl")
    assert db.pinned(dense(), AVX2) == pinned
    import_records(db, source)
    assert db.pinned(dense(), AVX2) is None


def test_checks_travel_in_the_first_format(db, tmp_path):
    source, path = Registry(":memory:"), tmp_path / "out.jsonl"
    checks = [None, Check(), Check(0.0), Check(0.25, True), Check(float("inf"))]
    run = source.start_run(AVX2, compiler="1")
    source.commit_trials(run, [Trial(tiled(2), 1, check=check) for check in checks])
    export_records(source, path)
    assert json.loads(path.read_text().partition("\n")[0])["version"] == 1
    import_records(db, path)
    assert [record.check for record in db.find()] == checks


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("check", []),
        ("check", {"tolerance": -1, "user_inputs": False}),
        ("check", {"tolerance": None, "user_inputs": "no"}),
        ("pin_changes", {}),
        ("pin_changes", [{"created": "2030-01-01", "pinned": "yes"}]),
    ],
)
def test_a_malformed_field_costs_its_line(field, value, tmp_path):
    source, path = Registry(":memory:"), tmp_path / "out.jsonl"
    source.commit_many([(tiled(2), 2), (tiled(4), 1)])
    export_records(source, path)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    lines[2][field] = value
    path.write_text("\n".join(map(json.dumps, lines)))
    report = import_records(":memory:", path)
    assert (report.added, [(p.line, field in p.message) for p in report.problems]) == (
        1,
        [(3, True)],
    )


def test_the_same_manual_schedule_is_stored_once_and_keeps_its_time(db):
    def commit(factor):
        def split(task, sch):
            return bool(sch.anchor.split(sch.anchor.loops[0], factor))

        return db.commit_manual([dense(), dense()], split, AVX2)

    timed = db.retime(*commit(2), seconds=1)
    assert commit(2) == [timed] != commit(4)
    assert commit(2) == [timed] == [db.pinned(dense(), AVX2)]
    assert len(list(db.find())) == 2
