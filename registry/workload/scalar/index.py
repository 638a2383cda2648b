"""Integer expressions over axes and dimensions, kept as sums of terms.

Indices, extents and addresses are all an `Index`. Building one collects linear terms and folds
constants but never looks at ranges, so its structure does not depend on sizes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from registry.errors import WorkloadError

Kind: TypeAlias = Literal["spatial", "reduce", "dim"]
_serial = itertools.count()
_IN_NUMPY = {"mul": "multiply", "div": "floor_divide", "min": "minimum", "max": "maximum"}


@dataclass(frozen=True, eq=False, slots=True)
class Var:
    """An axis or a loop, from 0 to `extent`; or a dimension, which has no extent."""

    name: str
    extent: Extent | None
    kind: Kind = "spatial"
    serial: int = field(default_factory=_serial.__next__, repr=False)

    @property
    def index(self) -> Index:
        return Index({self: 1})

    @property
    def vars(self) -> frozenset[Var]:
        return frozenset((self,))

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Atom:
    """A term that is not linear. Build one with Index's operators or the functions below."""

    op: Literal["mul", "div", "mod", "min", "max", "broadcast"]
    args: tuple[Index, ...]
    vars: frozenset[Var] = field(init=False, compare=False)
    _hash: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        # Both are asked for at every step of index arithmetic.
        object.__setattr__(self, "vars", frozenset().union(*(arg.vars for arg in self.args)))
        object.__setattr__(self, "_hash", hash((self.op, self.args)))

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        symbol = {"mul": " * ", "div": " // ", "mod": " % "}.get(self.op)
        if symbol is None:
            return f"{self.op}({', '.join(map(str, self.args))})"
        return symbol.join(str(a) if a.var or a.is_const else f"({a})" for a in self.args)


Term: TypeAlias = Var | Atom


class Index:
    """`const + Σ coefficient × term`. Immutable, and equal when the sums are the same."""

    __slots__ = ("_hash", "_vars", "const", "terms")
    dtype = "int64"

    def __init__(self, terms: Mapping[Term, int], const: int = 0) -> None:
        self.terms = terms
        self.const = const
        self._hash: int | None = None
        self._vars: frozenset[Var] | None = None

    @property
    def is_const(self) -> bool:
        return not self.terms

    @property
    def term(self) -> Term | None:
        """The one term that this index is, if it is nothing more."""
        if self.const == 0 and len(self.terms) == 1:
            ((term, coefficient),) = self.terms.items()
            if coefficient == 1:
                return term
        return None

    @property
    def var(self) -> Var | None:
        term = self.term
        return term if isinstance(term, Var) else None

    @property
    def vars(self) -> frozenset[Var]:
        if self._vars is None:
            found: set[Var] = set()
            for term in self.terms:
                if isinstance(term, Var):
                    found.add(term)
                else:
                    found |= term.vars
            self._vars = frozenset(found)
        return self._vars

    def stride(self, var: Var) -> int | None:
        """How much the index grows when `var` grows by one, or None if that varies."""
        if any(isinstance(term, Atom) and var in term.vars for term in self.terms):
            return None
        return self.terms.get(var, 0)

    def partition(self, inner: frozenset[Var] | set[Var]) -> tuple[Index, Index]:
        """The terms free of `inner`, with the constant; and the terms that mention `inner`."""
        without: dict[Term, int] = {}
        within: dict[Term, int] = {}
        for term, coefficient in self.terms.items():
            mentions = term in inner if isinstance(term, Var) else not term.vars.isdisjoint(inner)
            (within if mentions else without)[term] = coefficient
        return Index(without, self.const), Index(within)

    def substitute(self, values: Mapping[Var, Index | int]) -> Index:
        if self.vars.isdisjoint(values):
            return self
        terms: dict[Term, int] = {}
        const = self.const
        for term, coefficient in self.terms.items():
            if isinstance(term, Var):
                value = values.get(term)
            elif term.vars.isdisjoint(values):
                value = None
            else:
                value = apply(term.op, [arg.substitute(values) for arg in term.args])
            if value is None:
                terms[term] = terms.get(term, 0) + coefficient
            elif isinstance(value, int):
                const += coefficient * value
            else:
                const += coefficient * value.const
                for inner, factor in value.terms.items():
                    terms[inner] = terms.get(inner, 0) + coefficient * factor
        return _collected(terms, const)

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.const + int(other)) if _whole(other) else NotImplemented
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + coefficient
        return _collected(terms, self.const + other.const)

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -as_index(other) if _operand(other) else NotImplemented

    def __rsub__(self, other: int) -> Index:
        return -self + other if _whole(other) else NotImplemented

    def __mul__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            if not _whole(other):
                return NotImplemented
            scale = int(other)
            return _collected({t: c * scale for t, c in self.terms.items()}, self.const * scale)
        if len(self.terms) * len(other.terms) > 1000:  # Multiplying out grows exponentially.
            raise WorkloadError("a product of sizes or indices has over 1000 terms")
        product = self * other.const + Index(other.terms) * self.const
        for (a, x), (b, y) in itertools.product(self.terms.items(), other.terms.items()):
            factors = sorted((*factors_of(a), *factors_of(b)), key=_order)
            product += Index({Atom("mul", tuple(factors)): x * y})
        return product

    __rmul__ = __mul__

    def __floordiv__(self, other: Index | int) -> Index:
        return _divide("div", self, as_index(other)) if _operand(other) else NotImplemented

    def __rfloordiv__(self, other: int) -> Index:
        return as_index(other) // self if _whole(other) else NotImplemented

    def __mod__(self, other: Index | int) -> Index:
        return _divide("mod", self, as_index(other)) if _operand(other) else NotImplemented

    def __rmod__(self, other: int) -> Index:
        return as_index(other) % self if _whole(other) else NotImplemented

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Index):
            return self.const == other.const and self.terms == other.terms
        return NotImplemented

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.const))
        return self._hash

    def __repr__(self) -> str:
        text = ""
        for term, coefficient in self.terms.items():
            scale = "" if abs(coefficient) == 1 else f" * {abs(coefficient)}"
            leading_minus = coefficient < 0 and not text and isinstance(term, Atom)
            shown = f"({term})" if leading_minus else str(term)
            text += f" {'-' if coefficient < 0 else '+'} {shown}{scale}"
        if self.const or not text:
            text += f" {'-' if self.const < 0 else '+'} {abs(self.const)}"
        return ("-" if text[1] == "-" else "") + text[3:]


