"""The report's figures are the registry's."""

import pytest

import tuner
from registry import Registry, Workload, ops, te
from registry.exchange import export_records, import_records
from registry.rules import default_schedule
from registry.store import Trial
from tests.registry.store.support import AVX2, AVX512, dense, sql, tiled
from tests.tuner.report.support import BERT, fill, fill_plans, plan, search
from tuner.report.survey import MOST_DOTS, survey


@pytest.fixture
def db(tmp_path):
    with Registry(tmp_path / "records.db") as registry:
        yield registry


def only_row(db):
    [row] = survey(db, {})["rows"]
    return row


def gains(db):
    return [row.get("speedup") for row in survey(db, {})["rows"]]


def test_a_row_has_the_best_record_its_gain_and_its_curve(db):
    fill(db)
    data = survey(db, {})
    row = data["rows"][0]
    assert (row["seconds"], row["default"], row["speedup"]) == (1e-3, 4e-3, 4)
    assert (row["trials"], row["failed"]) == (5, 1)
    assert row["steps"] == [[1, 4e-3], [4, 2e-3], [5, 1e-3]]
    assert row["dots"][1:3] == [[2, 8e-3], [3, None]]
    assert row["loops"] == str(db.best(dense(), AVX2).schedule)
    assert [row["target"] for row in data["rows"]] == [0, 1, 0, 0, 0]
    assert data["registry"] == "records.db"


def test_the_gain_is_the_one_that_a_real_search_reports(db):
    [result] = tuner.tune([dense(200)], db, trials=5, seed=0, progress=False)
    row = only_row(db)
    assert row["speedup"] == pytest.approx(result.speedup, rel=1e-3)
    assert (row["trials"], row["record"]) == (5, result.best.id)


def test_a_retiming_is_no_trial_and_scores_decide_the_gain(db):
    default, best = search(db, dense(), [4e-3, 1e-3])
    db.retime(default, seconds=9e-3, score=3e-3)
    db.retime(best, seconds=4e-3, score=2e-3)
    row = only_row(db)
    assert (row["trials"], row["seconds"], row["speedup"]) == (2, 4e-3, 1.5)
    assert row["steps"] == [[1, 6e-3], [2, 4e-3]]


@pytest.mark.parametrize("keep", [1, 2, 3])
def test_pruning_keeps_the_gains_and_an_export_carries_them(db, keep, tmp_path):
    default, *_ = search(db, dense(), [4e-3, 2e-3, 1e-3])
    db.retime(default, seconds=3e-3, run=default.run)
    search(db, dense(), [5e-4, 1e-4], AVX512)
    search(db, dense(8), ["the default hung", 2e-3, 1e-3])
    for most in (keep, 1):
        db.prune(most)
        assert gains(db) == [3, 5, None]
    assert len(list(db.find(retired=True))) == 3
    export_records(db, tmp_path / "pruned.jsonl")
    with Registry(":memory:") as other:
        import_records(other, tmp_path / "pruned.jsonl")
        assert gains(other) == [3, 5, None]


def test_a_default_that_is_measured_after_a_prune_replaces_the_noted_one(db):
    search(db, dense(), [4e-3, 1e-3])
    db.prune(1)
    again = Trial(default_schedule(dense(), AVX2), 5e-3, 3e-3)
    db.commit_trials(db.start_run(AVX2, compiler="1"), [again])
    assert gains(db) == [3]
    db.prune(1)
    assert gains(db) == [3]
    db.delete(dense())
    search(db, dense(), [8.0, 4.0])
    assert gains(db) == [2]


@pytest.mark.parametrize("note", ["[", "7", '{"target": TARGET, "defaults": {"1": [null, -1]}}'])
def test_a_damaged_note_of_a_prune_costs_only_the_gain(db, note):
    _, best = search(db, dense(), [4e-3, 1e-3])
    db.retime(best, seconds=1e-3, run=best.run)
    db.prune(1)
    sql(db.path, "UPDATE events SET detail = :note", note=note.replace("TARGET", f'"{AVX2}"'))
    assert gains(db) == [None]


