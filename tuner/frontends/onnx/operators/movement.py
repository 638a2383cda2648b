"""Operators that change only how a tensor is seen, and those that make or measure one."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from registry.workload import te
from registry.workload.scalar.index import product
from tuner.frontends.onnx.node import Call, Converter, dtype_named
from tuner.graph.data import Data, dtype_of, size_array
from tuner.graph.errors import ModelError
from tuner.graph.ops import movement
from tuner.graph.sizes import axis_in, broadcast, fixed
from tuner.graph.view import View, compute


def _reshape(call: Call) -> Data:
    x, shape = call.data(0), call.needed(1)
    if not call.attribute("allowzero", 0):
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    return movement.reshape(call.assume, x, shape)


def _flatten(call: Call) -> Data:
    x, axis = call.data(0), call.attribute("axis", 1)
    return movement.reshaped(x, [product(x.shape[:axis]), product(x.shape[axis:])])


def _transpose(call: Call) -> Data:
    x = call.data(0)
    order = list(call.attribute("perm", range(x.ndim)[::-1]))
    if sorted(order) != list(range(x.ndim)):
        raise ModelError(f"{order} is not an order of {x.ndim} axes")
    return x.transpose(order)


def _expand(call: Call) -> Data:
    return movement.expanded(call.data(0), broadcast(call.data(0).shape, call.needed(1)))


def _slice(call: Call) -> Data:
    x, starts, ends = call.data(0), call.needed(1), call.needed(2)
    axes, steps = call.sizes(3) or range(len(starts)), call.sizes(4) or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, fixed(steps), strict=True):
        x = movement.slice_axis(call.assume, x, axis_in(axis, x.ndim), start, end, step)
    return x


def _split(call: Call) -> list[Data]:
    x, parts = call.data(0), call.sizes(1, "split")
    axis = axis_in(call.attribute("axis", 0), x.ndim)
    count = call.only("num_outputs", len(call.node.outputs))
    return movement.split(call.assume, x, axis, count if parts is None else parts)


def _blocks(move: Callable[[View, int, bool], View]) -> Converter:
    return lambda call: move(
        call.view(0), call.attribute("blocksize"), call.only("mode", "DCR", "CRD") == "DCR"
    )


def _shape(call: Call) -> Data:
    return size_array(call.data(0).shape[call.attribute("start", 0) : call.attribute("end", None)])


def _constant(call: Call) -> Data:
    for name in ("value_int", "value_ints", "value_float", "value_floats"):
        if (value := call.attribute(name, None)) is not None:
            return np.array(value, "int64" if "int" in name else "float32")
    raise ModelError("only dense numbers are supported")


def _constant_of_shape(call: Call) -> Data:
    return movement.expanded(
        call.attribute("value", np.zeros((), "float32")).reshape(()), call.needed(0)
    )


def _eye_like(call: Call) -> View:
    x, k = call.data(0), call.attribute("k", 0)
    dtype = dtype_named(code) if (code := call.attribute("dtype", None)) else str(call.dtypes[0])
    return compute(x.shape, lambda at: te.cast(at[1] - at[0] == k, dtype), "eye")


def _range(call: Call) -> Data:
    (start,), (limit,), (step,) = map(call.needed, range(3))
    call.only("stash_type", 1)
    return movement.arange(call.assume, start, limit, step, dtype_of(call.data(0)))


OPERATORS: dict[str, Converter] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _blocks(movement.depth_to_space),
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Identity": lambda call: call.data(0),
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda call: size_array([product(call.data(0).shape)], ()),
    "Slice": _slice,
    "SpaceToDepth": _blocks(movement.space_to_depth),
    "Split": _split,
    "Squeeze": lambda call: movement.squeeze(call.assume, call.data(0), call.sizes(1, "axes")),
    "Tile": lambda call: movement.tile(call.data(0), call.needed(1)),
    "Transpose": _transpose,
    "Unsqueeze": lambda call: movement.unsqueeze(call.data(0), call.needed(1, "axes")),
}
