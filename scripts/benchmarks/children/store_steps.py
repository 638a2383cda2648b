"""The steps of store.py. Each runs in a new process, so that its peak memory is its own."""

from __future__ import annotations

import random
import re
import secrets
import statistics
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from registry.exchange import export_records, import_records
from registry.schedule import Schedule
from registry.store import Registry, tables
from registry.workload import Workload

TARGET = "cpu -mcpu=haswell -isa=avx2 -threads=4"
BATCH = 1000
MOST_WORKLOADS = 1000


def measured(step: Callable[..., float], *arguments: Any) -> tuple[float, float]:
    """Its figure, and the peak in MB. That is not `ru_maxrss`, which comes from the parent."""
    figure = step(*arguments)
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return figure, int(peak) * 1024 / 1e6


def layer(number: int) -> Workload:
    return Workload.parse(f"dense(f32[{number + 8},768], const.f32[3072,768])")


def tiled(workload: Workload) -> Schedule:
    schedule = Schedule(workload, TARGET)
    stage = schedule.anchor
    i, j, k = stage.loops
    io, im, ii = stage.split(i, 2, 4)
    jo, jm, ji = stage.split(j, 4, 16)
    stage.reorder(jo, io, jm, im, k, ii, ji)
    stage.cache_write(im)
    stage.pack(stage.operands[1])
    stage.parallel(jo)
    stage.unroll(ii)
    stage.vectorize(ji)
    return schedule


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def fill(path: Path, count: int) -> float:
    """A hundred records a workload or more, arriving interleaved."""
    rng, workloads = random.Random(0), max(1, min(count // 100, MOST_WORKLOADS))
    schedules, start = [tiled(layer(n)) for n in range(workloads)], time.perf_counter()
    with Registry(path) as db:
        for first in range(0, count, BATCH):
            numbers = range(first, min(first + BATCH, count))
            db.commit_many((schedules[n % workloads], rng.uniform(1e-3, 1)) for n in numbers)
    return time.perf_counter() - start


def look_up(path: Path) -> float:
    workload, start = layer(0), time.perf_counter()
    with Registry(path, readonly=True) as db:
        if db.best(workload, TARGET) is None:
            raise SystemExit("error: the stored workload was not found")
        return time.perf_counter() - start


def copy(path: Path, file: Path, count: int) -> float:
    """Export to the file, or import it if it exists."""
    imports, start = file.exists(), time.perf_counter()
    with Registry(path, readonly=not imports) as db:
        copied = import_records(db, file).added if imports else export_records(db, file)
    if copied != count:
        raise SystemExit(f"error: {copied} of {count} records were copied")
    return time.perf_counter() - start


def commit(path: Path, rounds: int) -> float:
    """`commit_many` against one bare INSERT of ready-made rows, as durable, into the same table."""
    schedule, rng = tiled(layer(0)), random.Random(1)
    engine = sa.create_engine(f"sqlite:///{path}")
    ours, bare = [], []
    with Registry(path) as db, engine.connect() as connection:
        connection.exec_driver_sql("PRAGMA synchronous = FULL")
        connection.exec_driver_sql("PRAGMA cache_size = -16000")
        first = connection.execute(tables.records.select().order_by("seq").limit(1))
        row = {name: value for name, value in first.one()._asdict().items() if name != "seq"}

        def insert(rows: list[dict[str, Any]]) -> None:
            connection.execute(tables.records.insert(), rows)
            connection.commit()

        for _ in range(rounds + 1):
            times = [rng.uniform(1e-3, 1) for _ in range(BATCH)]
            pairs = [(schedule, seconds) for seconds in times]
            fresh = row | {"created": datetime.now(UTC)}
            rows = [fresh | {"id": secrets.token_hex(16), "seconds": s, "score": s} for s in times]
            ours.append(timed(lambda pairs=pairs: db.commit_many(pairs)))
            bare.append(timed(lambda rows=rows: insert(rows)))
    ratios = [a / b for a, b in zip(ours[1:], bare[1:], strict=True)]  # The first round warms up.
    return statistics.median(ratios)
