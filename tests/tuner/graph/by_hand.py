"""A small classifier built without a front end. As a program, it runs and prints what it saw."""

import json
import sys

import numpy as np

import tuner
from registry.workload import te
from tuner.graph.assemble import model_of
from tuner.graph.builder import Builder
from tuner.graph.graph import Graph
from tuner.graph.operators import elementwise, indexing, movement, norms, weighted, windows

RANDOM = np.random.default_rng(0)
FILTERS = RANDOM.standard_normal((4, 3, 1, 1), "float32")
MATRIX = RANDOM.standard_normal((18, 5), "float32")
BIAS = RANDOM.standard_normal(5, "float32")
INPUTS = {
    "image": te.placeholder((te.dim("n"), 3, 4, 4)),
    "extra": te.placeholder((te.dim("rows"), 2)),
}


def graph():
    builder, x = Builder("", "value"), "image"
    for builder.name, operator, *others in [  # noqa: B020
        ("conv", weighted.Conv(), builder.constant(FILTERS)),
        ("relu", elementwise.Relu()),
        ("pool", windows.Pool("max", windows.Sliding((2, 2), (2, 2)))),
        ("flatten", movement.Reshape(), builder.constant(np.array([-1, 16]))),
        ("join", indexing.Concat(1), "extra"),
        ("dense", weighted.MatMul(), builder.constant(MATRIX), builder.constant(BIAS)),
        ("softmax", norms.Softmax()),
    ]:
        x = builder.emit(operator, x, *others)
    return Graph("by hand", INPUTS, builder.constants, tuple(builder.nodes()), {"scores": x})


def expected(image, extra):
    x = np.maximum(np.einsum("nchw,oc->nohw", image, FILTERS[..., 0, 0]), 0)
    x = x.reshape(-1, 4, 2, 2, 2, 2).max((3, 5)).reshape(-1, 16)
    powers = np.exp(np.concatenate([x, extra], 1).astype("float64") @ MATRIX + BIAS)
    return powers / powers.sum(1, keepdims=True)


if __name__ == "__main__":
    model = model_of(graph())
    given = {"image": RANDOM.random((3, 3, 4, 4), "f"), "extra": RANDOM.random((3, 2), "f")}
    error = abs(tuner.compile(model)(given)["scores"] - expected(**given)).max()
    seen = {"layers": [layer.name for layer in model.layers], "dims": model.dims}
    print(json.dumps({**seen, "error": error, "modules": list(sys.modules)}))
