"""The narrow factors of a product: what they read, and which values they can take."""

from __future__ import annotations

from typing import NamedTuple

from registry.schedule.flow import Definition
from registry.workload.scalar.dtypes import is_integer, limits
from registry.workload.scalar.expr import Const, Expr, Load, Op, loads
from registry.workload.scalar.index import Index, Var, as_index
from registry.workload.scalar.ranges import bounds

_READ_AS_THEY_ARE = {"int32": ("uint8", "int8"), "float32": ("bfloat16",)}


class Factor(NamedTuple):
    """`value` has the type of the sum, and `dtype` holds it too. It is a cast of `read`, or else is
    worked out from constants, and is one of the `2 ** bits` whole numbers from `least` on."""

    value: Expr
    dtype: str
    read: Load | None = None
    least: int = 0
    bits: int = 8

    @property
    def constant(self) -> bool:
        return all(node.source.constant for node in loads(self.value))


def factors_of(stage: Definition) -> tuple[Factor, Factor] | None:
    """If the stage sums products of two 8-bit values in `int32`, or of two `bfloat16` reads."""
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
        case Op("cast", (Load(_, indices, dtype) as read,)) if all(
            isinstance(i, Index) for i in indices
        ):
            return (
                Factor(value, dtype, read)
                if dtype in _READ_AS_THEY_ARE.get(value.dtype, ())
                else None
            )
    fixed = all(isinstance(var.extent, int) for var in value.vars)
    if value.dtype != "int32" or not fixed or not loads(value) or not Factor(value, "").constant:
        return None
    least, most = _range(value)
    if bits := next((n for n in (2, 4) if most - least < 1 << n), 0):
        return Factor(value, "uint8", None, int(least), bits)
    fitting = (t for t in ("uint8", "int8") if limits(t)[0] <= least and most <= limits(t)[1])
    return next((Factor(value, dtype) for dtype in fitting), None)


def _range(node: Expr) -> tuple[float, float]:
    """The least and greatest value of an integer."""
    whole = limits(node.dtype)
    if isinstance(node, Const):
        return node.value, node.value
    if isinstance(node, Index):
        return bounds(node)
    if not isinstance(node, Op) or not is_integer(node.args[-1].dtype):
        return whole
    (a, b), (c, d) = (_range(x) for x in (node.args[node.op == "where"], node.args[-1]))
    match node.op:
        case "cast" | "where":
            low, high = min(a, c), max(b, d)
        case "add":
            low, high = a + c, b + d
        case "sub":
            low, high = a - d, b - c
        case "mul":
            low, high = min(corners := (a * c, a * d, b * c, b * d)), max(corners)
        case "bitand" if a >= 0 or c >= 0:
            low, high = 0, min(top for bottom, top in ((a, b), (c, d)) if bottom >= 0)
        case "bitxor" | "bitor" if a >= 0 and c >= 0 and max(b, d) < 1 << 32:
            low, high = 0, (1 << int(max(b, d)).bit_length()) - 1
        case "shr" if 0 <= c < 64:
            low, high = min(a // 2**c, 0), max(b // 2**c, 0)
        case "floordiv" if c > 0:
            low, high = min(a // c, 0), max(b // c, 0)
        case "mod" if c > 0:
            low, high = 0, d - 1
        case _:
            return whole
    return (low, high) if whole[0] <= low and high <= whole[1] else whole
