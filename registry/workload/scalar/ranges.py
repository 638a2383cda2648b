"""What the extents of its variables say about an index: its bounds, and a simpler equal form."""

from __future__ import annotations

import functools
import math

from registry.workload.scalar.index import (
    Atom,
    Index,
    Term,
    Var,
    apply,
    as_index,
    factors_of,
    product,
)

Bounds = tuple[float, float]


def bounds(index: Index | int) -> Bounds:
    """The least and greatest value, both included. They are integers, or infinite."""
    if isinstance(index, int):
        return index, index
    low: float = index.const
    high: float = index.const
    for term, coefficient in index.terms.items():
        least, most = _term_bounds(term)
        if coefficient < 0:
            least, most = most, least
        low += coefficient * least
        high += coefficient * most
    return low, high


def lowest(index: Index) -> float:
    """As the first of `bounds`, but it knows that `i < n` for an axis of the dynamic extent `n`."""
    low = bounds(index)[0]
    if low >= 0:
        return low
    last = {
        term: term.extent - 1
        for term, coefficient in index.terms.items()
        if coefficient < 0 and isinstance(term, Var) and isinstance(term.extent, Index)
    }
    if not last or any(index.stride(var) is None for var in last):
        return low
    at_end = simplify(index.substitute(last))
    return max(low, bounds(at_end)[0], bounds(_undivided(at_end))[0])


def _undivided(index: Index) -> Index:
    """No more than the index: `n - 2 * (n // 2)` gives `n - n`, as a stride needs."""
    for term, coefficient in index.terms.items():
        if (
            coefficient < 0
            and isinstance(term, Atom)
            and term.op == "div"
            and _positive(term.args[1])
        ):
            whole, divisor = term.args[0], term.args[1].const
            common = math.gcd(coefficient, divisor)
            index += whole // (divisor // common) * (coefficient // common)
            index -= Index({term: coefficient})
    return index


def _term_bounds(term: Term) -> Bounds:
    if isinstance(term, Var):
        if isinstance(term.extent, int):
            return 0, max(term.extent - 1, 0)
        return 0, math.inf if term.extent is None else max(bounds(term.extent)[1] - 1, 0)
    return _atom_bounds(term)


@functools.lru_cache(maxsize=4096)
def _atom_bounds(term: Atom) -> Bounds:
    if term.op == "broadcast":
        return 0, 0
    (low, high), *others = map(bounds, term.args)
    least, most = others[0]
    match term.op:
        case "mul":
            for other in others:
                corners = [a * b if a and b else 0 for a in (low, high) for b in other]
                low, high = min(corners), max(corners)
            return low, high
        case "min":
            return min(low, least), min(high, most)
        case "max":
            return max(low, least), max(high, most)
        case "div" if least == most > 0:
            return _floor(low, least), _floor(high, least)
        case "div" if least >= 0:
            return min(low, 0), max(high, 0)
        case "div":
            return -max(abs(low), abs(high)), max(abs(low), abs(high))
        case "mod" if least >= 0:
            return 0, max(min(most - 1, high if low >= 0 else math.inf), 0)
    return least, max(most, 0)


def _floor(value: float, divisor: float) -> float:
    return value if math.isinf(value) else value // divisor


def simplify(index: Index) -> Index:
    """Drop unit variables, resolve divisions by range, and rejoin `x // d * d + x % d`."""
    if all(isinstance(term, Var) and term.extent != 1 for term in index.terms):
        return index
    return _simplify_terms(Index(index.terms)) + index.const


# The statements of an unrolled tile differ only in their constants.
@functools.lru_cache(maxsize=4096)
def _simplify_terms(index: Index) -> Index:
    total = as_index(0)
    for term, coefficient in index.terms.items():
        total += _simplify_term(term) * coefficient
    return _rejoin(total)


@functools.lru_cache(maxsize=4096)
def _simplify_term(term: Term) -> Index:
    if isinstance(term, Var):
        return as_index(0) if term.extent == 1 else term.index
    if term.op == "broadcast":
        return as_index(0)
    args = [simplify(arg) for arg in term.args]
    a, b = args[:2]
    if term.op in ("div", "mod") and b.is_const and b.const > 0:
        quotient, remainder = _divmod(a, b.const)
        return quotient if term.op == "div" else remainder
    if term.op in ("min", "max"):
        low, high = bounds(a - b)
        if low >= 0 or high <= 0:
            return a if (high <= 0) == (term.op == "min") else b
    return apply(term.op, args)


def _divmod(index: Index, divisor: int) -> tuple[Index, Index]:
    whole = Index({t: c // divisor for t, c in index.terms.items() if c % divisor == 0})
    rest = index - whole * divisor
    low, high = bounds(rest)
    if math.isfinite(low + high) and low // divisor == high // divisor:
        carry = int(low // divisor)
        return whole + carry, rest - carry * divisor
    # (g × x + y) // (g × d) is x // d when y stays below g: the inner loop of a split drops out.
    for common in sorted({math.gcd(c, divisor) for c in rest.terms.values()} - {1}, reverse=True):
        coarse = Index({t: c // common for t, c in rest.terms.items() if c % common == 0})
        coarse += rest.const // common
        fine = rest - coarse * common
        low, high = bounds(fine)
        if low >= 0 and high < common:
            quotient, remainder = _divmod(coarse, divisor // common)
            return whole + quotient, remainder * common + fine
    inner = rest.term
    if isinstance(inner, Atom) and inner.op == "div" and _positive(inner.args[1]):
        return whole + inner.args[0] // (inner.args[1].const * divisor), rest % divisor
    return whole + rest // divisor, rest % divisor


def _rejoin(index: Index) -> Index:
    for term, coefficient in index.terms.items():
        # Dynamic strides multiply the remainder, and the quotient with it.
        factors = factors_of(term)
        for position, factor in enumerate(factors):
            part, others = factor.term, (*factors[:position], *factors[position + 1 :])
            if isinstance(part, Atom) and part.op == "mod" and (others or part.args[1].terms):
                whole, size = part.args
                nothing = whole - simplify(whole // size) * size - factor
                joined = index + nothing * product(others) * coefficient
                if _count_atoms(joined, "div") < _count_atoms(index, "div"):
                    return _rejoin(joined)
        if isinstance(term, Atom) and term.op == "mod" and _positive(term.args[1]):
            whole, divisor = term.args[0], term.args[1].const
            quotient = _divmod(whole, divisor)[0]
            partner = quotient.term
            if partner is not None and index.terms.get(partner) == coefficient * divisor:
                return _rejoin(
                    index + (whole - quotient * divisor - Index({term: 1})) * coefficient
                )
    return index


def _count_atoms(index: Index, op: str) -> int:
    atoms = [term for term in index.terms if isinstance(term, Atom)]
    return sum((a.op == op) + sum(_count_atoms(arg, op) for arg in a.args) for a in atoms)


def _positive(index: Index) -> bool:
    return index.is_const and index.const > 0
