"""Run by TVM's own interpreter: `tune DB` or `compile DB`. Prints what it saw as JSON."""

import json
import sys
import tempfile

import numpy as np
import tvm
from tvm import te
from tvm.s_tir import meta_schedule as ms

from registry.exchange import export_records, tvm_database
from registry.store import Registry

TRIALS = 4


def dense(rows=32):
    x, w = te.placeholder((rows, 64), name="X"), te.placeholder((48, 64), name="W")
    k = te.reduce_axis((0, 64), name="k")
    y = te.compute((rows, 48), lambda i, j: te.sum(x[i, k] * w[j, k], axis=k), name="Y")
    return te.create_prim_func([x, w, y])


def cpu(cores):
    return tvm.target.Target({"kind": "llvm", "num-cores": cores})


def build(mod, target, _params):
    """TVM's stock builder spends most of its time limit on imports that are not needed here."""
    return tvm.tirx.build(mod, target=target)


def tune(path):
    with Registry(path) as db, tempfile.TemporaryDirectory() as folder:
        database = tvm_database(db, cpu(1))
        builder = ms.builder.LocalBuilder(max_workers=1, timeout_sec=300, f_build=build)
        options = {"max_trials_global": TRIALS, "num_tuning_cores": 1, "cost_model": "random"}
        ms.tune_tir(dense(), cpu(1), folder, database=database, builder=builder, **options)
        return {"records": len(database)}


def compile_and_run(path):
    find = ms.tir_integration.compile_tir
    with Registry(path, readonly=True) as db, tempfile.TemporaryDirectory() as folder:
        database = tvm_database(db, cpu(1))
        schedule = find(database, dense(), cpu(1))
        rng = np.random.default_rng(0)
        x, w = (rng.standard_normal((rows, 64), dtype=np.float32) for rows in (32, 48))
        arguments = [tvm.runtime.tensor(a) for a in (x, w, np.zeros((32, 48), np.float32))]
        build(schedule.mod, cpu(1), None)(*arguments)
        export_records(db, folder, format="meta_schedule")
        from_export = find(ms.database.JSONDatabase(work_dir=folder), dense(), cpu(1))
        records = database.get_all_tuning_records()
        return {
            "error": float(np.abs(arguments[2].numpy() - x @ w.T).max()),
            "steps": len(schedule.trace.insts),
            "top": [float(r.run_secs[0]) for r in database.get_top_k(records[0].workload, 2)],
            "export_gives_the_same": str(from_export.trace) == str(schedule.trace),
            "other_size": find(database, dense(33), cpu(1)) is not None,
            "other_target": find(database, dense(), cpu(7)) is not None,
            "records_of_other_target": len(tvm_database(db, cpu(7))),
        }


if __name__ == "__main__":
    print(json.dumps({"tune": tune, "compile": compile_and_run}[sys.argv[1]](sys.argv[2])))
