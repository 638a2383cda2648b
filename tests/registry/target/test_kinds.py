"""A further kind of target is one entry in the table of kinds."""

import random

import pytest

from registry import Registry, Target, Workload, dispatch, resolve
from registry.errors import TargetError
from registry.rules import default_schedule, sample
from registry.target import KINDS, Kind
from tuner.search.fingerprint import fingerprint
from tuner.search.learning.features import ESTIMATE, features

SPEC = "relu(dense(f32[{},32], const.f32[16,32]))"


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(KINDS, "toy", Kind())


def test_it_is_read_and_written():
    target = Target.parse("toy")
    assert (str(target), target.is_gpu, target.tier(Target.host())) == ("toy", False, None)
    with pytest.raises(TargetError, match="takes no options"):
        Target.parse("toy -threads=2")


def test_its_schedules_come_from_the_common_rules():
    workload = Workload.parse(SPEC.format(8))
    default = default_schedule(workload, "toy")
    assert {step["op"] for step in default.trace} == {"inline"}
    assert fingerprint(sample(workload, "toy", random.Random(0))) == fingerprint(default)
    split = default.copy()
    split.anchor.split(split.anchor.loops[0], 4)
    assert fingerprint(split) != fingerprint(default)
    assert features(default)[ESTIMATE] > 0
    assert default_schedule(Workload.parse(SPEC.format("n")), "toy").trace == default.trace


def test_its_records_serve_it_alone():
    with Registry(":memory:") as db:
        record = db.commit(default_schedule(Workload.parse(SPEC.format(8)), "toy"), seconds=1e-3)
        assert [found.id for found in db.find(target="toy")] == [record.id]
        with dispatch(db):
            assert resolve(SPEC.format(8), "toy").record.id == record.id
            assert resolve(SPEC.format(12), "toy").kind == "shared"
            assert resolve(SPEC.format(8), "cpu").kind == "default"