# A size: a plain integer whenever it is static, otherwise an Index over dimensions.
Extent: TypeAlias = int | Index

_dims: dict[str, Var] = {}


def dim(name: str) -> Var:
    """The dimension with this name: the same one wherever it is used."""
    return _dims.setdefault(name, Var(name, None, "dim"))


def as_index(value: Index | int) -> Index:
    return value if isinstance(value, Index) else Index({}, int(value))


def as_extent(value: Index | int) -> Extent:
    return value.const if isinstance(value, Index) and value.is_const else value


def product(extents: Iterable[Extent]) -> Extent:
    total: Extent = 1
    for extent in extents:
        total = total * extent
    return as_extent(total)


def ceil_div(extent: Extent, divisor: int) -> Extent:
    return (extent + (divisor - 1)) // divisor


def minimum(a: Index | int, b: Index | int) -> Index:
    return _extreme("min", as_index(a), as_index(b))


def maximum(a: Index | int, b: Index | int) -> Index:
    return _extreme("max", as_index(a), as_index(b))


def broadcast(axis: Index) -> Index:
    """The index into an extent of 1 that is stretched along `axis`. Its value is always 0.

    It is the axis itself where that has extent 1 too. Along a dynamic axis the choice waits, so
    that binding the dimension gives exactly the static workload.
    """
    var = axis.var
    if var is not None and isinstance(var.extent, Index):
        return Index({Atom("broadcast", (axis,)): 1})
    return axis if var is not None and var.extent == 1 else Index({})


def apply(op: str, args: list[Index]) -> Index:
    """Rebuild an atom from its operation and arguments."""
    match op:
        case "mul":
            return math.prod(args[1:], start=args[0])
        case "div" | "mod":
            return _divide(op, *args)
        case "min" | "max":
            return _extreme(op, *args)
    return broadcast(*args)


def _divide(op: Literal["div", "mod"], a: Index, b: Index) -> Index:
    if b.is_const:
        if b.const == 0:
            raise WorkloadError(f"the index expression {a} is divided by zero")
        if a.is_const:
            return as_index(a.const // b.const if op == "div" else a.const % b.const)
        if b.const == 1 and op == "div":
            return a
    return Index({Atom(op, (a, b)): 1})


def _extreme(op: Literal["min", "max"], a: Index, b: Index) -> Index:
    if a.terms == b.terms:
        return a if (a.const < b.const) == (op == "min") else b
    return Index({Atom(op, (a, b)): 1})


def evaluate(index: Index, values: Mapping[Var, Any]) -> Any:
    """Its value where variables are NumPy arrays, which broadcast. Those not given are 0."""
    import numpy as np  # Only here, since most programs never need it for an index.

    total: Any = np.int64(index.const)
    for term, coefficient in index.terms.items():
        if isinstance(term, Var):
            total = total + values.get(term, 0) * coefficient
        elif term.op != "broadcast":
            args = (evaluate(arg, values) for arg in term.args)
            combine = getattr(np, _IN_NUMPY.get(term.op, term.op))
            total = total + functools.reduce(combine, args) * coefficient
    return total


def _collected(terms: dict[Term, int], const: int) -> Index:
    if 0 in terms.values():
        terms = {term: coefficient for term, coefficient in terms.items() if coefficient}
    return Index(terms, const)


def factors_of(term: Term) -> tuple[Index, ...]:
    return term.args if isinstance(term, Atom) and term.op == "mul" else (Index({term: 1}),)


def _order(factor: Index) -> tuple[list[int], str]:
    return sorted(var.serial for var in factor.vars), str(factor)


def _whole(value: object) -> bool:
    return hasattr(value, "__index__")


def _operand(value: object) -> bool:
    return isinstance(value, Index) or _whole(value)
