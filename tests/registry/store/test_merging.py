"""What stands where registries disagree, and what an import that stops leaves behind."""

import gzip
import io
import itertools
import json
from datetime import timedelta

import pytest

from registry.errors import RegistryError
from registry.exchange import export_records, import_records, native
from registry.store import Registry, Trial
from tests.registry.store.support import AVX2, dense, set_clock, sql, tiled


@pytest.fixture
def other():
    with Registry(":memory:") as registry:
        yield registry


def exchange(a, b):
    import_records(a, b)
    import_records(b, a)


def manual(db, factor):
    return db.commit_manual(
        dense(), lambda _, x: bool(x.anchor.split(x.anchor.loops[0], factor)), AVX2
    )[0]


def lines_of(db, **filters):
    export_records(db, stream := io.StringIO(), **filters)
    return stream.getvalue().splitlines(keepends=True)


def load(db, lines, tmp_path):
    (tmp_path / "part.jsonl").write_text("".join(lines))
    return import_records(db, tmp_path / "part.jsonl")


@pytest.mark.sampled
@pytest.mark.parametrize("order", list(itertools.permutations(["verify", "prune", "revert"])))
def test_a_reverted_commit_stays_away_in_any_order(order, db, other):
    good, bad = db.commit(tiled(2), seconds=2), db.commit(tiled(4), seconds=1)
    import_records(other, db)
    steps = {"prune": lambda: db.prune(5), "revert": lambda: db.revert(bad)}
    steps["verify"] = lambda: db.retime(bad, seconds=1, run=db.start_run(AVX2, compiler="1"))
    for name in order:
        steps[name]()
    exchange(db, other)
    assert db.records() == other.records() == [good]


def test_a_run_that_is_reverted_while_it_goes_on_serves_nothing(db):
    db.revert(run := db.start_run(AVX2, compiler="1"))
    (late,) = db.commit_trials(run, [Trial(tiled(2), 1)])
    assert db.records() == []
    db.revert(run, undo=True)
    assert db.records() == [late]


@pytest.mark.parametrize("hours", [-1, 1])
def test_a_deletion_takes_what_it_had_seen_whatever_its_clock(hours, db, other, monkeypatch):
    other.commit_many([(tiled(2), 1), (tiled(3), 2)])
    import_records(db, other)
    unseen = other.commit(tiled(4), seconds=3)
    with monkeypatch.context() as patch:
        set_clock(patch, timedelta(hours=hours))
        db.prune(1)
        db.delete(dense())
    later = db.commit(tiled(5), seconds=4)
    exchange(db, other)
    assert db.records() == other.records() == [unseen, later]
    assert [x.kind for x in other.log()[:2]] == ["commit", "delete"]


def test_equal_scores_rank_alike_everywhere(db, location, other):
    for registry in (db, other):
        registry.commit_many((tiled(n), 1) for n in (2, 3))
    exchange(db, other)
    assert db.records() == other.records()
    assert sql(location, "SELECT id FROM best_records") == [(other.best(dense(), AVX2).id,)]


def test_a_demotion_stands_against_retimings_that_had_not_seen_it(db, other):
    record = db.commit(tiled(2), seconds=1)
    import_records(other, db)
    db.demote(record, status="wrong", error="NaN")
    for seconds in range(1, 5):
        other.retime(record, seconds=seconds)
    exchange(db, other)
    assert db.records() == other.records() == []
    cleared = other.retime(record, seconds=9)
    exchange(db, other)
    assert db.records() == [cleared]


@pytest.mark.sampled
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_manual_commits_are_reverted_and_restored_in_any_order(order, db):
    first = db.pin(db.commit(tiled(2), seconds=1))
    commits, standing = [manual(db, factor) for factor in (3, 4, 5)], {0, 1, 2}
    for undo, number in itertools.product((False, True), order):
        db.revert(commits[number], undo=undo)
        standing ^= {number}
        assert db.pinned(dense(), AVX2) == (commits[max(standing)] if standing else first)


def test_a_manual_schedule_that_is_pinned_again_gives_way_when_it_is_reverted(db):
    first, second, again = (manual(db, factor) for factor in (3, 4, 3))
    assert db.pinned(dense(), AVX2) == again == first
    db.revert(again)
    assert db.pinned(dense(), AVX2) == second


def test_a_teammates_pin_outlasts_a_revert_and_its_undo(db, other):
    db.commit(tiled(2), seconds=1)
    slow = db.commit(tiled(4), seconds=2)
    import_records(other, db)
    other.pin(slow)
    for undo, expected in ((False, None), (True, slow)):
        db.revert(slow, undo=undo)
        exchange(db, other)
        assert db.pinned(dense(), AVX2) == other.pinned(dense(), AVX2) == expected


@pytest.mark.parametrize("filters", [{"workload": dense()}, {"best": True}])
def test_a_part_of_a_registry_brings_the_history_of_its_pins(filters, db, other, tmp_path):
    db.pin(first := db.commit(tiled(2), seconds=2))
    db.revert(manual(db, 3))
    db.pin(db.commit(tiled(2, dense(7)), seconds=1), note="of another workload")
    db.prune(1)
    load(other, lines_of(db, **filters), tmp_path)
    assert other.pinned(dense(), AVX2) == first
    assert any(x.note for x in other.log()) == ("best" in filters)


@pytest.fixture
def source(other):
    """It serves the slowest of its four records."""
    other.commit(tiled(2, dense()), seconds=1)
    other.delete(dense())
    other.revert(other.commit(tiled(3), seconds=2))
    bad, _ = other.commit_many([(tiled(4), 3), (tiled(5), 4)])
    other.demote(bad, status="wrong", error="NaN")
    return other


def times(db):
    return [x.seconds for x in db.records()]


def test_a_cut_export_gives_its_live_records_alone(db, source, tmp_path):
    lines = lines_of(source)
    for kept in range(1, len(lines)):
        assert load(db, lines[:kept], tmp_path).skipped and times(db) in ([], [4])
    assert times(db) == [4]
    load(db, lines, tmp_path)
    assert set(db.find(retired=True)) == set(source.find(retired=True))


def test_so_does_a_cut_archive(db, source, tmp_path):
    text = "".join(lines_of(source)[:-1]) + "# padding\n" * 9999
    (path := tmp_path / "cut.jsonl.gz").write_bytes(gzip.compress(text.encode())[:-9])
    with pytest.raises(RegistryError, match="gzip"):
        import_records(db, path)
    assert times(db) == [4]


@pytest.mark.sampled
@pytest.mark.parametrize("damaged", ["", '{"type":"end","rec\n', "?\n"])
def test_no_lost_line_lets_a_withdrawn_record_serve(damaged, source, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "_END_CHARACTERS", 1)
    lines = lines_of(source)
    for lost in range(len(lines)):
        with Registry(":memory:") as db:
            load(db, [*lines[:lost], damaged, *lines[lost + 1 :]], tmp_path)
            assert times(db) in ([], [4])


def test_nor_does_a_filter_that_leaves_a_demotion_out(db, source, tmp_path):
    (problem,) = load(db, lines_of(source, status="ok"), tmp_path).problems
    assert (times(db), "demotions are not here" in problem.message) == ([4], True)


@pytest.mark.parametrize("turn", [-1, 1.5, "1", True, 2**63])
def test_a_turn_that_is_no_count_is_refused(turn, source, tmp_path):
    *lines, end = lines_of(source)
    end = json.loads(end)
    end["events"][0]["turn"] = turn
    report = load(":memory:", [*lines, json.dumps(end)], tmp_path)
    assert "'turn' is not a whole number" in report.problems[0].message
