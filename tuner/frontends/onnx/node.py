"""A node of a model, and its operands as an operator's converter sees them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from registry.workload import te
from registry.workload.scalar.index import Extent, Index, as_extent, as_index, product
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.value import Value, as_value
from tuner.frontends.onnx.exact import exact_sizes
from tuner.graph.errors import ModelError
from tuner.graph.sizes import Requirement, agree, fixed
from tuner.graph.tensors import as_weight, weight_of
from tuner.graph.view import View, compute
from tuner.runtime.memory import Array

# Constants up to this many elements are held as arrays, and folded as the model is read.
SMALL = 4096
_MOST_SIZES = 1 << 16

# An array is known while importing. One of dtype `object` holds sizes, some with dimensions.
Data: TypeAlias = View | Array
Converter: TypeAlias = "Callable[[Call], Data | Sequence[Data]]"

_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    11: "float64",
}
_OTHER_DTYPES = {
    4: "uint16",
    8: "string",
    10: "float16",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
}


@dataclass(frozen=True)
class Node:
    """An optional input or output that is left out has an empty name."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Branch:
    """A graph in a node's attribute. That node's inputs include what it reads from outside."""

    constants: Mapping[str, Data]
    nodes: Sequence[Node]
    outputs: Sequence[str]

    @property
    def captured(self) -> list[str]:
        own = {"", *self.constants, *(name for node in self.nodes for name in node.outputs)}
        read = [*(name for node in self.nodes for name in node.inputs), *self.outputs]
        return [name for name in dict.fromkeys(read) if name not in own]


@dataclass(frozen=True)
class Call:
    """A node with its operands. Converters add what they take for granted to `requirements`."""

    node: Node
    opset: int
    operands: Sequence[Data | None]
    requirements: list[Requirement]

    def attribute(self, name: str, default: Any = ...) -> Any:
        if default is ... and name not in self.node.attributes:
            raise ModelError(f"it lacks the attribute {name!r}")
        value = self.node.attributes.get(name, default)
        if isinstance(value, ModelError):
            raise value
        return value

    def only(self, name: str, *supported: object) -> Any:
        """An attribute that must have one of these values. The first is its default."""
        value = self.attribute(name, supported[0])
        if value not in supported:
            raise ModelError(f"{name}={value!r} is not supported")
        return value

    def has(self, position: int) -> bool:
        return position < len(self.operands) and self.operands[position] is not None

    def data(self, position: int) -> Data:
        operand = self.operands[position] if position < len(self.operands) else None
        if operand is None:
            raise ModelError(f"it lacks input {position}")
        return operand

    @property
    def all(self) -> list[Data]:
        return [self.data(position) for position in range(len(self.operands))]

    def view(self, position: int) -> View:
        return as_view(self.data(position))

    def known(self, position: int) -> Array:
        operand = self.data(position)
        if not isinstance(operand, View) or operand.base.constant:
            return as_array(operand)
        if (sizes := exact_sizes(operand, self.require)) is None:
            raise ModelError(f"input {position} must be a constant or follow from shapes")
        return size_array(sizes, fixed(operand.shape))

    def sizes(self, position: int, attribute: str = "") -> list[Any] | None:
        """The numbers in an optional input, which older opsets give as an attribute."""
        if self.has(position):
            if bounds(product(self.data(position).shape))[0] > _MOST_SIZES:
                raise ModelError(f"input {position} has over {_MOST_SIZES:,} numbers")
            return [_plain(item) for item in self.known(position).ravel().tolist()]
        return list(self.attribute(attribute)) if attribute in self.node.attributes else None

    def needed(self, position: int, attribute: str = "") -> list[Any]:
        found = self.sizes(position, attribute)
        if found is None:
            raise ModelError(f"it lacks input {position}")
        return found

    def require(self, small: Extent, large: Extent) -> None:
        least, most = bounds(large - small)
        if most < 0:
            raise ModelError(f"it needs {small} to be at most {large}")
        if least < 0:
            self.requirements.append(Requirement(small, large, self.node.name))

    def require_equal(self, a: Extent, b: Extent) -> None:
        self.require(a, b)
        self.require(b, a)

    def sized(self, x: View, axis: int, size: Extent) -> View:
        """`x` with the fixed size that a weight has, on an axis that the file leaves dynamic."""
        if isinstance(x.shape[axis], int) or not isinstance(size, int):
            return x
        if as_index(x.shape[axis]).var:
            agree(size, x.shape[axis], "the sizes of an axis")
        self.require_equal(size, x.shape[axis])
        return x.slice(axis, 0, size)

    def matched(self, operands: Sequence[Data], but: int | None = None) -> list[Data]:
        """The operands with one expression for each dynamic axis, counted from the last.

        A skip connection joins `h` and `h // 2 * 2`, which are equal only at some sizes.
        """
        sizes = [(a - x.ndim, n) for x in operands for a, n in enumerate(x.shape)]
        matched, wanted = [], {axis: as_index(n) for axis, n in sizes if type(n) is int and n != 1}
        for x in operands:
            for axis, size in enumerate(x.shape):
                if isinstance(size, int) or axis == but:
                    continue
                first = wanted.setdefault(axis - x.ndim, size)
                if not (first - size).is_const and not (first.var and size.var):
                    self.require_equal(first, size)
                    x = as_view(x).slice(axis, 0, as_extent(first))
            matched.append(x)
        return matched


def dtype_named(code: int) -> str:
    """NumPy's name for one of ONNX's element types."""
    if code not in _DTYPES:
        raise ModelError(f"the element type {_OTHER_DTYPES.get(code, code)} is not supported")
    return _DTYPES[code]


def dtype_of(data: Data) -> str:
    return "int64" if data.dtype == object else str(data.dtype)


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"a tensor of {rank} axes has no axis {axis}")
    return axis % rank


def size_array(sizes: Sequence[Extent], shape: Sequence[int] | None = None) -> Array:
    items = [_plain(size) for size in sizes]
    array = np.array(items, object if any(isinstance(n, Index) for n in items) else np.int64)
    return array if shape is None else array.reshape(shape)


def as_array(data: Data) -> Array:
    """The values of a constant."""
    if not isinstance(data, View):
        return data
    return as_weight(data.stored()).read().reshape(fixed(data.shape))


def folded(data: Data) -> Data:
    """A stage that reads only constants becomes one: an array if it is small, else a weight."""
    if not isinstance(data, View):
        if data.dtype == object:
            return size_array(data.ravel().tolist(), data.shape)
        return np.asarray(data) if data.size <= SMALL else as_view(data)
    base = data.base
    if not base.constant:
        return data
    count = product(data.shape)
    if isinstance(count, int) and count <= SMALL and not data.assumed:
        return as_array(data)
    return replace(data, base=as_weight(base))


def as_view(data: Data) -> View:
    if isinstance(data, View):
        return data
    if data.dtype != object:
        return View.of(weight_of(data))
    items = data.ravel().tolist()

    def element(at: list[Value]) -> Value:
        value = as_value(items[-1])
        for position, item in enumerate(items[:-1]):
            value = te.where(at[0] == position, item, value)
        return value

    return compute([math.prod(data.shape)], element, "sizes").reshape(data.shape)


def _plain(item: Any) -> Any:
    return as_extent(item) if isinstance(item, Index) else item
