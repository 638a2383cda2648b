"""The values that an integer expression can take, whatever it reads."""

from __future__ import annotations

from registry.workload.scalar.dtypes import is_integer, limits
from registry.workload.scalar.expr import Const, Expr, Op
from registry.workload.scalar.index import Index
from registry.workload.scalar.ranges import bounds


def value_range(node: Expr) -> tuple[float, float]:
    """The least and greatest value of an integer."""
    whole = limits(node.dtype)
    if isinstance(node, Const):
        return node.value, node.value
    if isinstance(node, Index):
        return bounds(node)
    if not isinstance(node, Op) or not is_integer(node.args[-1].dtype):
        return whole
    (a, b), (c, d) = (value_range(x) for x in (node.args[node.op == "where"], node.args[-1]))
    match node.op:
        case "cast" | "where":
            low, high = min(a, c), max(b, d)
        case "add":
            low, high = a + c, b + d
        case "sub":
            low, high = a - d, b - c
        case "max" | "min":
            pick = max if node.op == "max" else min
            low, high = pick(a, c), pick(b, d)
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


def byte_type(node: Expr) -> str | None:
    """The 8-bit type that holds every value of an integer, if there is one."""
    least, most = value_range(node)
    fitting = (t for t in ("uint8", "int8") if limits(t)[0] <= least and most <= limits(t)[1])
    return next(fitting, None)
