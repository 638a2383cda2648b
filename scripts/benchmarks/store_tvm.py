"""The part of the store's benchmark that runs in TVM's interpreter. Prints one line of JSON."""

from __future__ import annotations

import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms

from registry.exchange import tvm_database
from registry.exchange.meta_schedule import RECORD_FILE
from registry.store import Registry
from scripts.benchmarks.store import Figures, peak_megabytes

TARGET = tvm.target.Target({"kind": "llvm", "num-cores": 4})


def dense() -> Any:
    x, w = te.placeholder((128, 768), name="X"), te.placeholder((3072, 768), name="W")
    k = te.reduce_axis((0, 768), name="k")
    y = te.compute((128, 3072), lambda i, j: te.sum(x[i, k] * w[j, k], axis=k), name="Y")
    return tvm.IRModule({"main": te.create_prim_func([x, w, y])})


def write(folder: str, count: str) -> Figures:
    """One tiled schedule under many times. Its trace is shorter than a tuned one, to TVM's gain."""
    schedule = tvm.s_tir.Schedule(dense(), seed=1)
    block = schedule.get_sblock("Y")
    i, j, k = (
        schedule.split(loop, schedule.sample_perfect_tile(loop, parts))
        for loop, parts in zip(schedule.get_loops(block), (4, 4, 2), strict=True)
    )
    schedule.reorder(i[0], j[0], i[1], j[1], k[0], i[2], j[2], k[1], i[3], j[3])
    schedule.parallel(schedule.fuse(i[0], j[0]))
    schedule.vectorize(j[3])
    Path(folder).mkdir()
    database = ms.database.JSONDatabase(work_dir=folder)
    workload = database.commit_workload(dense())
    database.commit_tuning_record(ms.database.TuningRecord(schedule.trace, workload, [1.0], TARGET))
    path, rng = Path(folder, RECORD_FILE), random.Random(0)
    number, (trace, _, *rest) = json.loads(path.read_text())
    lines = ([number, [trace, [rng.uniform(1e-3, 1)], *rest]] for _ in range(int(count)))
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return {}


def first_answer(open_database: Callable[[], Any]) -> Figures:
    module, start = dense(), time.perf_counter()
    best = open_database().query_tuning_record(module, TARGET, "main")
    return {"seconds": time.perf_counter() - start, "best": float(best.run_secs[0])}


STEPS: dict[str, Callable[..., Figures]] = {
    "write": write,
    "json": lambda folder: first_answer(lambda: ms.database.JSONDatabase(work_dir=folder)),
    "adapter": lambda path: first_answer(
        lambda: tvm_database(Registry(path, readonly=True), TARGET)
    ),
}

if __name__ == "__main__":
    print(json.dumps(STEPS[sys.argv[1]](*sys.argv[2:]) | {"peak": peak_megabytes()}))
