"""What operators take for granted about sizes and data while they are defined.

That keeps sizes simple. Each call of the model checks it.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from registry.errors import ModelError
from registry.workload import Tensor
from registry.workload.scalar.index import Extent, Index, Var, as_extent, as_index, dim
from registry.workload.scalar.ranges import bounds
from tuner.graph.sizes import Shape, dims_in
from tuner.serving.blueprint import Requirement


@dataclass(frozen=True)
class Scope:
    """Where a node stands. `early` has the names of the inputs' dimensions, or is None if there may
    be no others. `late` has those that nodes have added, and `measured` what some stand for."""

    early: frozenset[str] | None = None
    late: frozenset[str] = frozenset()
    measured: Mapping[object, Extent] = field(default_factory=dict)
    is_region: bool = False


@dataclass
class Assumptions:
    """Those of one node, and the `scope` as it leaves that.

    `checks` are stages that fail on data which the source would have refused, each with the
    message. `tie` is a dimension that must equal another size, with that size. A `mismatch` is such
    a pair for this node alone. `controls` act in mid-call, as its late requirements do among them.
    """

    node: str
    scope: Scope = Scope()
    requirements: list[Requirement] = field(default_factory=list)
    checks: dict[Tensor, str] = field(default_factory=dict)
    controls: list[Any] = field(default_factory=list)
    tie: tuple[Var, Extent] | None = None
    mismatch: tuple[Extent, Extent] | None = None

    def add(self, later: Assumptions) -> None:
        self.requirements += later.requirements
        self.checks |= later.checks
        self.controls += later.controls
        self.scope, self.tie = later.scope, self.tie or later.tie


_current: ContextVar[Assumptions] = ContextVar("assumptions")


def recording(
    node: str, scope: Scope | None = None
) -> contextlib.AbstractContextManager[Assumptions]:
    return resuming(Assumptions(node, scope or Scope()))


@contextlib.contextmanager
def resuming(assumptions: Assumptions) -> Iterator[Assumptions]:
    token = _current.set(assumptions)
    try:
        yield assumptions
    finally:
        _current.reset(token)


def current() -> Assumptions:
    return _current.get()


def new_dim(stem: str = "", name: str | None = None) -> Index:
    """A late dimension. By default it is named after the node."""
    own = current()
    if own.scope.early is None:
        raise ModelError(
            "beside another runtime's steps and on a GPU, data that decides a size, a branch or a "
            "loop is not supported"
        )
    stem = stem or (re.findall("[a-z]+", own.node.lower()) or ["size"])[-1]
    taken, names = own.scope.early | own.scope.late, (f"{stem}_{n}" for n in itertools.count(1))
    name = name or next(x for x in names if x not in taken)
    own.scope = replace(own.scope, late=own.scope.late | {name})
    return dim(name).index


def is_late(*sizes: Extent) -> bool:
    """Whether only the middle of a call can tell if something holds of them. No other program can
    take over there, so nothing may be assumed that valid data can break."""
    names, scope = dims_in(sizes), current().scope
    return bool(names) if scope.is_region else not names.isdisjoint(scope.late)


def at_most(small: Extent, large: Extent, wish: str = "") -> None:
    least, most = bounds(large - small)
    if most < 0:
        raise ModelError(f"it needs {wish or f'{small} to be at most {large}'}")
    if least < 0 and is_late(small, large):
        current().controls.append(Requirement(small, large, current().node, wish))
    elif least < 0:
        current().requirements.append(Requirement(small, large, current().node))


def equal(a: Extent, b: Extent, wish: str = "") -> None:
    wish = wish or (f"{a} to equal {b}" if a != b and is_late(a, b) else "")
    at_most(a, b, wish)
    at_most(b, a, wish)


def same(a: Extent, b: Extent, what: str) -> None:
    """They must be one expression. If one is a bare dimension, `unify_sizes` makes them so. If one
    is late, the node is defined again, with the other in its place."""
    if a == b:
        return
    if is_late(a, b):
        kept, other = sorted((a, b), key=lambda size: (is_late(size), not isinstance(size, int)))
        current().mismatch = current().mismatch or (other, kept)
        return
    for kept, other in ((a, b), (b, a)):
        if (dropped := as_index(other).var) and dropped not in as_index(kept).vars:
            current().tie = current().tie or (dropped, kept)
            return
    # As n and max(n, m) are, which is how exporters broadcast indices.
    gap = as_index(a - b)
    for one, another in itertools.combinations(sorted(gap.vars, key=str), 2):
        tie = another, Index({one: 1})
        if as_extent(gap.substitute(dict([tie]))) == 0:
            current().tie = current().tie or tie
            return
    raise ModelError(f"{what} differ: {a} and {b}")


def broadcast(*shapes: Sequence[Extent]) -> Shape:
    """Dynamic sizes that meet are taken to be equal, and not 1."""
    result: list[Extent] = []
    for position in range(-max(map(len, shapes)), 0):
        wide = [s[position] for s in shapes if len(s) >= -position and s[position] != 1]
        for size in wide[1:]:
            same(wide[0], size, f"the sizes of axis {position} of its operands")
        result.append(wide[0] if wide else 1)
    return tuple(result)
