"""Arithmetic on shapes as the model is read, where sizes may hold dimensions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from registry.workload import te
from registry.workload.scalar import index
from registry.workload.scalar.dtypes import held
from registry.workload.scalar.index import Extent
from registry.workload.scalar.ranges import bounds
from tuner.frontends.onnx.exact import exact_sizes
from tuner.frontends.onnx.node import SMALL, Call, Data, as_view, dtype_named, dtype_of, size_array
from tuner.graph.sizes import fixed, greatest, least, quotient, truncated
from tuner.graph.view import View, compute
from tuner.runtime.memory import Array


class _Undecided(Exception):
    """The answer depends on the sizes, so a kernel has to compute it."""


def fold_sizes(call: Call) -> Data | None:
    """The result of integer arithmetic on arrays that are known, or None to leave it to a stage."""
    op, given = call.node.op, [x for x in call.operands if x is not None]
    if (
        op not in (*_FUNCTIONS, "Cast", "ReduceProd")
        or len(given) != len(call.operands)
        or not given
    ):
        return None
    dtype = dtype_of(given[-1])
    if dtype not in ("int32", "int64"):
        return None
    arrays = [array for x in given if (array := _known(x)) is not None]
    if len(arrays) < len(given):
        return None
    if op == "Cast":
        return arrays[0] if dtype_named(call.attribute("to")) == "int64" != dtype else None
    if op == "ReduceProd":
        if arrays[0].ndim != 1 or len(arrays) > 1:
            return None
        return _typed(
            [index.product(arrays[0].tolist())], [1] * call.attribute("keepdims", 1), dtype
        )
    spread = np.broadcast_arrays(*arrays)
    if spread[0].size > SMALL:
        return None
    try:
        items = [
            _FUNCTIONS[op](*row) for row in zip(*(x.ravel().tolist() for x in spread), strict=True)
        ]
    except _Undecided:
        return None
    if op in _COMPARISONS:
        return np.array(items, bool).reshape(spread[0].shape)
    return _typed(items, spread[0].shape, dtype)


def _known(x: Data) -> Array | None:
    """An array of sizes is `int64`, so those in `int32` are held as the stage that casts them."""
    if isinstance(x, View):
        sizes = exact_sizes(x) if x.dtype == "int32" and not x.base.constant else None
        return None if sizes is None else size_array(sizes, fixed(x.shape))
    return None if x.dtype.kind not in "biO" else x.astype("int64") if x.dtype == "int32" else x


def _typed(items: Sequence[Extent], shape: Sequence[int], dtype: str) -> Data:
    array = size_array([int(held(n, dtype)) if isinstance(n, int) else n for n in items], shape)
    if array.dtype != object:
        return array.astype(dtype)
    sizes = as_view(array).simple()
    return (
        array if dtype == "int64" else compute(shape, lambda at: te.cast(sizes[at], dtype), "cast")
    )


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
