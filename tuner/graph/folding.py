"""Arithmetic on shapes as the model is read, where sizes may hold dimensions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from registry.workload import index
from registry.workload.index import Extent
from registry.workload.ranges import bounds
from tuner.cpu.memory import Array
from tuner.graph.node import Call, dtype_named, dtype_of, size_array
from tuner.graph.sizes import greatest, least, quotient, truncated


class _Undecided(Exception):
    """The answer depends on the sizes, so a kernel has to compute it."""


def fold_sizes(call: Call) -> Array | None:
    """The result of integer arithmetic on arrays that are known, or None to leave it to a stage."""
    arrays = [x for x in call.operands if isinstance(x, np.ndarray) and x.dtype.kind in "biO"]
    if not arrays or len(arrays) < len(call.operands) or dtype_of(arrays[-1]) != "int64":
        return None
    op = call.node.op
    if op == "Cast" and arrays[0].dtype == object:
        return arrays[0] if dtype_named(call.attribute("to")) in ("int32", "int64") else None
    if op == "ReduceProd" and arrays[0].ndim == 1 and len(arrays) == 1:
        return size_array([index.product(arrays[0].tolist())], [1] * call.attribute("keepdims", 1))
    if op not in _FUNCTIONS:
        return None
    spread = np.broadcast_arrays(*arrays)
    try:
        items = [
            _FUNCTIONS[op](*row) for row in zip(*(x.ravel().tolist() for x in spread), strict=True)
        ]
    except _Undecided:
        return None
    if op in _COMPARISONS:
        return np.array(items, bool).reshape(spread[0].shape)
    return size_array(items, spread[0].shape)


def _divide(a: Extent, b: Extent) -> Extent:
    if (exact := quotient(a, b)) is not None:
        return exact
    if bounds(b)[0] < 1:
        raise _Undecided
    return truncated(a, b)


def _compare(test: Callable[[float, float], bool]) -> Callable[[Extent, Extent], bool]:
    def decide(a: Extent, b: Extent) -> bool:
        low, high = bounds(a - b)
        answers = {test(n, 0) for n in (low, high, min(max(low, 0), high))}
        if len(answers) > 1:
            raise _Undecided
        return answers.pop()

    return decide


def _remainder(a: Extent, b: Extent) -> Extent:
    if bounds(a)[0] < 0 or bounds(b)[0] < 1:
        raise _Undecided
    return 0 if quotient(a, b) is not None else a % b


_COMPARISONS = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _compare(test) for name, test in _COMPARISONS.items()},
    "Abs": lambda a: greatest(a, -a),
    "Add": operator.add,
    "Div": _divide,
    "Max": lambda *sizes: functools.reduce(greatest, sizes),
    "Min": lambda *sizes: functools.reduce(least, sizes),
    "Mod": _remainder,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}
