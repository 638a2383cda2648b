"""What a tensor is made of. The checks read this, and `tensor.py` builds on both."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from registry.workload.scalar.expr import Expr, loads
from registry.workload.scalar.index import Extent, Var
from registry.workload.scalar.printing import format_expr, format_type


@dataclass(frozen=True, eq=False, repr=False)
class TensorBase:
    """An input, or a stage that computes each of its elements from other tensors.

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

    @cached_property
    def producers(self) -> tuple[Self, ...]:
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

    @property
    def type_text(self) -> str:
        """As in a spec: `const.f32[2,3]`."""
        is_constant_input = self.constant and self.body is None
        return "const." * is_constant_input + format_type(self.dtype, self.shape)

    def __repr__(self) -> str:
        return f"{self.name}: {self.type_text}" if self.name else self.type_text

    def __str__(self) -> str:
        if self.body is None:
            return repr(self)
        body = format_expr(self.body)
        if self.reducer:
            over = ", ".join(f"{axis} < {axis.extent}" for axis in self.reduce_axes)
            body = f"{self.reducer}({body} for {over})"
        return f"{self!r} = [{', '.join(axis.name for axis in self.axes)}] -> {body}"
