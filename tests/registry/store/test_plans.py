"""Models' plans in a registry: their values, the frontier, history, upkeep and exchange."""

import dataclasses
import io
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from registry.errors import ArgumentError, RegistryError, ScheduleError
from registry.exchange import calibration_lines, export_records, import_records
from registry.store import Registry
from registry.store.model_plan import Calibration, ModelPlan
from tests.registry.store.support import (
    AVX2,
    AVX2_ALONE,
    AVX512,
    ENCODER,
    calibration,
    killed_after,
    model_plan,
    search,
    sql,
    tiled,
)

FRONTIER = ["float32", "int16", "int8"]


def precisions(records):
    return [record.plan.precisions["ffn"] for record in records]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ModelPlan({"ffn": "int7"}), "the precision of 'ffn' must be one of"),
        (lambda: ModelPlan({}, error=math.nan), "a plan's error must be a number"),
        (lambda: ModelPlan({}, {"fuse": [1]}), "the choice 'fuse'"),
        (lambda: Calibration({"a": {"x": np.zeros(2)}}, {}), "must be a float32 array"),
        (lambda: Calibration({"a": {"x": np.float32([np.inf])}}, {}), "a NaN or an infinity"),
    ],
)
def test_a_bad_value_is_refused_when_it_is_made(make, cause):
    with pytest.raises(ArgumentError, match=cause):
        make()


def test_plans_are_stored_whole_and_kept_apart_from_schedules(db, location, tmp_path):
    layer, found = db.commit(tiled(2), seconds=1), search(db)
    assert precisions(db.plans.stored(ENCODER, AVX2)) == ["int8", "int16", "bfloat16", "float32"]
    assert precisions(db.plans.frontier(ENCODER, AVX2)) == FRONTIER
    record = db.record(found["int8"].id)
    plan = db.plans.plan(record)
    assert plan == model_plan("int8", 0.02)
    assert record.plan == dataclasses.replace(plan, calibration=None)
    stored, given = (x.statistics["ffn"]["moments"] for x in (plan.calibration, calibration()))
    np.testing.assert_array_equal(stored, given)
    assert sql(location, "SELECT count(*) FROM calibrations") == [(1,)]
    assert sql(location, "SELECT max(plan_error) FROM records") == [(0.02,)]

    assert list(db.find()) == list(db.find(top=9)) == db.records() == [layer]
    assert sql(location, "SELECT id FROM best_records") == [(layer.id,)]
    assert (db.recent(AVX2, "1", 9), db.workloads()) == ([], [layer.workload])
    with pytest.raises(RegistryError, match="it has a `plan`"):
        _ = record.schedule
    with pytest.raises(ArgumentError, match="only a manual plan"):
        db.plans.commit(ENCODER, AVX2, model_plan("int8", None), 1.0)

    db.rename(ENCODER.hash, "bert")
    (model,) = db.models("b*")
    assert (model.key.name, model.key.hash, model.target) == ("bert", ENCODER.hash, AVX2)
    assert (precisions(model.plans), model.pinned, db.models("encoder")) == (FRONTIER, None, [])

    # A prune keeps the frontier, the pin and what a tag serves, with their calibrations alone.
    db.tag("v1")
    pin = db.pin(found["bfloat16"])
    faster = db.plans.commit(ENCODER, AVX2, model_plan("int8", 0.02, seed=1), 2.0)
    db.plans.commit(ENCODER, AVX2, model_plan("int4", 0.2, seed=2), 2.5)
    assert db.prune(1) == (1, 6)
    assert db.plans.calibration_digests() == {calibration(0).digest, calibration(1).digest}
    (model,) = db.models()
    assert (precisions(model.plans), model.plans[-1], model.pinned) == (FRONTIER, faster, pin)
    then = db.at("v1")
    assert then.plans.plan(then.plans.frontier(ENCODER, AVX2)[-1]) == plan
    db.backup(tmp_path / "copy.db")
    assert sql(tmp_path / "copy.db", "SELECT count(*) FROM calibrations") == [(2,)]
    assert db.check() == []

    sql(
        location,
        "UPDATE calibrations SET data = :data WHERE digest = :digest",
        data=b"x",
        digest=calibration(1).digest,
    )
    sql(location, "UPDATE records SET decisions = '[]' WHERE id = :id", id=pin.id)
    assert [line.split(" ", 2)[2][:20] for line in db.check()] == [
        "does not replay: its",
        "does not match its d",
    ]
    with pytest.raises(ScheduleError, match="does not match its digest"):
        db.plans.plan(faster)


@pytest.fixture
def memory():
    with Registry(":memory:") as registry:
        yield registry


