"""How the registry scales from a thousand records to a million, and TVM's JSON files beside it.

    python -m scripts.benchmarks.store [--records 1000 1000000] [--tvm-python PYTHON]

Each step runs in a process of its own, which reports its own peak memory. Times leave out
Python's start and its imports. A million records need about 4 GB under $TMPDIR.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from registry.exchange import export_records, import_records
from registry.schedule import Schedule
from registry.store import Registry, tables
from registry.workload import Workload
from tuner.measure.race import take_turns

ROOT = Path(__file__).parents[2]
TARGET = "cpu -mcpu=haswell -isa=avx2 -threads=4"
BATCH = 1000
MOST_WORKLOADS = 1000
LOOKUPS = 200
Figures = dict[str, float]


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


def fill(path: str, count: str) -> Figures:
    """A hundred records a workload or more, arriving interleaved."""
    total, rng = int(count), random.Random(0)
    schedules = [tiled(layer(n)) for n in range(max(1, min(total // 100, MOST_WORKLOADS)))]
    start = time.perf_counter()
    with Registry(path) as db:
        for first in range(0, total, BATCH):
            numbers = range(first, min(first + BATCH, total))
            db.commit_many((schedules[n % len(schedules)], rng.uniform(1e-3, 1)) for n in numbers)
    return {"seconds": time.perf_counter() - start}


def look_up(path: str) -> Figures:
    workload = layer(0)
    start = time.perf_counter()
    with Registry(path, readonly=True) as db:
        if db.best(workload, TARGET) is None:
            raise SystemExit("the stored workload was not found")
        first = time.perf_counter() - start

        def exact() -> object:
            return db.pinned(workload, TARGET), db.records(workload, TARGET, limit=4)

        return {
            "first": first,
            "exact": statistics.median(timed(exact) for _ in range(LOOKUPS)),
            "relatives": statistics.median(
                timed(lambda: db.relatives(workload)) for _ in range(21)
            ),
            "sizes": len(db.relatives(workload)),
        }


def export(path: str, file: str) -> Figures:
    start = time.perf_counter()
    with Registry(path, readonly=True) as db:
        count = export_records(db, file)
    return {"seconds": time.perf_counter() - start, "records": count}


def import_(path: str, file: str) -> Figures:
    start = time.perf_counter()
    with Registry(path) as db:
        count = import_records(db, file).added
    return {"seconds": time.perf_counter() - start, "records": count}


def commit(path: str, rounds: str) -> Figures:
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

        for _ in range(int(rounds) + 1):
            times = [rng.uniform(1e-3, 1) for _ in range(BATCH)]
            pairs = [(schedule, seconds) for seconds in times]
            fresh = row | {"created": datetime.now(UTC)}
            rows = [fresh | {"id": secrets.token_hex(16), "seconds": s, "score": s} for s in times]
            ours.append(timed(lambda pairs=pairs: db.commit_many(pairs)))
            bare.append(timed(lambda rows=rows: insert(rows)))
    ratios = [a / b for a, b in zip(ours[1:], bare[1:], strict=True)]  # The first round warms up.
    return {"seconds": statistics.median(ours[1:]), "ratio": statistics.median(ratios)}


STEPS: dict[str, Callable[..., Figures]] = {
    step.__name__: step for step in (fill, look_up, export, import_, commit)
}


def peak_megabytes() -> float:
    """Not `ru_maxrss`, which a process inherits from its parent."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else float("nan")


