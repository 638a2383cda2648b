"""PyTorch's sizes, types and tensors as ours, and back. No tensor is copied."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from registry.workload.scalar import index
from registry.workload.scalar.dtypes import DTYPES
from registry.workload.scalar.index import Extent, as_extent, ceil_div, product
from tuner.graph.errors import ModelError
from tuner.runtime.memory import Array

Order = tuple[int, ...]  # A tensor's axes as they lie in memory, the outermost first.

_NAMES = {getattr(torch, name): name for name in DTYPES}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: product(factors),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": ceil_div,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": lambda *sizes: functools.reduce(index.maximum, sizes),
    "Min": lambda *sizes: functools.reduce(index.minimum, sizes),
}


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _NAMES:
        raise ModelError(f"the element type {dtype} is not supported")
    return _NAMES[dtype]


def is_plain(value: object) -> bool:
    """Whether it is a tensor that an array can stand for."""
    return (
        isinstance(value, torch.Tensor) and value.dtype in _NAMES and value.layout is torch.strided
    )


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def extent_of(expr: Any, dims: Mapping[Any, Extent]) -> Extent:
    """`dims` has the symbols whose sizes are known by now."""
    if expr.is_Integer:
        return int(expr)
    if expr in dims:
        return dims[expr]
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
        return product([extent_of(expr.base, dims)] * int(expr.exp))
    if (function := _FUNCTIONS.get(type(expr).__name__)) is None:
        raise ModelError(f"the size {expr} does not follow from the sizes before it")
    return as_extent(index.as_index(function(*(extent_of(arg, dims) for arg in expr.args))))


def order_of(tensor: torch.Tensor) -> Order:
    """It may be a tensor with symbolic sizes, which this leaves unconstrained."""
    plain = tuple(range(tensor.ndim))
    if is_dense(tensor, plain):
        return plain
    steps = [_typical(step) for step in tensor.stride()]
    order = tuple(sorted(plain, key=lambda axis: -steps[axis]))
    return plain if 0 in steps else order


def is_dense(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    step: Any = 1
    for axis in reversed(order):
        size = tensor.shape[axis]
        if not statically_known_true(size == 1) and not statically_known_true(
            tensor.stride(axis) == step
        ):
            return False
        step = step * size
    return True


def to_array(tensor: torch.Tensor, order: Order = ()) -> Any:
    """In the order of its memory. One on a GPU stays a tensor."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    tensor = tensor if is_usual(order) else tensor.permute(order)
    if tensor.is_cuda:
        return tensor.contiguous()
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view("bfloat16")
    return tensor.resolve_neg().numpy()


def to_tensor(array: Array | torch.Tensor, order: Order, device: torch.device) -> torch.Tensor:
    """What `to_array` was given."""
    if isinstance(array, np.ndarray):
        array = array if array.flags.writeable else array.copy()
        if array.dtype == "bfloat16":
            array = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            array = torch.from_numpy(array)
        array = array if device.type == "cpu" else array.to(device)
    return array if is_usual(order) else array.permute(inverse_of(order))


@functools.cache
def is_usual(order: Order) -> bool:
    return order == tuple(sorted(order))


@functools.cache
def inverse_of(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _typical(size: Any) -> int:
    expr = expression(size)
    return int(expr.xreplace(dict.fromkeys(expr.free_symbols, sympy.Integer(64))))
