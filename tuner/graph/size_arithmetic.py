"""Arithmetic on shapes as a graph is built, where sizes may hold dimensions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from registry.workload import te
from registry.workload.scalar.dtypes import held
from registry.workload.scalar.index import Extent
from registry.workload.scalar.ranges import bounds
from tuner.graph import assume
from tuner.graph.data import SMALL, Data, as_view, dtype_of, size_array
from tuner.graph.exact import Inexact, compared, exact_sizes
from tuner.graph.sizes import fixed, greatest, least, quotient, truncated, typical
from tuner.graph.view import View, compute
from tuner.runtime.memory import Array


def fold(operation: str, operands: Sequence[Data]) -> Data | None:
    """Elementwise arithmetic on integers that are known, or None to leave it to a stage."""
    dtype = dtype_of(operands[-1])
    if dtype not in ("int32", "int64"):
        return None
    arrays = [array for x in operands if (array := known(x)) is not None]
    if len(arrays) < len(operands) or (spread := np.broadcast_arrays(*arrays))[0].size > SMALL:
        return None
    rows = zip(*(x.ravel().tolist() for x in spread), strict=True)
    try:
        items = [_FUNCTIONS[operation](*row) for row in rows]
    except Inexact:
        return None
    if operation in _COMPARISONS:
        return np.array(items, bool).reshape(spread[0].shape)
    return typed(items, spread[0].shape, dtype)


def known(x: Data) -> Array | None:
    """An array of sizes is `int64`, so those in `int32` are held as the stage that casts them."""
    if isinstance(x, View):
        sizes = exact_sizes(x) if x.dtype == "int32" and not x.base.constant else None
        return None if sizes is None else size_array(sizes, fixed(x.shape))
    return None if x.dtype.kind not in "biO" else x.astype("int64") if x.dtype == "int32" else x


def typed(items: Sequence[Extent], shape: Sequence[int], dtype: str) -> Data:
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
    return truncated(a, _positive(b))


def _positive(divisor: Extent) -> Extent:
    """A size that divides is taken not to be 0, as an image's is after its strides."""
    if typical(divisor) < 1:
        raise Inexact
    assume.at_most(1, divisor)
    return greatest(divisor, 1)


def _remainder(a: Extent, b: Extent) -> Extent:
    if bounds(a)[0] < 0:
        raise Inexact
    divisor = _positive(b)
    return 0 if quotient(a, b) is not None else a % divisor


_COMPARISONS = ("eq", "ge", "gt", "le", "lt")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(compared, getattr(operator, name)) for name in _COMPARISONS},
    "abs": lambda a: greatest(a, -a),
    "add": operator.add,
    "div": _divide,
    "max": lambda *sizes: functools.reduce(greatest, sizes),
    "min": lambda *sizes: functools.reduce(least, sizes),
    "mod": _remainder,
    "mul": operator.mul,
    "neg": operator.neg,
    "sub": operator.sub,
    "where": lambda condition, a, b: a if condition else b,
}
