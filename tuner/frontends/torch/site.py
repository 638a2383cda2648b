"""One ATen node while it is translated: its operands, and the nodes that stand for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import fx

from registry.workload.scalar.dtypes import is_half, is_integer, limits
from registry.workload.scalar.index import Extent, Index, as_extent, as_index
from registry.workload.scalar.value import Operand
from tuner.frontends.onnx.node import Call, Converter, Node, dtype_code
from tuner.frontends.torch.values import dtype_name
from tuner.graph.data import Data, size_array
from tuner.graph.errors import CHECK, ModelError
from tuner.graph.operators import checks
from tuner.graph.pointwise import pointwise
from tuner.graph.view import View
from tuner.runtime.memory import Array

# It takes a site and the operator's arguments by name, and gives the names of its results.
Translator: TypeAlias = Callable[..., str | Sequence[str]]


class Values(Protocol):
    """What is known of the nodes before a site. `unflattened` has the products whose leading axes
    PyTorch merges: the name of each as it was before that, and its shape."""

    unflattened: dict[fx.Node, tuple[str, list[Extent]]]

    def name_of(self, node: fx.Node) -> str: ...

    def extent(self, size: Any) -> Extent: ...


class Site:
    """Between operators, values of 16 bits are held in float32, as they are for ONNX files."""

    def __init__(self, node: fx.Node, values: Values) -> None:
        self.node, self.values = node, values
        self.label = f"%{node.name}"  # Starts the names of its values.
        self.nodes: list[Node] = []
        self.constants: dict[str, Data] = {}
        self.checks: list[str] = []  # Results that nothing reads, of nodes that must run
        result: Any = node.meta.get("val")
        self.result = result[0] if isinstance(result, tuple | list) else result

    @property
    def dtype(self) -> str:
        """What its first result is computed in."""
        return working(self.result.dtype)

    @property
    def shape(self) -> list[Extent]:
        return list(map(self.values.extent, self.result.shape))

    def shape_of(self, x: fx.Node) -> list[Extent]:
        return list(map(self.values.extent, like(x).shape))

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.emit_several(1, op, *inputs, **attributes)[0]

    def emit_several(
        self,
        count: int,
        op: str,
        *inputs: str,
        converter: Converter | None = None,
        narrow: bool = False,
        **attributes: Any,
    ) -> tuple[str, ...]:
        """With `narrow`, it is a product whose operands are rounded as its result is."""
        name, own = self.node.name, dtype_name(self.result.dtype) if narrow else ""
        outputs = tuple(f"{self.label}:{len(self.nodes)}.{n}" for n in range(count))
        precision = own if is_half(own) else None
        self.nodes.append(
            Node(op, name, inputs, outputs, attributes, self.node, converter, precision)
        )
        return outputs

    def map(self, function: Callable[..., Operand], *inputs: str) -> str:
        """A function of elements, for which ONNX has no operator."""
        label = self.node.name.rstrip("_0123456789").lstrip("_") or "map"

        def convert(call: Call) -> View:
            return pointwise(function, *call.assume.matched(call.all), name=label)

        return self.emit("Map", *inputs, converter=convert)

    def check(self, message: str, holds: Callable[..., Operand], name: str, *sizes: Any) -> None:
        """A call fails unless `holds(element, *sizes)` for each element of the value."""

        def convert(call: Call) -> Data:
            given = call.needed(1)
            stage = checks.require_all(call.assume, lambda x: holds(x, *given), call.data(0))
            return np.array(True) if stage is None else stage

        self._unread(CHECK + message, convert, name, self.sizes(sizes))

    def check_size(self, name: str, slack: Extent) -> None:
        """A call fails if this size is negative."""

        def convert(call: Call) -> Data:
            (size,) = map(as_index, call.needed(0))
            gains = Index({term: n for term, n in size.terms.items() if n > 0}, max(size.const, 0))
            call.assume.at_most(as_extent(gains - size), as_extent(gains))
            return np.array(True)

        self._unread(name, convert, self.sizes([slack]))

    def require_elements(self, sizes: Sequence[Extent]) -> None:
        """PyTorch refuses the operator if one of these is 0."""
        require(0 not in sizes, "an axis without elements")
        for size in dict.fromkeys(n for n in sizes if not isinstance(n, int)):
            self.check_size(self.node.name, size - 1)

    def _unread(self, name: str, converter: Converter, *inputs: str) -> None:
        self.checks += self.emit_several(1, "Check", *inputs, converter=converter)
        self.nodes[-1] = replace(self.nodes[-1], name=name)

    def constant(self, data: Data) -> str:
        self.constants[name := f"{self.label}#{len(self.constants)}"] = data
        return name

    def sizes(self, sizes: Sequence[Any]) -> str:
        return self.constant(size_array(list(map(self.values.extent, sizes))))

    def tensor(self, x: Any, dtype: str | None = None) -> str:
        """An operand, which may be a number or a size. None is one that is left out."""
        if x is None:
            return ""
        if not isinstance(x, fx.Node):
            return self.constant(_number(x, dtype or self.dtype))
        if isinstance(like(x), torch.Tensor):
            name, own = self.values.name_of(x), working(like(x).dtype)
        else:
            name, own = self.constant(size_array([self.values.extent(x)], ())), "int64"
        return name if dtype in (None, own) else self.cast(name, str(dtype))

    def typed(self, x: Any) -> str:
        """An operand in the type of the result."""
        return self.tensor(x, self.dtype)

    def rounded(self, x: Any, dtype: torch.dtype) -> str:
        """An operand with the digits that PyTorch has of it, for an operator that a last digit may
        decide."""
        if not is_half(name := dtype_name(dtype)):
            return self.tensor(x, name)
        return self.cast(self.tensor(x, None if isinstance(x, fx.Node) else "float32"), name)

    def cast(self, name: str, dtype: str) -> str:
        return self.emit("Cast", name, to=dtype_code(dtype))

    def reshaped(self, name: str, shape: Sequence[Any]) -> str:
        return self.emit("Reshape", name, self.sizes(shape), allowzero=1)

    def number(self, x: Any) -> Any:
        if isinstance(x, fx.Node):
            raise ModelError("one of its settings is not a constant")
        return x


def like(x: Any) -> Any:
    """A tensor without data that has the operand's shape and type; or the number itself."""
    return x.meta.get("val") if isinstance(x, fx.Node) else x


def operator_name(node: fx.Node) -> str:
    """Without its overload, or its library if that is ATen. Other functions have none."""
    if not isinstance(target := node.target, torch._ops.OpOverload):
        return ""
    return f"{target.namespace}.{target.overloadpacket.__name__}".removeprefix("aten.")


def arguments(node: fx.Node) -> dict[str, Any]:
    """All of an operator's, by name, defaults included. The first operand is `x`."""
    found = {}
    for n, argument in enumerate(node.target._schema.arguments):  # type: ignore[union-attr]
        value = (
            node.args[n]
            if n < len(node.args)
            else node.kwargs.get(argument.name, argument.default_value)
        )
        found["x" if argument.name in ("self", "input") else argument.name] = value
    return found


def _number(x: Any, dtype: str) -> Array:
    require(isinstance(x, bool | int | float), f"an operand of type {type(x).__name__}")
    if is_integer(dtype):
        least, most = limits(dtype)
        require(least <= x <= most, f"the number {x} beside values of type {dtype}")
    with np.errstate(over="ignore"):
        return np.array(x, dtype)


def working(dtype: torch.dtype) -> str:
    return "float32" if is_half(name := dtype_name(dtype)) else name


def require(condition: object, what: str) -> None:
    if not condition:
        raise ModelError(f"{what} is not supported")