def child(python: str, module: str, *arguments: object) -> Figures:
    command = [python, "-m", f"scripts.benchmarks.{module}", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    return figures


def step(name: str, *arguments: object) -> Figures:
    return child(sys.executable, "store", "--step", name, *arguments)


def medians(rounds: list[Figures]) -> Figures:
    return {key: statistics.median(figures[key] for figures in rounds) for key in rounds[0]}


def scaling(folder: Path, counts: Sequence[int], rounds: int) -> None:
    paths = {count: folder / f"{count}.db" for count in counts}
    columns: dict[int, dict[str, str]] = {count: {} for count in counts}
    peaks = {count: step("fill", path, count)["peak"] for count, path in paths.items()}
    lookups = take_turns({n: partial(step, "look_up", x) for n, x in paths.items()}, rounds)
    for count, path in paths.items():
        lookup = medians(lookups[count])
        pairs = zip(lookups[count], lookups[counts[0]], strict=True)
        growth = statistics.median(own["first"] / smallest["first"] for own, smallest in pairs)
        file, copy = folder / "export.jsonl", folder / "copy.db"
        size = path.stat().st_size
        exported, imported = step("export", path, file), step("import_", copy, file)
        if not exported["records"] == imported["records"] == count:
            raise SystemExit(f"of {count} records, exported {exported} and imported {imported}")
        file.unlink()
        copy.unlink()
        committed = step("commit", path, rounds)
        columns[count] = {
            "file": f"{size / 1e6:,.1f} MB",
            "open and first lookup": f"{lookup['first'] * 1e3:.1f} ms",
            "  against the smallest": f"{growth:.2f}×",
            "pin and top 4, once open": f"{lookup['exact'] * 1e3:.2f} ms",
            "relatives": f"{lookup['relatives'] * 1e3:.2f} ms ({lookup['sizes']:,.0f} sizes)",
            f"commit of {BATCH:,} records": f"{committed['seconds'] * 1e3:.0f} ms",
            "  against bare SQLAlchemy": f"{committed['ratio']:.2f}×",
            "export": f"{exported['seconds']:.1f} s",
            "import": f"{imported['seconds']:.1f} s",
            "peak memory, lookups": f"{lookup['peak']:.0f} MB",
            "peak memory, commits": f"{peaks[count]:.0f} MB",
            "peak memory, export": f"{exported['peak']:.0f} MB",
            "peak memory, import": f"{imported['peak']:.0f} MB",
        }
    print(f"{'records in SQLite':<28}" + "".join(f"{count:>24,}" for count in counts))
    for label in columns[counts[0]]:
        print(f"{label:<28}" + "".join(f"{columns[count][label]:>24}" for count in counts))


def beside_tvm(folder: Path, python: str, count: int, rounds: int) -> None:
    logs, path = folder / "meta_schedule", folder / "tvm.db"
    child(python, "store_tvm", "write", logs, count)
    step("import_", path, logs)
    sides = {"TVM's JSONDatabase": ("json", logs), "tunebook's adapter": ("adapter", path)}
    runs = take_turns(
        {k: partial(child, python, "store_tvm", *v) for k, v in sides.items()}, rounds
    )
    if len({figures["best"] for run in runs.values() for figures in run}) != 1:
        raise SystemExit(f"the two databases disagree on the best record: {runs}")
    print(f"\nThe same {count:,} MetaSchedule records, opened and asked for the best, inside TVM")
    for side in sides:
        figures = medians(runs[side])
        print(f"{side:<28}{figures['seconds']:>10.3f} s{figures['peak']:>10,.0f} MB at peak")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--records", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tvm-records", type=int, default=10_000)
    parser.add_argument(
        "--tvm-python",
        default=os.environ.get("TUNEBOOK_TVM_PYTHON"),
        help="an interpreter with TVM, SQLAlchemy and Alembic (default: $TUNEBOOK_TVM_PYTHON)",
    )
    parser.add_argument("--step", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    if options.step:
        name, *arguments = options.step
        print(json.dumps(STEPS[name](*arguments) | {"peak": peak_megabytes()}))
        return 0
    if min(*options.records, options.rounds, options.tvm_records) < 1:
        parser.error("counts of records and rounds must be 1 or more")
    with tempfile.TemporaryDirectory(prefix="tunebook-bench-") as folder:
        scaling(Path(folder), sorted(set(options.records)), options.rounds)
        if options.tvm_python:
            rounds = min(options.rounds, 3)
            beside_tvm(Path(folder), options.tvm_python, options.tvm_records, rounds)
        else:
            print("\nTVM is left out: give --tvm-python, or set TUNEBOOK_TVM_PYTHON.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
