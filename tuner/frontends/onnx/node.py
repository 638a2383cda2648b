"""A node of a model, and its operands as an operator's converter sees them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from registry.workload.scalar.index import Index, as_extent, product
from registry.workload.scalar.ranges import bounds
from tuner.graph.data import Data, as_view
from tuner.graph.errors import ModelError
from tuner.graph.graph import Assumptions
from tuner.graph.ops.exact import known_values
from tuner.graph.ops.precision import Tensor, real
from tuner.graph.ops.quantized import Quantized
from tuner.graph.sizes import Shape
from tuner.graph.view import View
from tuner.runtime.memory import Array

_MOST_SIZES = 1 << 16

Converter: TypeAlias = "Callable[[Call], Tensor | list[Tensor] | list[Data] | list[View]]"

_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    16: "bfloat16",
}
_OTHER_DTYPES = {
    4: "uint16",
    8: "string",
    12: "uint32",
    13: "uint64",
    21: "uint4",
    22: "int4",
}
# Only weights may have these. They are read as bytes.
NIBBLES = {21: "uint4", 22: "int4"}


@dataclass(frozen=True)
class Node:
    """An optional input or output that is left out has an empty name.

    `origin` is what its front end read. With a `converter`, it is no operator of ONNX's.
    """

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    origin: Any = None
    converter: Converter | None = None
    precision: str | None = None  # That of its products, if the model asks for none.
    inexact: bool = False  # Whether it is a division that may become a multiplication.


@dataclass(frozen=True)
class Branch:
    """A graph in a node's attribute. That node's inputs include what it reads from outside."""

    constants: Mapping[str, Data]
    nodes: Sequence[Node]
    outputs: Sequence[str]


@dataclass(frozen=True)
class Call:
    """A node with its operands. Unless they are asked for as `given`, those that are quantised or
    have 16 bits are float32.

    `dtypes` are theirs in the file. If `rounded`, they come from something quantised.

    `read` collects the inputs and attributes that the converter has asked for. Whatever else the
    node has might change its meaning, so the importer refuses it.
    """

    node: Node
    opset: int
    operands: Sequence[Tensor | None]
    assume: Assumptions
    dtypes: Sequence[str | None] = ()
    rounded: bool = False
    precision: str | None = None
    as_given: bool = False  # All of them, since the operator only moves elements.
    read: set[int | str] = field(default_factory=set)

    def ignore(self, *parts: int | str) -> None:
        """Accept inputs and attributes that cannot change the result."""
        self.read.update(parts)

    @property
    def unread(self) -> list[str]:
        inputs = [(n, f"its input {n} ({x!r})") for n, x in enumerate(self.node.inputs) if x]
        attributes = [(name, f"its attribute {name!r}") for name in self.node.attributes]
        return [words for part, words in (*inputs, *attributes) if part not in self.read]

    def attribute(self, name: str, default: Any = ...) -> Any:
        self.read.add(name)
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

    def given(self, position: int) -> Tensor:
        self.read.add(position)
        if position >= len(self.operands) or (operand := self.operands[position]) is None:
            raise ModelError(f"it lacks input {position}")
        return operand

    def optional(self, position: int) -> Data | None:
        return self.data(position) if self.has(position) else None

    def has(self, position: int) -> bool:
        return position < len(self.operands) and self.operands[position] is not None

    def data(self, position: int) -> Data:
        x = self.given(position)
        return x if self.as_given and not isinstance(x, Quantized) else real(x)

    def shape(self, position: int) -> Shape:
        x = self.given(position)
        return (x.values if isinstance(x, Quantized) else x).shape

    @property
    def all(self) -> list[Data]:
        return [self.data(position) for position in range(len(self.operands))]

    def view(self, position: int) -> View:
        return as_view(self.data(position))

    def known(self, position: int) -> Array:
        if (values := known_values(self.assume, self.data(position))) is None:
            raise ModelError(f"input {position} must be a constant or follow from shapes")
        return values

    def sizes(self, position: int, attribute: str = "") -> list[Any] | None:
        """The numbers in an optional input, which older opsets give as an attribute."""
        if self.has(position):
            if bounds(product(self.data(position).shape))[0] > _MOST_SIZES:
                raise ModelError(f"input {position} has over {_MOST_SIZES:,} numbers")
            return [_plain(item) for item in self.known(position).ravel().tolist()]
        given = self.attribute(attribute, None) if attribute else None
        return None if given is None else list(given)

    def needed(self, position: int, attribute: str = "") -> list[Any]:
        found = self.sizes(position, attribute)
        if found is None:
            raise ModelError(f"it lacks input {position}")
        return found


def type_name(code: int) -> str:
    return (_DTYPES | _OTHER_DTYPES).get(code, str(code))


def dtype_named(code: int) -> str:
    """NumPy's name for one of ONNX's element types."""
    if code not in _DTYPES:
        raise ModelError(f"the element type {type_name(code)} is not supported")
    return _DTYPES[code]


def dtype_code(name: str) -> int:
    return next(code for code, own in _DTYPES.items() if own == name)


def _plain(item: Any) -> Any:
    return as_extent(item) if isinstance(item, Index) else item
