"""Verifying a registry's best records."""

import sqlite3
from contextlib import closing

import pytest

from registry.schedule import Schedule
from registry.store import Registry
from registry.workload import Workload
from tests.tuner.measure.faulty_worker import marked
from tuner.measure.measurer import Measurer
from tuner.measure.verify import verify

RELU = Workload.parse("relu(f32[40])")


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.setattr(Measurer, "worker_module", "tests.tuner.measure.faulty_worker")
    with Registry(tmp_path / "records.db") as db:
        yield db


def test_bad_leaders_are_demoted_until_a_good_one_is_served(db):
    wrong = db.pin(db.commit(marked(RELU, "wrong"), seconds=5.0))
    crash = db.commit(marked(RELU, "crash"), seconds=1.0)
    right = db.commit(Schedule(RELU), seconds=2.0)
    db.commit(marked(RELU, "slow"), seconds=3.0)
    expected = [(wrong.id, "wrong"), (crash.id, "crash"), (right.id, "ok")]

    assert [(v.record.id, v.status) for v in verify(db, dry_run=True)] == expected
    assert db.best(RELU).id == wrong.id and not db.runs()

    seen = []
    verdicts = verify(db, progress=seen.append)
    assert [(v.record.id, v.status) for v in verdicts] == expected and seen == verdicts
    best = db.best(RELU)
    assert best.id == verdicts[-1].replacement.id
    assert best.seconds == verdicts[-1].seconds == best.score < 1


def test_retiming_corrects_the_order(db):
    db.commit(marked(RELU, "slow"), seconds=1e-6)
    db.commit(Schedule(RELU), seconds=1.0)
    assert [verdict.status for verdict in verify(db, top=2)] == ["ok", "ok"]
    assert db.best(RELU).trace == []


def test_a_damaged_trace_is_demoted(db, tmp_path):
    db.commit(Schedule(RELU), seconds=1.0)
    with closing(sqlite3.connect(tmp_path / "records.db")) as connection, connection:
        connection.execute("update records set trace = '[7]'")
    assert [verdict.status for verdict in verify(db)] == ["error"]
    assert db.records(RELU) == []


def test_what_cannot_be_measured_here_is_left_alone(db):
    for target in ("cuda -arch=sm_90", "cpu -threads=1024"):
        db.commit(Schedule(RELU, target), seconds=1.0)
    db.commit(marked(RELU, "greedy"), seconds=1.0)
    before = db.records()
    verdicts = verify(db)
    assert [(v.status, bool(v.error)) for v in verdicts] == [("skipped", True)] * 3
    assert db.records() == before
