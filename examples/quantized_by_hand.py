"""Tensorise the layers of a quantised model by hand, and store those schedules.

python examples/quantized_by_hand.py    (needs the onnx extra)
"""

import numpy as np
import onnx

import tuner
from registry import Registry, Schedule, Task, dispatch

NETWORK = """
    <ir_version: 9, opset_import: ["" : 18]>
    net (float[64, 256] x) => (float[64, 128] y) {
        hidden = MatMul (x, first)
        active = Relu (hidden)
        y = MatMul (active, second)
    }"""


def by_hand(task: Task, sch: Schedule) -> bool:
    """Four rows by two vectors of columns accumulate in registers, by the CPU's dot product.

    The default rules fuse the quantising before it, and the scaling after it.
    """
    if task.workload.anchor.dtype != "int32" or not task.workload.anchor.reducer:
        return False
    c = sch.anchor
    i, j, k = c.loops
    io, ii = c.split(i, 4)
    jo, ji = c.split(j, task.target.vector_bytes // 2)
    c.reorder(jo, io, k, ii, ji)
    c.cache_write(io)
    c.pack(c.operands[1])
    c.parallel(jo)
    c.unroll(ii)
    c.vectorize(ji)
    c.tensorize(k)
    return True


def main() -> None:
    rng = np.random.default_rng(0)
    x, first, second = (
        rng.standard_normal(shape, np.float32) for shape in ((64, 256), (256, 512), (512, 128))
    )
    network = onnx.parser.parse_model(NETWORK)
    for name, weights in {"first": first, "second": second}.items():
        network.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))

    # A file that is quantised already has the same kind of layers.
    model = tuner.load_onnx(network, precision="int8")
    with Registry(":memory:") as db:
        db.commit_manual(model, by_hand)
        with dispatch(db):
            run = tuner.compile(model)

    exact = np.maximum(x @ first, 0) @ second
    error = np.linalg.norm(run({"x": x})["y"] - exact) / np.linalg.norm(exact)
    assert error < 0.05
    for name, seconds, resolution in (layers := run.profile({"x": x})):
        print(f"{name}: {resolution.kind}, {seconds * 1e6:.0f} µs")
    print(f"{error:.1%} from float32", layers[-1][2].schedule.to_python(), sep="\n\n")


if __name__ == "__main__":
    main()
