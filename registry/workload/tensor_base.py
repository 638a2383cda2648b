"""What a tensor is made of. The checks read this, and `tensor.py` builds on both."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Expr, Load, Op, children, loads
from registry.workload.scalar.index import Extent, Var
from registry.workload.scalar.printing import format_expr, format_type


@dataclass(frozen=True, eq=False, repr=False)
class TensorBase:
    """An input, or a stage that computes each of its elements from other tensors.

    `body` is None for an input. In a reduction it is the expression being reduced, and
    `reducer` is a name in `REDUCERS`. It is `update` or `scan` for a stage that `is_sequential`.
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
        """Of its loops: the shape, then the extents of the reduction axes."""
        spatial = () if self.is_sequential else self.shape
        return (*spatial, *(a.extent for a in self.reduce_axes if a.extent is not None))

    @property
    def static_elements(self) -> int:
        """How many elements it has, if each dynamic size is taken as 1."""
        return math.prod(size for size in self.shape if isinstance(size, int))

    @property
    def static_bytes(self) -> int:
        return self.static_elements * ITEM_BYTES[self.dtype]

    @property
    def is_sequential(self) -> bool:
        """Whether it is an update or a scan's result, whose elements no expression gives."""
        return self.reducer in ("update", "scan")

    @property
    def is_state(self) -> bool:
        return isinstance(self.body, Op) and self.body.op == "state"

    @property
    def listed(self) -> list[Self]:
        """The tensors in the body of a scan's result."""
        assert self.body is not None
        return [node.source for node in children(self.body) if isinstance(node, Load)]

    @cached_property
    def states(self) -> frozenset[Self]:
        """The states with which it changes. If there are any, it is part of a scan's step."""
        found = frozenset[Self]().union(*(source.states for source in self.producers))
        if self.reducer == "scan":
            return found.difference(self.listed[: 1 + len(self.listed) // 2])
        return found | {self} if self.is_state else found

    @cached_property
    def dims(self) -> frozenset[Var]:
        """The dimensions in its extents and its body."""
        every = (*self.shape, *self.extents, self.body)
        parts = [e for e in every if e is not None and not isinstance(e, int)]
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
        if self.reducer == "scan":
            final, counter, *rest = (x.name for x in self.listed)
            changes = ", ".join(map(" <- ".join, zip(rest, rest[len(rest) // 2 :], strict=False)))
            return f"{self!r} = {final} after ({changes}) for {counter} < {self.extents[0]}"
        body = format_expr(self.body)
        over = ", ".join(f"{axis} < {axis.extent}" for axis in self.reduce_axes)
        if self.reducer == "update":
            return f"{self!r} = {body}" + (over and f" for {over}")
        if self.reducer:
            body = f"{self.reducer}({body} for {over})"
        return f"{self!r} = [{', '.join(axis.name for axis in self.axes)}] -> {body}"