def test_a_lossy_plan_never_pushes_out_the_one_that_is_not_nor_the_sign_of_a_search(memory):
    exact = memory.plans.commit(ENCODER, AVX2, model_plan("float32", 1e-7, None), 5.0)
    flawless = memory.plans.commit(ENCODER, AVX2, model_plan("int8", 0.0), 1.0)
    assert memory.plans.frontier(ENCODER, AVX2) == [flawless, exact]
    memory.retime(flawless, seconds=9.0)
    memory.plans.commit(ENCODER, AVX2, model_plan("float32", 0.0, None), 4.0)
    memory.prune(1)
    assert [x.seconds for x in memory.plans.stored(ENCODER, AVX2)] == [4.0, 9.0]


def test_a_run_that_replaces_plans_shows_in_a_diff_and_can_be_reverted(memory):
    old, plans = search(memory), memory.plans
    memory.tag("v1")
    plans.commit(ENCODER, AVX2, model_plan("int4", 0.3), 8.0)
    assert memory.diff("v1") == []
    run = plans.start_run(AVX2, "1", None, "again")
    new = plans.commit(
        ENCODER, AVX2, model_plan("int16", 0.002), 6.5, run=run, replacing=[old["int16"]]
    )
    assert plans.frontier(ENCODER, AVX2) == [old["float32"], new, old["int8"]]
    (change,) = memory.diff("v1")
    assert (change.workload_name, change.before, change.after) == ("encoder", old["int16"], new)
    memory.revert(run)
    assert memory.diff("v1") == [] and memory.failures() == []
    memory.delete(ENCODER.hash)
    assert memory.models() == [] and memory.diff("v1")[0].after is None


def test_a_manual_plan_is_pinned_once_and_at_every_thread_count(memory):
    model = SimpleNamespace(
        manual_plans=lambda given, *_: [(ENCODER, ModelPlan(given, error=None), None)]
    )
    record, again = (memory.commit_plan(model, {"ffn": "int8"}, target=AVX2) for _ in range(2))
    assert (record.origin, record.seconds, again.id) == ("manual", None, record.id)
    assert memory.plans.pins(ENCODER, AVX2_ALONE) == memory.plans.stored(ENCODER, AVX2) == [record]
    assert memory.unpin(ENCODER.hash, AVX2_ALONE) == [record]
    assert [event.kind for event in memory.log()] == ["unpin", "pin", "commit"]
    with pytest.raises(ArgumentError, match="takes a model, not a str"):
        memory.commit_plan("model.onnx", {})


def test_relatives_come_by_weights_and_then_by_nearness(memory):
    tuned, unrelated = (dataclasses.replace(ENCODER, **{x: "c3"}) for x in ("weights", "graph"))
    places = [(ENCODER, AVX2_ALONE), (ENCODER, AVX512), (tuned, AVX2), (tuned, AVX512)]
    for key, target in [(ENCODER, AVX2), (unrelated, AVX2), *places[::2], *places[1::2]]:
        memory.plans.commit(key, target, model_plan("int8", 0.02), 1.0)
    assert [found[:2] for found in memory.plans.relatives(ENCODER, AVX2)] == places


def test_exports_carry_calibrations_and_no_plan_comes_without_its_own(
    memory, tmp_path, monkeypatch
):
    monkeypatch.setattr(calibration_lines, "PIECE_BYTES", 400)
    found, path = search(memory), tmp_path / "all.jsonl"
    assert export_records(memory, tmp_path / "deploy.db", best=True) == 3
    with Registry(tmp_path / "deploy.db", readonly=True) as deployed:
        assert deployed.models() == memory.models() and deployed.check() == []

    export_records(memory, text := io.StringIO())
    lines = text.getvalue().splitlines()
    pieces = [line for line in lines if json.loads(line).get("type") == "calibration"]
    assert len(pieces) == 3
    with Registry(":memory:") as copy:
        for bad in ("", pieces[1].replace('"data":"', '"data":"AAAA')):
            path.write_text("\n".join(bad if line == pieces[1] else line for line in lines))
            assert "is not whole" in import_records(copy, path).problems[-1].message
            assert precisions(copy.plans.stored(ENCODER, AVX2)) == ["float32"]
        path.write_text(text.getvalue())
        for transactions in range(3):
            with killed_after(copy, transactions):
                import_records(copy, path)
            assert all(map(copy.plans.plan, copy.plans.stored(ENCODER, AVX2)[:-1]))
        assert import_records(copy, memory).problems == []
        assert copy.plans.plan(found["int8"]) == model_plan("int8", 0.02)
        assert (copy.models(), copy.runs()) == (memory.models(), memory.runs())
