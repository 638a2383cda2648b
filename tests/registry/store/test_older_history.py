"""A history from revision 0003, whose entries do not say what they had seen."""

import shutil
from pathlib import Path

import pytest

from registry.exchange import import_records, importer
from registry.store import Registry
from tests.registry.store.support import AVX2, dense, killed_after, sql, tiled

FILE = Path(__file__).parent / "fixtures" / "0003-history.db"
EXPORT = FILE.with_suffix(".jsonl")
# The time of the record that each workload was served, and whether that was pinned
SERVED = {"reverted": (2, False), "demoted": (2, False), "verified": (2, False)}
SERVED |= {"stacked": (None, True), "resting": (3, True), "rivals": (3, True)}


def served(db):
    return {x.workload_name: (x.seconds, x.pinned) for x in db.find(top=1)}


def entry(db, note):
    return next(x.id for x in db.log() if x.note == note and x.kind in ("commit", "delete"))


@pytest.fixture(params=["in place", "from its export", "from its file"])
def old(request, tmp_path):
    copy = shutil.copy(FILE, tmp_path)
    with Registry(copy if request.param == "in place" else ":memory:") as db:
        if request.param != "in place":
            assert import_records(db, EXPORT if "export" in request.param else copy).problems == []
        yield db


def test_it_serves_what_it_served_before_and_after_the_upgrade(old):
    assert served(old) == served(old.at("v1")) == SERVED
    log = old.log()
    old.revert(old.start_run(AVX2, compiler="1"))
    import_records(old, EXPORT)
    assert (served(old), old.log()[2:], old.check()) == (SERVED, log, [])


def test_it_is_read_in_place_and_its_counts_come_in_once(db, tmp_path):
    with Registry(copy := shutil.copy(FILE, tmp_path), readonly=True) as reader:
        for _ in range(2):
            import_records(db, reader)
        assert served(reader) == served(db) == SERVED
        assert [x.weight for x in reader.wanted()] == [x.weight for x in db.wanted()] == [3]
    assert Path(copy).read_bytes() == FILE.read_bytes()


def test_its_entries_can_be_taken_back_with_their_pins(old):
    old.prune(9, workload=dense(16))
    for note in ("deletion", "older", "newer", "verified"):
        old.revert(entry(old, note))
    old.revert(entry(old, "resting"), undo=True)
    old.unpin(dense(17), AVX2)
    expected = SERVED | {"deleted": (3, True), "stacked": (3, True), "resting": (None, True)}
    del expected["verified"]
    with Registry(":memory:") as teammate:
        for source in (old, EXPORT):
            import_records(teammate, source)
        assert served(old) == served(teammate) == expected | {"rivals": (1, False)}


def test_its_deletion_spares_what_came_later_by_a_slower_clock(tmp_path):
    path = shutil.copy(FILE, tmp_path)
    sql(path, "UPDATE events SET created = '2999-01-01 00:00:00.000000' WHERE kind = 'delete'")
    deleted = "workload_id = (SELECT id FROM workloads WHERE name = 'deleted')"
    sql(path, f"UPDATE records SET retired = 0, withdrawn = NULL WHERE seconds = 1 AND {deleted}")
    with Registry(path) as db, Registry(":memory:") as before, Registry(":memory:") as after:
        import_records(before, db)
        db.commit(tiled(9, dense(13)), seconds=5)
        import_records(after, db)
        assert [x.seconds for x in before.records(dense(13), AVX2)] == [1]
        assert [x.seconds for x in after.records(dense(13), AVX2)] == [1, 5]


def test_its_export_gives_no_record_without_its_history(tmp_path):
    lines, path = EXPORT.read_text().splitlines(keepends=True), tmp_path / "cut.jsonl"
    with Registry(":memory:") as db:
        for kept in range(1, len(lines)):
            for rest in ("", lines[kept][:-9]):
                path.write_text("".join(lines[:kept]) + rest)
                report = import_records(db, path)
                assert (report.added, bool(report.skipped)) == (0, True)
        assert "18 that may be withdrawn are left out" in report.problems[-1].message
        path.write_text("".join(lines[:-1]) + '{"type": "end"}')
        assert import_records(db, path).added == 18


def test_an_import_of_its_export_may_be_killed_anywhere(db, monkeypatch):
    monkeypatch.setattr(importer, "BATCH_ROWS", 2)
    with Registry(":memory:") as whole:
        import_records(whole, EXPORT)
        timed_again = {x.original for x in whole.find(status="ok")}
        allowed = {x.id for x in whole.find()} | timed_again
    for transactions in range(1, 13):
        with killed_after(db, transactions):
            import_records(db, EXPORT)
        assert {x.id for x in db.find()} <= allowed
    assert served(db) == SERVED
