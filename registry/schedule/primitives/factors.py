"""The narrow factors of a product: what they read, and which values they can take."""

from __future__ import annotations

from typing import NamedTuple

from registry.schedule.flow import Definition, is_regular
from registry.workload.scalar.expr import Expr, Load, Op, loads
from registry.workload.scalar.extremes import byte_type, value_range
from registry.workload.scalar.index import Index, Var, as_index

_READ_AS_THEY_ARE = {"int32": ("uint8", "int8", "int16"), "float32": ("bfloat16",)}


class Factor(NamedTuple):
    """`value` has the type of the sum, and `dtype` holds it too. It is a cast of `read`, or else is
    worked out from constants, and is one of the `2 ** bits` whole numbers from `least` on."""

    value: Expr
    dtype: str
    read: Load | None = None
    least: int = 0
    bits: int = 8

    @property
    def range(self) -> tuple[float, float]:
        """Of an integer. A constant may have been clipped by the stage that it is read from."""
        source = self.read.source if self.read else None
        return value_range(
            source.body
            if source and source.constant and source.body and not source.reducer
            else self.value
        )

    @property
    def constant(self) -> bool:
        return all(node.source.constant for node in loads(self.value))


def factors_of(stage: Definition) -> tuple[Factor, Factor] | None:
    """If the stage sums products of two integers of up to 16 bits in `int32`, or in `bfloat16`."""
    match stage.body:
        case Op("mul", (a, b)) if stage.tensor.reducer == "sum" and not stage.term_guards:
            if (first := _factor(a)) and (second := _factor(b)) and (first.read or second.read):
                return first, second
    return None


def can_group(factor: Factor, axis: Var, terms: int) -> bool:
    """Whether one index is `start + axis`, where words that begin at `start` hold nothing else."""
    if factor.read is None:
        return axis in factor.value.vars and isinstance(axis.extent, int)
    moving = [i for i in factor.read.indices if axis in i.vars and isinstance(i, Index)]
    if len(moving) != 1 or moving[0].stride(axis) != 1:
        return False
    start, extent = moving[0] - axis.index, axis.extent
    if start == as_index(0):
        return True
    steps = (*start.terms.values(), start.const)
    return isinstance(extent, int) and all(n % terms == 0 for n in (*steps, extent))


def _factor(value: Expr) -> Factor | None:
    match value:
        case Op("cast", (Load(dtype=dtype) as read,)) if is_regular(read):
            is_narrow = dtype in _READ_AS_THEY_ARE.get(value.dtype, ())
            return Factor(value, dtype, read) if is_narrow else None
    fixed = all(isinstance(var.extent, int) for var in value.vars)
    if value.dtype != "int32" or not fixed or not loads(value) or not Factor(value, "").constant:
        return None
    least, most = value_range(value)
    if bits := next((n for n in (2, 4) if most - least < 1 << n), 0):
        return Factor(value, "uint8", None, int(least), bits)
    return Factor(value, byte) if (byte := byte_type(value)) else None
