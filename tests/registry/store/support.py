"""Fixtures and small builders for tests that need a registry."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import traceback
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
import sqlalchemy as sa

from registry.schedule import Schedule
from registry.store import Registry, commits, events
from registry.store.connection.location import Location
from registry.store.model_plan import Calibration, LayerShare, ModelPlan
from registry.workload import Workload
from registry.workload.model_key import ModelKey
from tests.registry.store import postgres

ROOT = Path(__file__).parents[3]
AVX2 = "cpu -mcpu=haswell -isa=avx2 -threads=4"
AVX2_ALONE = "cpu -mcpu=haswell -isa=avx2 -threads=1"
AVX512 = "cpu -mcpu=icelake-server -isa=avx512 -threads=4"
CUDA = "cuda -arch=sm_90"


@functools.cache
def dense(rows: int = 64, name: str | None = None) -> Workload:
    return Workload.parse(f"dense(f32[{rows},32], const.f32[16,32])", name)


def tiled(factor: int, workload: Workload | None = None, target: str = AVX2) -> Schedule:
    schedule = Schedule(workload or dense(), target)
    schedule.anchor.split(schedule.anchor.loops[0], factor)
    return schedule


ENCODER = ModelKey("encoder", "a1" * 16, "b2" * 16)


def calibration(seed: int = 0) -> Calibration:
    values = np.random.default_rng(seed).random((4, 40), np.float32)
    return Calibration({"ffn": {"mean": values[0], "moments": values.T}}, {"int8": {"ffn": 0.02}})


def model_plan(precision: str, error: float | None, seed: int | None = 0, **choices) -> ModelPlan:
    """Of two layers. Without a `seed`, it has no calibration."""
    layers = LayerShare("ffn", 0.75, precision, ""), LayerShare("norm", 0.25, "float32", "")
    measured = None if seed is None else calibration(seed)
    return ModelPlan(
        {"norm": "float32", "ffn": precision}, choices, error, measured, {"n": 8}, 10.0, layers
    )


def search(db, target: str = AVX2, key: ModelKey = ENCODER, seed: int = 0) -> dict:
    """A run's plans, by precision. `bfloat16` is slower than `int16`, and less accurate."""
    run = db.plans.start_run(target, "1", seed, None)
    found = {"float32": (0, 9), "int16": (0.001, 6), "bfloat16": (0.004, 7), "int8": (0.02, 3)}
    return {
        name: db.plans.commit(key, target, model_plan(name, error, seed), seconds, run=run)
        for name, (error, seconds) in found.items()
    }


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    """An address at which there is no registry yet."""
    if request.param == "postgres":
        return postgres.server().new_database()
    return str(tmp_path / "registry.db")


@pytest.fixture
def db(location):
    with Registry(location) as registry:
        yield registry


@contextlib.contextmanager
def client(location):
    """A connection such as any other SQL client has."""
    where = Location.parse(location)
    engine = sa.create_engine(where.url or f"sqlite:///{where.path}", poolclass=sa.NullPool)
    with engine.begin() as connection:
        yield connection


def sql(location, statement: str, **values):
    with client(location) as connection:
        result = connection.execute(sa.text(statement), values)
        return [tuple(row) for row in result] if result.returns_rows else None


def set_clock(monkeypatch, skew):
    """What is stored from now on gets a time that is wrong by `skew`."""

    class Skewed(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + skew

    for module in (commits, events):
        monkeypatch.setattr(module, "datetime", Skewed)


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(db, transactions):
    """As for a process that has died, every later write fails."""
    write, done = db._database.write, itertools.count()

    def mortal(*arguments, **options):
        if next(done) >= transactions:
            raise Killed
        return write(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(db._database, "write", mortal)
        yield


def fork(work) -> int:
    """Run `work` in a child process, and return its id."""
    pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        work()
        status = 0
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(status)


def wait(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
