"""One ATen node while it is translated: its operands, and the nodes that stand for it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import fx

from registry.errors import ModelError
from registry.workload.scalar.dtypes import is_half, is_integer, limits
from registry.workload.scalar.index import Extent
from tuner.frontends.torch.values import dtype_name, is_plain
from tuner.graph.builder import Builder
from tuner.graph.data import size_array
from tuner.graph.graph import Region
from tuner.graph.operators.checks import CheckSize, OfSize
from tuner.graph.operators.elementwise import Cast
from tuner.graph.operators.movement import Reshape
from tuner.runtime.memory import Array

# It takes a site and the operator's arguments by name, and gives the names of its results.
Translator: TypeAlias = Callable[..., str | Sequence[str]]


class Values(Protocol):
    """What is known of the nodes before a site. `unflattened` has the products whose leading axes
    PyTorch merges: the name of each as it was before that, and its shape."""

    unflattened: dict[fx.Node, tuple[str, list[Extent]]]

    def name_of(self, node: fx.Node) -> str: ...

    def extent(self, size: Any) -> Extent: ...

    def slack(self, holds: Any) -> Extent:
        """A size that is negative just where this condition on sizes fails."""

    def new_dim(self, node: fx.Node, size: Any) -> str | None:
        """The name of a size that first shows in the node's results. None for any other."""

    def region(self, node: fx.Node, graph: fx.Node, operands: Sequence[Any]) -> Region:
        """One of the node's graphs, on operands that are nodes or the names of values."""


class Site(Builder):
    """Between operators, values of 16 bits are held in float32."""

    def __init__(self, node: fx.Node, values: Values, prefix: str = "") -> None:
        super().__init__(_label(node), prefix or f"%{node.name}")
        self.node, self.values = node, values
        result: Any = node.meta.get("val")
        self.result = result[0] if isinstance(result, tuple | list) else result

    @property
    def precision(self) -> str | None:
        """That of a product whose operands are rounded as its result is."""
        return name if is_half(name := dtype_name(self.result.dtype)) else None

    @property
    def dtype(self) -> str:
        """What its first result is computed in."""
        return working(self.result.dtype)

    @property
    def shape(self) -> list[Extent]:
        return list(map(self.values.extent, self.result.shape))

    def shape_of(self, x: fx.Node) -> list[Extent]:
        return list(map(self.values.extent, like(x).shape))

    def require_elements(self, sizes: Sequence[Extent]) -> None:
        """PyTorch refuses the operator if one of these is 0."""
        require(0 not in sizes, "an axis without elements")
        for size in dict.fromkeys(n for n in sizes if not isinstance(n, int)):
            self.emit(CheckSize(), self.sizes([size - 1]))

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

    def measured(self, name: str, value: Any) -> str:
        """A result whose sizes come from data, with those that PyTorch has for it."""
        require(is_plain(value), "a result of this type")
        for axis, size in enumerate(value.shape):
            new = self.values.new_dim(self.node, size)
            name = self.emit(OfSize(axis, new), name, "" if new else self.sizes([size]))
        return name

    def cast(self, name: str, dtype: str) -> str:
        return self.emit(Cast(dtype), name)

    def reshaped(self, name: str, shape: Sequence[Any]) -> str:
        return self.emit(Reshape(), name, self.sizes(shape))

    def number(self, x: Any) -> Any:
        if isinstance(x, fx.Node):
            raise ModelError("one of its settings is not a constant")
        return x


def _label(node: fx.Node) -> str:
    """With the path of its module, by which users match layers: `encoder.attention.addmm_3`."""
    path = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("",))[0]
    return f"{path}.{node.name}" if re.fullmatch(r"[\w.]{1,120}", path) else node.name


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
