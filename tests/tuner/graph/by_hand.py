"""A small classifier built without a front end. As a program, it runs and prints what it saw."""

import json
import operator
import sys

import numpy as np

import tuner
from registry.workload import te
from tuner.graph.assemble import build_model
from tuner.graph.data import as_view
from tuner.graph.operators import indexing, movement, norms, products, windows
from tuner.graph.pointwise import pointwise

RANDOM = np.random.default_rng(0)
FILTERS = RANDOM.standard_normal((4, 3, 1, 1), "float32")
MATRIX = RANDOM.standard_normal((18, 5), "float32")
BIAS = RANDOM.standard_normal(5, "float32")
INPUTS = {
    "image": te.placeholder((te.dim("n"), 3, 4, 4)),
    "extra": te.placeholder((te.dim("rows"), 2)),
}


def fill(graph):
    assume, moves = graph.assumptions("features"), [windows.Window(1)] * 2
    x = windows.conv(assume, graph.input("image"), as_view(FILTERS), None, moves)
    x = graph.add("conv", pointwise(lambda v: te.maximum(v, 0), x, name="relu"))
    x = graph.add("pool", windows.pool(assume, x, [windows.Window(2, stride=2)] * 2, "max"))
    x = graph.add("flatten", movement.reshape(assume, x, [-1, 16]))
    x = graph.add("join", indexing.concat(assume, [x, graph.input("extra")], 1))
    x = products.matmul(x, as_view(MATRIX))
    x = graph.add("dense", pointwise(operator.add, x, BIAS, name="add"))
    graph.output("scores", graph.add("softmax", norms.softmax(x, 1)))


def expected(image, extra):
    x = np.maximum(np.einsum("nchw,oc->nohw", image, FILTERS[..., 0, 0]), 0)
    x = x.reshape(-1, 4, 2, 2, 2, 2).max((3, 5)).reshape(-1, 16)
    powers = np.exp(np.concatenate([x, extra], 1).astype("float64") @ MATRIX + BIAS)
    return powers / powers.sum(1, keepdims=True)


if __name__ == "__main__":
    model = build_model("by hand", INPUTS, fill, {})
    given = {"image": RANDOM.random((3, 3, 4, 4), "f"), "extra": RANDOM.random((3, 2), "f")}
    error = abs(tuner.compile(model)(given)["scores"] - expected(**given)).max()
    seen = {"layers": [layer.name for layer in model.layers], "dims": model.dims}
    print(json.dumps({**seen, "error": error, "modules": list(sys.modules)}))
