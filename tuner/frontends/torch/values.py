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

from registry.errors import ModelError
from registry.workload.scalar import index
from registry.workload.scalar.dtypes import DTYPES
from registry.workload.scalar.index import Extent, as_extent, ceil_div, product
from registry.workload.scalar.ranges import bounds
from tuner.graph.sizes import greatest, least
from tuner.runtime.memory import Array

Order = tuple[int, ...]  # A tensor's axes as they lie in memory, the outermost first.

# For reading. Asking for `data_ptr` copies a tensor that shares its memory until it is written.
address_of: Callable[[torch.Tensor], int] = getattr(
    torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr
)

_NAMES = {getattr(torch, name): name for name in DTYPES}
_ARRAY_TYPES = {dtype: np.dtype(name) for dtype, name in _NAMES.items()}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: product(factors),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": ceil_div,
    "Identity": lambda size: size,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": lambda *sizes: functools.reduce(index.maximum, sizes),
    "Min": lambda *sizes: functools.reduce(index.minimum, sizes),
}
_JOINS = {"And": least, "Or": greatest}
# From how much the right side exceeds the left.
_SLACKS: dict[str, Callable[[Extent], Extent]] = {
    "LessThan": lambda gap: gap,
    "StrictLessThan": lambda gap: gap - 1,
    "GreaterThan": lambda gap: -gap,
    "StrictGreaterThan": lambda gap: -gap - 1,
    "Equality": lambda gap: least(gap, -gap),
    "Unequality": lambda gap: greatest(gap, -gap) - 1,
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


def slack_of(condition: Any, dims: Mapping[Any, Extent]) -> Extent:
    """A size that is negative just where the condition fails."""
    kind = type(condition).__name__
    if kind in ("BooleanTrue", "BooleanFalse"):
        return 0 if condition else -1
    if kind in ("And", "Or", "Not"):
        parts = [slack_of(part, dims) for part in condition.args]
        return -1 - parts[0] if kind == "Not" else functools.reduce(_JOINS[kind], parts)
    if kind not in _SLACKS:
        raise ModelError(f"the condition {condition} does not follow from sizes")
    return _SLACKS[kind](as_extent(extent_of(condition.rhs, dims) - extent_of(condition.lhs, dims)))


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
    operands = [extent_of(arg, dims) for arg in expr.args]
    if type(expr).__name__.endswith(("Div", "Mod")) and bounds(operands[1])[0] < 0:
        raise ModelError(f"the divisor in {expr} may be negative")
    return as_extent(index.as_index(function(*operands)))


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


def to_array(tensor: torch.Tensor, order: Order = (), borrowed: bool = False) -> Any:
    """In the order of its memory. One on a GPU stays a tensor. The array holds until the tensor is
    resized, and a `borrowed` one only while the tensor lives.

    It is made from the address, since `Tensor.numpy` forbids resizing the tensor ever after.
    """
    tensor = tensor if is_usual(order) else tensor.permute(order)
    if tensor.is_cuda:
        return tensor.detach().contiguous()
    tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    dtype, shape = _ARRAY_TYPES[tensor.dtype], tuple(tensor.shape)
    if not (address := address_of(tensor)):
        return np.zeros(shape, dtype)
    steps = None if tensor.is_contiguous() else tuple(n * dtype.itemsize for n in tensor.stride())
    layout = {"version": 3, "data": (address, False), "shape": shape, "strides": steps}
    array = np.asarray(_Memory(layout | {"typestr": dtype.str}, None if borrowed else tensor))
    return array if array.dtype == dtype else array.view(dtype)


def new_array(shape: tuple[int, ...], dtype: str) -> Array:
    """Like `numpy.empty`, in a tensor that `to_tensor` gives back, and that may be resized."""
    return np.asarray(to_array(torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")))


def to_tensor(
    array: Array | torch.Tensor, order: Order, device: torch.device | str
) -> torch.Tensor:
    """What `to_array` was given."""
    tensor = _tensor_of(array).to(device) if isinstance(array, np.ndarray) else array
    return tensor if is_usual(order) else tensor.permute(inverse_of(order))


class _Memory:
    """A tensor's memory as NumPy takes it."""

    def __init__(self, layout: dict[str, Any], tensor: torch.Tensor | None) -> None:
        self.__array_interface__, self.tensor = layout, tensor


def _tensor_of(array: Array) -> torch.Tensor:
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, _Memory) and (own := owner.tensor) is not None:
        is_whole = own.nbytes == array.nbytes and own.is_contiguous() and array.flags.c_contiguous
        if is_whole and _ARRAY_TYPES[own.dtype] == array.dtype:
            return own if own.shape == array.shape else own.view(array.shape)
    if not array.size:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu")
    array = array if array.flags.writeable else array.copy()
    if array.dtype == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A quick way to take the values at these places out of a list."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda values: [values[n] for n in places]


@functools.cache
def is_usual(order: Order) -> bool:
    return order == tuple(sorted(order))


@functools.cache
def inverse_of(order: Order) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _typical(size: Any) -> int:
    if isinstance(size, torch.SymInt) and size.node.has_hint():
        return int(size.node.hint)
    expr = expression(size)
    return int(expr.xreplace(dict.fromkeys(expr.free_symbols, sympy.Integer(64))))
