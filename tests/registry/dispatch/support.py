"""Workloads, schedules and machines that the tests of dispatch share."""

import sqlite3
from contextlib import closing
from pathlib import Path

from registry import Schedule, Target, Workload

ROOT = Path(__file__).parents[3]
AVX512 = Target.parse("cpu -mcpu=icelake-server -threads=2")
AVX2 = Target.parse("cpu -mcpu=haswell -threads=2")


def dense(rows=48, wrap="{}", dtype="f32", name=None):
    return Workload.parse(wrap.format(f"dense({dtype}[{rows},256], const.{dtype}[512,256])"), name)


def tile(sch, rows=6, columns=64, *, pack=True, parallel=True):
    c = sch.anchor
    i, j, k = c.loops
    io, ii = c.split(i, rows)
    jo, ji = c.split(j, columns)
    c.reorder(jo, io, k, ii, ji)
    if pack:
        c.pack(c.operands[1])
    if parallel:
        c.parallel(jo)
    c.unroll(ii)
    c.vectorize(ji)
    return sch


def tiled(workload, rows=6, columns=64, target=AVX512, **options):
    return tile(Schedule(workload, target), rows, columns, **options)


def tiling(rows):
    """A schedule_fn whose schedules can be told by `factors`."""
    return lambda task, sch: bool(tile(sch, rows))


def factors(schedule):
    return [step["factors"][0] for step in schedule.trace if step["op"] == "split"][:2]


def damage(path, record, trace):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE records SET trace = ? WHERE id = ?", (trace, record.id))
