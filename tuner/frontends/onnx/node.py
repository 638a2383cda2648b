"""A node of a model, and its operands as an operator's converter sees them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from registry.errors import ModelError
from tuner.graph.builder import Builder
from tuner.graph.data import Data
from tuner.graph.operators.base import Operator

# It gives the names of the node's results.
Converter: TypeAlias = "Callable[[Call], str | Sequence[str]]"

_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
}
SMALL_DTYPES = {
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
    25: "uint2",
    26: "int2",
}
_OTHER_DTYPES = {8: "string", 14: "complex64", 15: "complex128"}


@dataclass(frozen=True)
class OnnxNode:
    """An optional input or output that is left out has an empty name."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    message: Any = None


@dataclass(frozen=True)
class Branch:
    """A graph in a node's attribute. That node's inputs include what it reads from outside."""

    constants: Mapping[str, Data]
    nodes: Sequence[OnnxNode]
    outputs: Sequence[str]
    inputs: Sequence[str]


class Call(Builder):
    """A node as its converter sees it.

    `read` collects the inputs and attributes that the converter has asked for. Whatever else the
    node has might change its meaning, so it is refused.
    """

    def __init__(self, node: OnnxNode, opset: int) -> None:
        super().__init__(node.name, next(filter(None, node.outputs), ""))
        self.node, self.opset, self.read = node, opset, set[int | str]()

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
        return tuple(value) if isinstance(value, list) else value

    def only(self, name: str, *supported: object) -> Any:
        """An attribute that must have one of these values. The first is its default."""
        value = self.attribute(name, supported[0])
        if value not in supported:
            raise ModelError(f"{name}={value!r} is not supported")
        return value

    def has(self, position: int) -> bool:
        return any(self.node.inputs[position : position + 1])

    def optional(self, position: int) -> str:
        self.read.add(position)
        return self.node.inputs[position] if self.has(position) else ""

    def input(self, position: int) -> str:
        if not self.has(position):
            raise ModelError(f"it lacks input {position}")
        return self.optional(position)

    def numbers(self, position: int, attribute: str, dtype: str = "int64") -> str:
        """An optional input, which older opsets give as an attribute."""
        if self.has(position) or (given := self.attribute(attribute, None)) is None:
            return self.optional(position)
        return self.constant(np.array(given, dtype))

    def operands(self, operator: Operator) -> list[str]:
        """As many of its inputs as the operator takes."""
        return [*map(self.optional, range(operator.most_operands() or len(self.node.inputs)))]

    def apply(self, operator: Operator) -> str:
        return self.emit(operator, *self.operands(operator))


def type_name(code: int) -> str:
    return (_DTYPES | SMALL_DTYPES | _OTHER_DTYPES).get(code, str(code))


def dtype_named(code: int) -> str:
    """NumPy's name for one of ONNX's element types."""
    if code not in _DTYPES:
        raise ModelError(f"the element type {type_name(code)} is not supported")
    return _DTYPES[code]


def any_dtype_named(code: int) -> str:
    """It may also be one of those that no kernel computes in."""
    return SMALL_DTYPES.get(code) or dtype_named(code)


def dtype_code(name: str) -> int:
    return next(code for code, own in _DTYPES.items() if own == name)
