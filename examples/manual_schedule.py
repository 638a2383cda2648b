"""Schedule a dense layer by hand, and see that the schedule is used.

python examples/manual_schedule.py
"""

import numpy as np

import tuner
from registry import Registry, Schedule, Task, Workload, dispatch, resolve

DENSE = "dense(f32[128,768], const.f32[3072,768])"
FUSED = f"relu({DENSE} + const.f32[3072])"


def by_hand(task: Task, sch: Schedule) -> bool:
    """Six rows by 64 columns accumulate in registers, over weights that are packed once.

    Only the product is scheduled here. The default rules fuse whatever follows it.
    """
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


def main() -> None:
    rng = np.random.default_rng(0)
    x, weights, bias = (
        rng.standard_normal(shape, np.float32) for shape in ((128, 768), (3072, 768), 3072)
    )

    # As a source of dispatch, the function is asked about every workload. Nothing is stored.
    with dispatch(by_hand):
        dense = tuner.compile(DENSE, constants={"x1": weights})
        fused = tuner.compile(FUSED, constants={"x1": weights, "x2": bias})
    np.testing.assert_allclose(dense(x), x @ weights.T, atol=1e-3)
    np.testing.assert_allclose(fused(x), np.maximum(x @ weights.T + bias, 0), atol=1e-3)
    print(fused.resolution.explain(), fused.schedule, sep="\n\n", end="\n\n")

    # Stored, it is pinned for that workload, and shared with its relatives like any record.
    with Registry(":memory:") as db:
        db.commit_manual([Workload.parse(DENSE, name="ffn")], by_hand)
        with dispatch(db):
            print(resolve(DENSE).explain(), end="\n\n")
            print(resolve("dense(f32[96,768], const.f32[3072,768])").explain())


if __name__ == "__main__":
    main()
