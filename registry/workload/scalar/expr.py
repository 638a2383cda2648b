"""Scalar expressions: four node types, immutable and interned, shared by workloads and loop IR.

An `Op`'s arguments already have the right types: promotion is the business of `te`.

| Operation | Meaning |
|---|---|
| add sub mul neg abs | integers wrap |
| div exp log sqrt tanh erf sin cos floor round | floats only; `round` goes to the even neighbour |
| tf32 | `float32` only: to 11 significant bits, with halves away from zero |
| floordiv mod | as in NumPy: toward minus infinity, and 0 for an integer divisor of 0 |
| max min | NaN if either is NaN |
| bitand bitor bitxor shl shr | integers only; a count outside the width shifts every bit out |
| lt le eq ne, and or not | give `bool` |
| where | reads only the branch that it takes |
| cast | floats go to integers toward zero, saturating, and NaN goes to 0 |
| bits | a `float32` or `float64` as the signed integer that has its bits |
| checked(i, n) | an `int64` read from data, as an index into n elements |
| fma(a, b, c) | `a * b + c`, with the product rounded or not; never in a workload |
| decay | `exp` of what is at most 0, which may give 0 for a denormal; never in a workload |
| state, scan, and `UPDATES` | only as the whole body of a stage: see `scans.py` and `updates.py` |

A `checked` index counts from the end if it is negative, and out of range is an error at run time.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from registry.workload.scalar.dtypes import held
from registry.workload.scalar.index import Atom, Index, Var

COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
BITWISE = frozenset({"bitand", "bitor", "bitxor", "shl", "shr"})
COMMUTATIVE = {"add", "mul", "max", "min", "eq", "ne", "and", "or"} | BITWISE - {"shl", "shr"}
TRANSCENDENTAL = frozenset({"exp", "log", "tanh", "erf", "sin", "cos"})
BY_LANES = frozenset({"floordiv", "mod"})  # No CPU has these for vectors.
UPDATES = {f"{how}_at": how for how in ("set", "add", "mul", "min", "max")}


class Source(Protocol):
    """What a load reads: a workload's tensor, or a buffer of the loop IR."""

    @property
    def name(self) -> str: ...

    @property
    def dtype(self) -> str: ...


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Const:
    value: int | float
    dtype: str

    @property
    def vars(self) -> frozenset[Var]:
        return frozenset()


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Load:
    """One element. Each index is an `Index`, or a `checked` operation if it comes from data."""

    source: Any
    indices: tuple[Expr, ...]
    dtype: str
    vars: frozenset[Var]


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True)
class Op:
    op: str
    args: tuple[Expr, ...]
    dtype: str
    vars: frozenset[Var]


Expr: TypeAlias = Index | Const | Load | Op

_interned: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


def const(value: int | float, dtype: str) -> Const:
    """A literal, rounded or wrapped to what its type can hold."""
    value = held(value, dtype)
    key = (repr(value), dtype)  # By text, so that -0.0 is not 0.0 and NaN is itself.
    node: Const = _interned.get(key) or _interned.setdefault(key, Const(value, dtype))
    return node


TRUE, FALSE = const(True, "bool"), const(False, "bool")


def load(source: Source, indices: tuple[Expr, ...]) -> Load:
    key = (source, indices)
    node: Load = _interned.get(key) or _interned.setdefault(
        key, Load(source, indices, source.dtype, _vars(indices))
    )
    return node


def op(name: str, *args: Expr, dtype: str | None = None) -> Expr:
    """An operation, folded where its conditions or indices are constant. `dtype` is for `cast`."""
    first = args[0]
    if name == "cast":
        assert dtype is not None
        if first.dtype == dtype:
            return first
        if isinstance(first, Index) and first.is_const:
            return const(first.const, dtype)
    elif name in COMPARISONS:
        dtype, second = "bool", args[1]
        if isinstance(first, Index) and isinstance(second, Index) and first.terms == second.terms:
            return TRUE if COMPARISONS[name](first.const, second.const) else FALSE
    elif name == "where":
        if isinstance(first, Const):
            return args[1] if first.value else args[2]
        dtype = args[1].dtype
    elif name == "not" and isinstance(first, Const):
        return FALSE if first.value else TRUE
    elif name in ("and", "or"):
        for known, other in (args, args[::-1]):
            if isinstance(known, Const):
                return other if bool(known.value) == (name == "and") else known
    key = (name, args, dtype or first.dtype)
    node: Op = _interned.get(key) or _interned.setdefault(key, Op(*key, _vars(args)))
    return node


def all_of(conditions: list[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = op("and", result, condition)
    return result


def children(expr: Expr) -> tuple[Expr, ...]:
    return expr.args if isinstance(expr, Op) else expr.indices if isinstance(expr, Load) else ()


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every distinct node once, parents first, left to right."""
    seen: set[Expr] = set()
    stack = list(reversed(roots))
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            yield node
            stack.extend(reversed(children(node)))


def unconditional(*roots: Expr) -> list[Expr]:
    """The nodes that are always evaluated, being in no branch of a `where`."""
    seen: dict[Expr, None] = {}
    stack = list(roots)
    while stack:
        if (node := stack.pop()) not in seen:
            seen[node] = None
            stack += children(node)[: 1 if isinstance(node, Op) and node.op == "where" else None]
    return list(seen)


def loads(*roots: Expr) -> list[Load]:
    return list(dict.fromkeys(read for root in roots for read in _loads_of(root)))


@functools.lru_cache(maxsize=2048)
def _loads_of(root: Expr) -> tuple[Load, ...]:
    return tuple(node for node in walk(root) if isinstance(node, Load))


def divisors(*roots: Expr) -> dict[Var, int]:
    """The variables that an index divides by a number, as it does a group's channels."""
    terms = (term for node in walk(*roots) if isinstance(node, Index) for term in node.terms)
    quotients = (term.args for term in terms if isinstance(term, Atom) and term.op == "div")
    return {a.var: b.const for a, b in quotients if a.var and b.is_const}


def transform(
    expr: Expr,
    after: Callable[[Expr], Expr],
    before: Callable[[Expr], Expr | None] = lambda _: None,
) -> Expr:
    """Rebuild from the leaves up, through `after`. `before` may answer for a whole subtree."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        result = done.get(node)
        if result is None:
            result = before(node)
            done[node] = result = after(rebuild(node)) if result is None else result
        return result

    def rebuild(node: Expr) -> Expr:
        if isinstance(node, Load):
            return load(node.source, tuple(map(visit, node.indices)))
        if not isinstance(node, Op):
            return node
        if node.op == "where" and isinstance(condition := visit(node.args[0]), Const):
            return visit(node.args[1 if condition.value else 2])
        return op(node.op, *map(visit, node.args), dtype=node.dtype)

    return visit(expr)


def substitute(expr: Expr, values: Mapping[Var, Index | int]) -> Expr:
    def before(node: Expr) -> Expr | None:
        if isinstance(node, Index):
            return node.substitute(values)
        return node if node.vars.isdisjoint(values) else None

    return transform(expr, lambda node: node, before)


def swapped(expr: Expr, old: Expr, new: Expr) -> Expr:
    return transform(expr, lambda node: node, lambda node: new if node is old else None)


def _vars(nodes: tuple[Expr, ...]) -> frozenset[Var]:
    return nodes[0].vars if len(nodes) == 1 else frozenset().union(*(n.vars for n in nodes))
