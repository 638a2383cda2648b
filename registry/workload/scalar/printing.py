"""Expressions and shapes as people read them."""

from __future__ import annotations

from collections.abc import Iterable

from registry.workload.scalar.dtypes import SHORT_NAMES, held, is_float
from registry.workload.scalar.expr import Const, Expr, Load
from registry.workload.scalar.index import Extent, Index

# Each operator's symbol, and how tightly it binds in Python.
_INFIX = {
    "lt": ("<", 0),
    "le": ("<=", 0),
    "eq": ("==", 0),
    "ne": ("!=", 0),
    "or": ("|", 1),
    "and": ("&", 3),
    "bitor": ("|", 1),
    "bitxor": ("^", 2),
    "bitand": ("&", 3),
    "shl": ("<<", 4),
    "shr": (">>", 4),
    "add": ("+", 5),
    "sub": ("-", 5),
    "mul": ("*", 6),
    "div": ("/", 6),
    "floordiv": ("//", 6),
    "mod": ("%", 6),
}
_PREFIX = {"neg": "-", "not": "~"}
_SUM, _TIGHTEST = 5, 7
# Shared subexpressions are written out each time, which can double the text at every level.
_LONGEST = 2000


def format_type(dtype: str, shape: Iterable[Extent]) -> str:
    """As in a spec: `f32[2,3]`."""
    return f"{SHORT_NAMES.get(dtype, dtype)}[{','.join(map(str, shape)) or '()'}]"


def format_expr(expr: Expr) -> str:
    done: dict[Expr, tuple[str, int]] = {}

    def text(node: Expr, at_least: int = 0) -> str:
        if node not in done:
            written, strength = write(node)
            done[node] = written if len(written) <= _LONGEST else written[:_LONGEST] + "…", strength
        written, strength = done[node]
        return written if strength >= at_least else f"({written})"

    def write(node: Expr) -> tuple[str, int]:
        if isinstance(node, Index):
            return str(node), _TIGHTEST if node.var or node.is_const else _SUM
        if isinstance(node, Const):
            return _literal(node), _TIGHTEST
        if isinstance(node, Load):
            return f"{node.source.name or 'input'}[{', '.join(map(text, node.indices))}]", _TIGHTEST
        if node.op in _INFIX:
            symbol, strength = _INFIX[node.op]
            left, right = node.args
            return f"{text(left, max(strength, 1))} {symbol} {text(right, strength + 1)}", strength
        if node.op in _PREFIX:
            return _PREFIX[node.op] + text(node.args[0], _TIGHTEST), _TIGHTEST
        name = node.dtype if node.op == "cast" else node.op
        return f"{name}({', '.join(map(text, node.args))})", _TIGHTEST

    return text(expr)


def _literal(node: Const) -> str:
    if is_float(node.dtype) and node.dtype != "float64":
        for digits in range(6, 10):
            short = float(f"{node.value:.{digits}g}")
            if held(short, node.dtype) == node.value:
                return repr(short)
    return repr(node.value)
