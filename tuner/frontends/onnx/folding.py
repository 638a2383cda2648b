"""The nodes whose integer arithmetic is done as the model is read."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from registry.workload.scalar.index import product
from tuner.frontends.onnx.node import Call
from tuner.frontends.onnx.operators.pointwise import cast_type
from tuner.frontends.onnx.operators.reductions import reduced_axes
from tuner.graph.data import Data, dtype_of
from tuner.graph.ops import integers
from tuner.graph.view import View

_ELEMENTWISE = {
    op: op.lower()
    for op in ("Abs", "Add", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Sub", "Where")
} | {"Equal": "eq", "Greater": "gt", "GreaterOrEqual": "ge", "Less": "lt", "LessOrEqual": "le"}
_INPUTS = {"Abs": 1, "Neg": 1, "Where": 3, "Max": None, "Min": None}  # The others have two.


def fold_sizes(call: Call) -> Data | None:
    """The result of integer arithmetic on arrays that are known, or None to leave it to a stage."""
    if not call.operands or not all(isinstance(x, View | np.ndarray) for x in call.operands):
        return None
    call = replace(call, as_given=True, read=set())
    result = _folded(call)
    return None if call.unread else result


def _folded(call: Call) -> Data | None:
    op = call.node.op
    if op == "Mod":
        call.ignore("fmod")  # It matters only for negative numbers, which are not folded.
    if op in _ELEMENTWISE:
        count = _INPUTS.get(op, 2) or len(call.operands)
        return integers.fold(_ELEMENTWISE[op], [call.data(n) for n in range(count)])
    if op not in ("Cast", "ReduceProd"):
        return None
    dtype = dtype_of(call.data(0))
    if dtype not in ("int32", "int64") or (array := integers.known(call.data(0))) is None:
        return None
    if op == "Cast":
        return array if cast_type(call) == "int64" != dtype else None
    if array.ndim != 1 or not reduced_axes(call):
        return None
    return integers.typed([product(array.tolist())], [1] * call.attribute("keepdims", 1), dtype)
