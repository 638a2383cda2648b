"""The nodes whose integer arithmetic is done as the model is read."""

from __future__ import annotations

import numpy as np

from registry.workload.scalar.index import product
from tuner.frontends.onnx.node import Call, dtype_named
from tuner.graph.data import Data, dtype_of
from tuner.graph.ops import integers
from tuner.graph.view import View

_ELEMENTWISE = {
    op: op.lower()
    for op in ("Abs", "Add", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Sub", "Where")
} | {"Equal": "eq", "Greater": "gt", "GreaterOrEqual": "ge", "Less": "lt", "LessOrEqual": "le"}


def fold_sizes(call: Call) -> Data | None:
    """The result of integer arithmetic on arrays that are known, or None to leave it to a stage."""
    op, given = call.node.op, [x for x in call.operands if isinstance(x, View | np.ndarray)]
    if not given or len(given) != len(call.operands):
        return None
    if op in _ELEMENTWISE:
        return integers.fold(_ELEMENTWISE[op], given)
    if op not in ("Cast", "ReduceProd") or len(given) > 1:
        return None
    dtype = dtype_of(given[0])
    if dtype not in ("int32", "int64") or (array := integers.known(given[0])) is None:
        return None
    if op == "Cast":
        return array if dtype_named(call.attribute("to")) == "int64" != dtype else None
    shape = [1] * call.attribute("keepdims", 1)
    return integers.typed([product(array.tolist())], shape, dtype) if array.ndim == 1 else None
