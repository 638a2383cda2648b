"""What operators take for granted about sizes and data while they are defined.

That keeps sizes simple. Each call of the model checks it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from registry.errors import ModelError
from registry.workload import Tensor
from registry.workload.scalar.index import Extent, Var, as_index
from registry.workload.scalar.ranges import bounds
from tuner.graph.sizes import Shape
from tuner.serving.blueprint import Requirement


@dataclass
class Assumptions:
    """Those of one node.

    `checks` are stages that fail on data which the source would have refused, each with the
    message. `tie` is a dimension that must equal another size, with that size.
    """

    node: str
    requirements: list[Requirement] = field(default_factory=list)
    checks: dict[Tensor, str] = field(default_factory=dict)
    tie: tuple[Var, Extent] | None = None


_current: ContextVar[Assumptions] = ContextVar("assumptions")


@contextlib.contextmanager
def recording(node: str) -> Iterator[Assumptions]:
    token = _current.set(Assumptions(node))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def current() -> Assumptions:
    return _current.get()


def at_most(small: Extent, large: Extent) -> None:
    least, most = bounds(large - small)
    if most < 0:
        raise ModelError(f"it needs {small} to be at most {large}")
    if least < 0:
        current().requirements.append(Requirement(small, large, current().node))


def equal(a: Extent, b: Extent) -> None:
    at_most(a, b)
    at_most(b, a)


def same(a: Extent, b: Extent, what: str) -> None:
    """They must be one expression. If one is a bare dimension, `unify_sizes` makes them so."""
    if a == b:
        return
    for kept, other in ((a, b), (b, a)):
        if (dropped := as_index(other).var) and dropped not in as_index(kept).vars:
            current().tie = current().tie or (dropped, kept)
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
