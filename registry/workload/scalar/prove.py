"""Proofs that an index is not negative, from guards and extents, for every size at once.

Each term is an unknown, tied to its arguments by linear inequalities, and Fourier-Motzkin
elimination looks for a contradiction. A failure to find one proves nothing.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from registry.workload.scalar.index import Atom, Index, Term, Var, apply, as_index
from registry.workload.scalar.ranges import bounds


@dataclass(frozen=True, eq=False)
class Either:
    """All the facts of one side hold, or all those of the other."""

    left: tuple[Fact, ...]
    right: tuple[Fact, ...]


# An Index, as a fact, says that its value is at least 0.
Fact: TypeAlias = Index | Either

_MAX_UNKNOWNS = 64
_MAX_STEPS = 20_000


def proves(goal: Index, facts: Sequence[Fact]) -> bool:
    """Whether `goal >= 0` wherever the facts hold. Divisors are taken to be positive."""
    if bounds(goal)[0] >= 0:
        return True
    if any(isinstance(fact, Index) and bounds(goal - fact)[0] >= 0 for fact in facts):
        return True
    return _holds_anyway(goal) or (bool(facts) and _follows(goal, facts))


@functools.lru_cache(maxsize=4096)
def _holds_anyway(goal: Index) -> bool:
    """Most reads need no fact, and recur in every branch of a selection."""
    return _follows(goal, ())


def _follows(goal: Index, facts: Sequence[Fact]) -> bool:
    denial = -goal - 1
    # From q >= m follows q × n >= m × n, which is what meets the definition of q = t // n.
    scaled = [
        denial * term.args[1]
        for term in goal.terms
        if isinstance(term, Atom) and term.op == "div" and not term.args[1].is_const
    ]
    return _Search().refutes([denial, *scaled, *facts], (), set())


class _Search:
    def __init__(self) -> None:
        self.steps = 0

    def refutes(self, new: Sequence[Fact], known: Sequence[Fact], defined: set[Term]) -> bool:
        """Whether the facts cannot all hold. Those `known` have had their terms `defined`."""
        facts, pending, defined = list(known), list(new), set(defined)
        while pending:
            fact = pending.pop()
            facts.append(fact)
            for term in fact.terms if isinstance(fact, Index) else ():
                if term not in defined and len(defined) < _MAX_UNKNOWNS:
                    defined.add(term)
                    pending.extend(_definition(term))
        self.steps += len(facts) + 100
        if self.steps > _MAX_STEPS:
            return False
        if self._contradictory(fact for fact in facts if isinstance(fact, Index)):
            return True
        choice = next((fact for fact in facts if isinstance(fact, Either)), None)
        if choice is None:
            return False
        rest = [fact for fact in facts if fact is not choice]
        return all(self.refutes(side, rest, defined) for side in (choice.left, choice.right))

    def _contradictory(self, inequalities: Iterable[Index]) -> bool:
        rows = _tightest(inequalities)
        while rows and not any(row.is_const for row in rows):
            signs = Counter((term, c > 0) for row in rows for term, c in row.terms.items())
            # Eliminating an unknown whose coefficients are all 1 loses nothing about integers.
            scaled = {term for row in rows for term, c in row.terms.items() if abs(c) > 1}
            term = min(
                (term for term, _ in signs),
                key=lambda term: (term in scaled, signs[term, True] * signs[term, False]),
            )
            lower = [row for row in rows if row.terms.get(term, 0) > 0]
            upper = [row for row in rows if row.terms.get(term, 0) < 0]
            self.steps += len(lower) * len(upper)
            if self.steps > _MAX_STEPS:
                return False
            combined = [a * -b.terms[term] + b * a.terms[term] for a in lower for b in upper]
            rows = _tightest([row for row in rows if term not in row.terms] + combined)
        return bool(rows)


def _tightest(rows: Iterable[Index]) -> list[Index]:
    """Round each inequality as integers allow, and drop those that are true or implied."""
    least: dict[Index, int] = {}
    for row in rows:
        if row.terms or row.const < 0:
            common = math.gcd(*row.terms.values()) or 1
            terms = Index({term: c // common for term, c in row.terms.items()})
            least[terms] = min(row.const // common, least.get(terms, row.const // common))
    return [terms + const for terms, const in least.items()]


def _definition(term: Term) -> Iterator[Fact]:
    value = Index({term: 1})
    low, high = bounds(value)
    if low != -math.inf:
        yield value - int(low)
    if high != math.inf:
        yield int(high) - value
    if isinstance(term, Var):
        if isinstance(term.extent, Index):
            yield term.extent - 1 - value
    elif term.op in ("div", "mod"):
        a, b = term.args
        remainder = a - a // b * b
        yield from (remainder, b - 1 - remainder)
        if term.op == "mod":
            yield from (value - remainder, remainder - value)
    elif term.op in ("min", "max"):
        gaps = [arg - value if term.op == "min" else value - arg for arg in term.args]
        yield from gaps
        yield Either((-gaps[0],), (-gaps[1],))
    elif term.op == "mul":
        for position, factor in enumerate(term.args):
            rest = apply("mul", [*term.args[:position], *term.args[position + 1 :]])
            axis = factor.var
            if axis is not None and axis.extent is not None and bounds(rest)[0] >= 0:
                yield (as_index(axis.extent) - 1 - factor) * rest
