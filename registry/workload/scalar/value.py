"""The scalars that users compute with: Python's operators and NumPy's promotion over `expr`."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from registry.errors import WorkloadError
from registry.workload.scalar import index
from registry.workload.scalar.dtypes import (
    is_float,
    is_half,
    is_integer,
    limits,
    promote,
)
from registry.workload.scalar.expr import Const, Expr, Op, const, op
from registry.workload.scalar.index import Index, as_index
from registry.workload.scalar.printing import format_expr
from registry.workload.scalar.ranges import bounds

Operand: TypeAlias = "Value | Index | int | float"
_Method: TypeAlias = "Callable[[Value, Operand], Value]"

_ON_INDICES: dict[str, Callable[[Index, Index], Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": index.minimum,
    "max": index.maximum,
}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def as_value(operand: object) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Index):
        return Value(operand, weak=True)
    if isinstance(operand, bool):
        return Value(const(operand, "bool"))
    if isinstance(operand, numbers.Integral):
        if not _fits(int(operand), "int64"):
            raise WorkloadError("an integer literal does not fit in 64 bits; write it as a float")
        return Value(as_index(int(operand)), weak=True)
    if isinstance(operand, numbers.Real):
        return Value(const(float(operand), "float64"), weak=True)
    is_array = hasattr(operand, "__array__")
    hint = "; an array comes in through te.placeholder(..., constant=True)" if is_array else ""
    raise WorkloadError(
        f"expected a number, an axis or one element of a tensor, such as A[i, j], "
        f"but got {type(operand).__name__}{hint}"
    )


def convert(value: Value, dtype: str) -> Expr:
    """`value` in another type. What is weak is computed in that type rather than cast to it."""
    return _retyped(value.expr, dtype, {}) if value.weak else cast(value.expr, dtype)


def settled(value: Value) -> Expr:
    """`value` once nothing else can give it a type: a weak float is `float32`."""
    return convert(value, "float32") if value.weak and is_float(value.dtype) else value.expr


def cast(node: Expr, dtype: str) -> Expr:
    if dtype == "bool" and node.dtype != "bool":
        return applied("ne", node, cast(as_index(0), node.dtype))
    if dtype != node.dtype and (is_half(dtype) or is_half(node.dtype)):
        node = const(node.value, "float32") if isinstance(node, Const) else node
        node = op("cast", node, dtype="float32")
        if isinstance(node, Const) and is_float(dtype):
            return const(node.value, dtype)
    return op("cast", node, dtype=dtype)


def applied(name: str, *args: Expr) -> Expr:
    """An operation on values of one type. On 16-bit floats it is float32's, rounded back."""
    if not is_half(dtype := args[0].dtype):
        return op(name, *args)
    result = op(name, *(cast(arg, "float32") for arg in args))
    return result if result.dtype == "bool" else cast(result, dtype)


def arithmetic(name: str, left: Operand, right: Operand) -> Value:
    a, b = as_value(left), as_value(right)
    weak = a.weak and b.weak
    if isinstance(a.expr, Index) and isinstance(b.expr, Index):
        result = _index_arithmetic(name, a.expr, b.expr)
        if result is not None:
            return Value(result, weak)
    dtype = _common_type(a, b)
    if name == "div" and not is_float(dtype):
        dtype = "float64"
    if dtype == "bool":
        if name not in _ON_BOOLS:
            raise WorkloadError(f"cannot apply '{name}' to two conditions; te.cast them first")
        name = _ON_BOOLS[name]
    return Value(applied(name, _operand(a, dtype), _operand(b, dtype)), weak)


def compare(name: str, left: Operand, right: Operand) -> Value:
    a, b = as_value(left), as_value(right)
    dtype = _common_type(a, b)
    if dtype == "bool":
        dtype = "uint8"
    if not is_float(dtype) and any(v.weak and not _always_fits(v.expr, dtype) for v in (a, b)):
        dtype = promote(dtype, "int64")
    return Value(applied(name, convert(a, dtype), convert(b, dtype)))


def logic(name: str, *operands: Operand) -> Value:
    return Value(op(name, *map(_condition, operands)))


def bitwise(name: str, left: Operand, right: Operand) -> Value:
    """On two conditions, `&`, `|` and `^` are logic."""
    a, b = as_value(left), as_value(right)
    if is_integer(a.dtype) and is_integer(b.dtype):
        dtype = _common_type(a, b)
        return Value(op(name, _operand(a, dtype), _operand(b, dtype)), a.weak and b.weak)
    if name in ("shl", "shr"):
        raise WorkloadError(f"only integers can be shifted, not {a.dtype} by {b.dtype}")
    if name == "bitxor":
        return compare("ne", *(Value(_condition(each)) for each in (a, b)))
    return logic(name.removeprefix("bit"), a, b)


def select(condition: Operand, then: Operand, otherwise: Operand) -> Value:
    a, b = as_value(then), as_value(otherwise)
    dtype = _common_type(a, b)
    chosen = op("where", _condition(condition), _operand(a, dtype), _operand(b, dtype))
    return Value(chosen, a.weak and b.weak)


def unary(name: str, operand: Operand) -> Value:
    value = as_value(operand)
    node = value.expr
    if name in ("floor", "round"):
        return Value(applied(name, node), value.weak) if is_float(node.dtype) else value
    if name not in ("neg", "abs"):
        dtype = node.dtype if is_half(node.dtype) else promote(node.dtype, "float32")
        return Value(applied(name, convert(value, dtype)), value.weak)
    if node.dtype == "bool":
        raise WorkloadError(f"cannot apply '{name}' to a condition; its opposite is ~condition")
    if isinstance(node, Index):
        return Value(-node if name == "neg" else index.maximum(node, -node), value.weak)
    return Value(applied(name, node), value.weak)


