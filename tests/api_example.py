"""The public API from end to end. test_install.py runs this from a wheel."""

import numpy as np

import tuner
from registry import Registry, Schedule, Target, Task, Workload, dispatch, ops, resolve, te

rng = np.random.default_rng(0)
x, weights = (rng.standard_normal((rows, 768), np.float32) for rows in (128, 3072))

A = te.placeholder((128, 768), "float32", name="A")
W = te.placeholder((3072, 768), "float32", name="W", constant=True)
k = te.reduce_axis(768, name="k")
C = te.compute((128, 3072), lambda i, j: te.sum(A[i, k] * W[j, k], axis=k), name="C")
dense = Workload([A, W], [C], name="ffn")
assert dense.hash == Workload([A, W], [ops.dense(A, W)]).hash
assert dense.hash == Workload.parse("dense(f32[128,768], const.f32[3072,768])").hash

db = Registry("schedules.db")  # a path, a SQLAlchemy URL or ":memory:"
tuner.tune([dense], db, trials=64)

with dispatch(db):
    kernel = tuner.compile(dense, constants={"W": weights})
y = kernel(x)  # or kernel(x, out=y); several outputs are a tuple
print(kernel.resolution.kind)
assert "define" in kernel.source
np.testing.assert_allclose(y, x @ weights.T, atol=1e-3)


def by_hand(task, sch):  # a schedule_fn
    if task.workload.outputs[0].dtype != "float32":
        return False
    c = sch.anchor
    i, j, k = c.loops
    io, ii = c.split(i, 6)
    jo, ji = c.split(j, 64)
    c.reorder(jo, io, k, ii, ji)
    c.cache_write(io)
    c.pack(c.operands[1])
    c.parallel(jo)
    c.unroll(ii)
    c.vectorize(ji)
    return True


db.commit_manual([dense], by_hand)  # or, without storing: with dispatch(by_hand, db): ...

with dispatch(db):
    resolution = resolve(Task(dense, Target.host()))
    np.testing.assert_allclose(tuner.compile(dense)(x, weights), y, atol=1e-3)
assert isinstance(resolution.schedule, Schedule)
print(resolution.kind)
