"""Which plan a model gets."""

import dataclasses
import warnings

import pytest

from registry import Registry, Target, dispatch
from registry.dispatch import MissWarning
from registry.dispatch.plans import PlanRequest, resolve_plan
from registry.errors import DispatchError
from registry.store import DamagedRecordWarning
from tests.registry.store.support import (
    AVX2,
    AVX2_ALONE,
    AVX512,
    CUDA,
    ENCODER,
    calibration,
    model_plan,
    search,
    sql,
)


class Model:
    """Notes which of its hashes were asked for."""

    def __init__(self, key=ENCODER):
        self.key, self.hashed = key, []

    def _hash(self, part):
        return lambda: self.hashed.append(part) or getattr(self.key, part)

    def resolve(self, max_error, target=AVX2, **options):
        hashes = self._hash("graph"), self._hash("weights")
        request = PlanRequest(self.key.name, *hashes, Target.parse(target), max_error, self)
        return resolve_plan(request, **options)


def served(max_error, target=AVX2, **options):
    with warnings.catch_warnings(action="ignore", category=MissWarning):
        answer = Model().resolve(max_error, target, **options)
    return "miss" if answer.missed else answer.kind, answer.precisions.get("ffn")


def test_the_fastest_plan_within_the_budget_is_served_unless_a_pin_is_allowed(other):
    found = search(other)
    with dispatch(other) as block:
        budgets = {None: "float32", 0: "float32", 0.001: "int16", 0.01: "int16", 0.5: "int8"}
        assert [served(x) for x in budgets] == [("exact", x) for x in budgets.values()]
        answer = Model().resolve(0.01)
        assert (answer.error, answer.plan.calibration) == (0.001, calibration())
        for fact in (
            "error: 0.001",
            "6.00 s",
            "1.67×",
            "1 float32, 1 int16",
            "max_error=0.02, plan",
        ):
            assert fact in answer.explain()
        refusal = lambda plan: "no int8 here" if "int8" in plan.precisions.values() else None  # noqa: E731
        assert "passed over: no int8 here." in Model().resolve(0.5, admits=refusal).explain()

        other.tag("v1")
        other.pin(found["bfloat16"])
        assert served(0.5) == served(0.5, AVX2_ALONE) == ("manual", "bfloat16")
        assert (served(None), served(0.002)) == (("exact", "float32"), ("exact", "int16"))
        other.plans.commit(ENCODER, AVX2, model_plan("int4", None), 1.0, manual=True)
        assert (served(1e-9), served(None)) == (("manual", "int4"), ("exact", "float32"))
        other.unpin(ENCODER.hash, AVX2)
        assert served(1e-9) == ("exact", "float32")
    assert block.plans[5].record == answer.record and block.plans[5].plan.calibration is None
    assert block.untuned == block.resolutions == []
    with dispatch(other.at("v1"), strict=True):
        assert served(0.5) == ("exact", "int8")


def test_only_lossy_plans_of_the_same_weights_are_lent_by_the_nearest_target(db, other):
    search(db, AVX512)
    search(db, AVX2, dataclasses.replace(ENCODER, weights="ff"))
    with dispatch(db, other):
        assert (served(0.01), served(None)) == (("shared", "int16"), ("default", None))
        assert served(1e-5) == served(0.5, CUDA) == ("miss", None)
        other.plans.commit(ENCODER, AVX2_ALONE, model_plan("bfloat16", 0.005), 20.0)
        assert (served(0.01), served(0.002)) == (("shared", "bfloat16"), ("shared", "int16"))
        assert f"made for {AVX2_ALONE}" in Model().resolve(0.01).explain()

        # A search without samples does not answer a budget.
        db.plans.commit(ENCODER, AVX2, model_plan("float32", 0.0, None, fuse=True), 8.0)
        assert (served(0.01), served(None)) == (("shared", "bfloat16"), ("exact", "float32"))
        with dispatch(share=False):
            assert served(0.01) == ("miss", "float32")
            other.plans.commit(ENCODER, AVX2, model_plan("int8", 0.01), 4.0)
            assert served(0.01) == ("exact", "int8")


def test_a_miss_is_told_once_and_hashes_are_taken_only_when_they_could_match(other):
    model = Model()
    with pytest.warns(MissWarning, match=r"--max-error 0\.02 --samples") as told:
        assert model.resolve(0.02).kind == "default"
        with dispatch(other, on_miss=lambda task: pytest.fail("it cannot make a plan")):
            model.resolve(0.02)
    assert (len(told), model.hashed) == (1, [])
    search(other, key=dataclasses.replace(ENCODER, graph="ff"))
    with dispatch(other, on_miss="warn"), pytest.warns(MissWarning):
        model.resolve(0.02)
    assert model.hashed == ["graph"]
    with dispatch(other, on_miss="error") as block:
        assert not model.resolve(None).missed
        with pytest.raises(DispatchError, match=r"(?s)no plan for 'encoder'.*samples=\.\.\."):
            model.resolve(0.02)
    assert [answer.missed for answer in block.plans] == [False, True]


def test_a_damaged_plan_or_calibration_gives_way_to_the_next(db):
    found = search(db)
    sql(db.path, "UPDATE records SET trace = '{' WHERE id = :id", id=found["int8"].id)
    with dispatch(db.path), pytest.warns(DamagedRecordWarning):
        assert served(0.5) == ("exact", "int16")
        sql(db.path, "UPDATE calibrations SET data = x'00'")
        assert "does not match its digest" in Model().resolve(0.5).explain()
        with Registry(db.path) as later:
            search(later)  # The same calibration, which mends the stored one.
        assert served(0.5) == ("exact", "int8")
        sql(db.path, "DELETE FROM calibrations")
        assert served(0.5)[1] == "float32"
        assert "is missing" in db.check()[0]
