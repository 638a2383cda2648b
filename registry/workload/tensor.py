"""A tensor: an input, or a stage that computes each of its elements from other tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from registry.errors import WorkloadError
from registry.workload.scalar.dtypes import is_float
from registry.workload.scalar.expr import Expr, load, loads, op
from registry.workload.scalar.index import Extent, Index, Var, as_index
from registry.workload.scalar.printing import format_expr, format_type
from registry.workload.scalar.value import Operand, Value, arithmetic, as_value, cast

_Method: TypeAlias = "Callable[[Tensor, Tensor | Index | float], Tensor]"


def _elementwise(function: Callable[..., Value], name: str, *operands: object) -> Tensor:
    from registry.workload.define import elementwise  # It builds tensors, so it imports this file.

    return elementwise(function, *operands, name=name)


def _operators(name: str) -> tuple[_Method, _Method]:
    def apply(a: object, b: object) -> Tensor:
        return _elementwise(lambda x, y: arithmetic(name, x, y), name, a, b)

    return apply, lambda self, other: apply(other, self)


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """Built by `te` and `ops`, which check it; this constructor does not.

    `body` is None for an input. In a reduction it is the expression being reduced, and
    `reducer` is a name in `REDUCERS`.
    """

    name: str
    shape: tuple[Extent, ...]
    dtype: str
    constant: bool = False
    axes: tuple[Var, ...] = ()
    reduce_axes: tuple[Var, ...] = ()
    reducer: str | None = None
    body: Expr | None = None

    __array_ufunc__ = None  # A NumPy scalar on the left then defers to the operators below.
    __iter__ = None  # Python would otherwise iterate through __getitem__, without end.

    @cached_property
    def producers(self) -> tuple[Tensor, ...]:
        """The tensors that this one reads, each once, in the order of its loads."""
        found = [] if self.body is None else loads(self.body)
        return tuple(dict.fromkeys(node.source for node in found))

    @property
    def extents(self) -> tuple[Extent, ...]:
        """The shape, then the extents of the reduction axes."""
        return (*self.shape, *(a.extent for a in self.reduce_axes if a.extent is not None))

    @cached_property
    def dims(self) -> frozenset[Var]:
        """The dimensions in its extents and its body."""
        parts = [e for e in (*self.extents, self.body) if e is not None and not isinstance(e, int)]
        return frozenset(var for part in parts for var in part.vars if var.kind == "dim")

    def __getitem__(self, key: Operand | tuple[Operand, ...]) -> Value:
        indices = key if isinstance(key, tuple) else (key,)
        if len(indices) != len(self.shape):
            raise WorkloadError(f"{self!r} takes {len(self.shape)} indices, not {len(indices)}")
        return Value(load(self, tuple(map(self._index, indices, self.shape))))

    def _index(self, operand: Operand, extent: Extent) -> Expr:
        node = as_value(operand).expr
        if isinstance(node, Index):
            return node
        if is_float(node.dtype) or node.dtype == "bool":
            raise WorkloadError(
                f"the index '{format_expr(node)}' into {self!r} is {node.dtype}, not an integer; "
                "divide with // or use te.cast"
            )
        return op("checked", cast(node, "int64"), as_index(extent))

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")

    def __neg__(self) -> Tensor:
        return _elementwise(lambda x: -x, "neg", self)

    def __repr__(self) -> str:
        kind = format_type(self.dtype, self.shape)
        kind = f"const.{kind}" if self.constant and self.body is None else kind
        return f"{self.name}: {kind}" if self.name else kind

    def __str__(self) -> str:
        if self.body is None:
            return repr(self)
        body = format_expr(self.body)
        if self.reducer:
            over = ", ".join(f"{axis} < {axis.extent}" for axis in self.reduce_axes)
            body = f"{self.reducer}({body} for {over})"
        return f"{self!r} = [{', '.join(axis.name for axis in self.axes)}] -> {body}"


def make_stage(
    name: str,
    axes: tuple[Var, ...],
    body: Expr,
    reducer: str | None = None,
    reduce_axes: tuple[Var, ...] = (),
) -> Tensor:
    """A stage whose shape, type and constness follow from its axes and body. Not checked."""
    shape = tuple(axis.extent for axis in axes if axis.extent is not None)
    read = loads(body)
    # What varies with a dimension cannot be computed once, ahead of the calls.
    constant = (
        bool(read)
        and all(node.source.constant for node in read)
        and all(isinstance(axis.extent, int) for axis in (*axes, *reduce_axes))
        and all(var.kind != "dim" for var in body.vars)
    )
    return Tensor(name, shape, body.dtype, constant, axes, reduce_axes, reducer, body)