def test_times_of_two_compilers_and_a_users_own_make_no_gain(db):
    search(db, dense(), [8e-3, 4e-3], compiler="1")
    search(db, dense(), [3e-3, 2e-3], compiler="2")
    assert only_row(db)["speedup"] == 1.5
    db.commit(tiled(7), seconds=1e-3)
    assert "speedup" not in only_row(db)


def test_a_pin_is_shown_as_it_is_served_and_a_damaged_record_is_passed_over(db):
    default, second, best = search(db, dense(), [4e-3, 2e-3, 1e-3])
    db.pin(default)
    assert (only_row(db)["pinned"], only_row(db)["speedup"]) == (True, 1)
    db.unpin(default)
    sql(db.path, "UPDATE records SET trace = '[' WHERE id = :id", id=best.id)
    assert only_row(db)["record"] == second.id
    assert best.id[:8] in only_row(db)["note"]
    sql(db.path, "UPDATE workloads SET definition = '{}'")
    assert "workload is damaged" in only_row(db)["note"]


def test_a_long_search_is_thinned_but_ends_at_its_best(db):
    search(db, dense(), [1 / number for number in range(1, 501)])
    row = only_row(db)
    assert len(row["dots"]) == len(row["steps"]) == MOST_DOTS
    assert (row["steps"][0], row["steps"][-1]) == ([1, 1], [500, 2e-3])


def test_messages_that_differ_in_numbers_are_one_cause(db):
    fill(db)
    search(db, dense(5), [f"at {n}." for n in ("1,024", "-3", "0x1f", "1e999", "1.2.3")])
    slow, _, odd = survey(db, {})["causes"]
    assert [(hit["row"], hit["trials"]) for hit in slow["hits"]] == [(0, 1), (3, 2)]
    assert [[text for _, text in ends] for ends in odd["hits"][0]["ranges"]] == [["-3", "1e999"]]


def test_a_family_is_laid_out_along_the_size_that_varies(db):
    def in_python(rows):
        x = te.placeholder((rows, 8), "float32", name="x")
        return Workload([x], [ops.relu(x)])

    specs = [
        *(f"dense(f32[8,32], const.f32[{n},32])" for n in (64, 4, 16)),
        "dense(f32[2,32], const.f32[4,32])",
        *(f"max_pool2d(f32[1,4,{n},{n}], 3, stride=2)" for n in (7, 14)),
    ]
    for workload in (*map(Workload.parse, specs), in_python(3), in_python(5)):
        search(db, workload, [1e-3])
    strips = [
        (strip["pattern"], [n for n, _ in strip["points"]])
        for family in survey(db, {})["families"]
        for strip in family["strips"]
    ]
    assert strips == [
        ("dense(f32[8,32], const.f32[n,32])", [4, 16, 64]),
        ("dense(f32[2,32], const.f32[n,32])", [4]),
        ("max_pool2d(f32[1,4,n,n], 3, stride=2)", [7, 14]),
        ("relu(f32[n,8]) -> f32[n,8]", [3, 5]),
    ]


def test_a_model_keeps_its_frontier_through_a_prune_and_loses_it_when_deleted(db):
    def plans():
        models = survey(db, {})["models"]
        return [[(x["record"], x["speedup"]) for x in model["plans"]] for model in models]

    exact, fine, coarse, _ = fill_plans(db)
    other = plan(db, "float32", 0, 10e-3, target=AVX512)
    expected = [[(exact.id, 1.333), (fine.id, 2), (coarse.id, 4)], [(other.id, 1.6)]]
    assert plans() == expected
    db.prune(1)
    assert plans() == expected
    sql(db.path, "UPDATE records SET decisions = '[' WHERE id = :id", id=fine.id)
    assert plans()[0] == [(exact.id, 1.333), (coarse.id, 4)]
    db.delete(BERT.hash)
    assert plans() == []