def _both_ways(build: Callable[[str, Any, Any], Value], name: str) -> tuple[_Method, _Method]:
    """An operator's method, and its reflection."""
    return lambda a, b: build(name, a, b), lambda a, b: build(name, b, a)


class Value:
    """One scalar of a computation. It is `weak` while only literals and axes have typed it."""

    __slots__ = ("expr", "weak")
    __array_ufunc__ = None  # A NumPy scalar on the left then defers to the operators below.

    def __init__(self, expr: Expr, weak: bool = False) -> None:
        self.expr = expr
        self.weak = weak

    @property
    def dtype(self) -> str:
        return self.expr.dtype

    __add__, __radd__ = _both_ways(arithmetic, "add")
    __sub__, __rsub__ = _both_ways(arithmetic, "sub")
    __mul__, __rmul__ = _both_ways(arithmetic, "mul")
    __truediv__, __rtruediv__ = _both_ways(arithmetic, "div")
    __floordiv__, __rfloordiv__ = _both_ways(arithmetic, "floordiv")
    __mod__, __rmod__ = _both_ways(arithmetic, "mod")
    __lt__, __gt__ = _both_ways(compare, "lt")
    __le__, __ge__ = _both_ways(compare, "le")
    __and__, __rand__ = _both_ways(bitwise, "bitand")
    __or__, __ror__ = _both_ways(bitwise, "bitor")
    __xor__, __rxor__ = _both_ways(bitwise, "bitxor")
    __lshift__, __rlshift__ = _both_ways(bitwise, "shl")
    __rshift__, __rrshift__ = _both_ways(bitwise, "shr")

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return compare("eq", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return compare("ne", self, other)

    def __invert__(self) -> Value:
        if is_integer(self.dtype):
            return self ^ Value(const(-1, self.dtype))
        return logic("not", self)

    def __neg__(self) -> Value:
        return unary("neg", self)

    def __abs__(self) -> Value:
        return unary("abs", self)

    def __pow__(self, exponent: int) -> Value:
        if not isinstance(exponent, numbers.Integral) or not 1 <= int(exponent) <= 16:
            raise WorkloadError(
                "** takes a whole exponent from 1 to 16; "
                "otherwise use te.sqrt(x), 1 / x or te.exp(y * te.log(x))"
            )
        return self if exponent == 1 else self ** (exponent - 1) * self

    def __bool__(self) -> NoReturn:
        raise WorkloadError(
            f"'{self}' has no truth value until the kernel runs. Instead of if, and, or, not, "
            "a < b < c, max and min, use te.where, &, |, ~, (a < b) & (b < c), te.maximum "
            "and te.minimum. Comparisons beside & and | need their parentheses."
        )

    def __repr__(self) -> str:
        return format_expr(self.expr)


def _index_arithmetic(name: str, a: Index, b: Index) -> Index | None:
    if name in _ON_INDICES:
        return _ON_INDICES[name](a, b)
    if name == "div":
        return None
    # The divisor of an Index is always positive; any other is left to general arithmetic.
    if b.is_const and b.const < 0:
        return -a // -b if name == "floordiv" else -(-a % -b)
    if bounds(b)[0] < 1 and any(var.kind != "dim" for var in b.vars):
        return None
    return a // b if name == "floordiv" else a % b


def _common_type(a: Value, b: Value) -> str:
    if a.weak == b.weak:
        return promote(a.dtype, b.dtype)
    strong, weak = (b, a) if a.weak else (a, b)
    outranks = strong.dtype == "bool" or (is_float(weak.dtype) and not is_float(strong.dtype))
    return weak.dtype if outranks else strong.dtype


def _operand(value: Value, dtype: str) -> Expr:
    node = value.expr
    if isinstance(node, Index) and node.is_const and not _fits(node.const, dtype):
        raise WorkloadError(
            f"the literal {node} does not fit in {dtype}; te.cast the other operand to a wider type"
        )
    return convert(value, dtype)


def _condition(operand: Operand) -> Expr:
    value = as_value(operand)
    if value.dtype != "bool":
        raise WorkloadError(
            f"'{value}' is not a condition. Compare it with something, and put each "
            "comparison in parentheses: (i >= 1) & (i < 9)."
        )
    return value.expr


def _retyped(node: Expr, dtype: str, done: dict[Expr, Expr]) -> Expr:
    if node.dtype == dtype:
        return node
    if is_half(dtype):
        return cast(_retyped(node, "float32", done), dtype)
    if node not in done:
        between_floats = is_float(node.dtype) and is_float(dtype)
        if isinstance(node, Const) and between_floats:
            done[node] = const(node.value, dtype)
        elif isinstance(node, Op) and node.op == "where":
            branches = (_retyped(arg, dtype, done) for arg in node.args[1:])
            done[node] = op("where", node.args[0], *branches)
        elif isinstance(node, Op) and between_floats:
            args = [_retyped(arg, dtype, done) for arg in node.args]
            done[node] = args[0] if node.op == "cast" else op(node.op, *args)
        else:
            done[node] = cast(node, dtype)
    return done[node]


def _fits(number: float, dtype: str) -> bool:
    least, most = limits(dtype)
    return least <= number <= most


def _always_fits(node: Expr, dtype: str) -> bool:
    if isinstance(node, Index) and node.is_const:
        return _fits(node.const, dtype)
    return dtype == "int64"
