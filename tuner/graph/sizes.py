"""Arithmetic on sizes that may hold dimensions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from registry.errors import ModelError
from registry.workload.scalar import index
from registry.workload.scalar.index import Atom, Extent, Index, as_extent, as_index, product
from registry.workload.scalar.ranges import bounds
from tuner.serving.blueprint import bound

Shape = tuple[Extent, ...]
Sizes = Mapping[str, int]

# Sizes that the usual strides and windows divide.
_PROBES = (512 * 3 * 5 * 7, 512 * 9 * 5 * 7)


def dims_in(sizes: Iterable[Extent]) -> set[str]:
    return {var.name for size in sizes for var in as_index(size).vars}


def fixed(shape: Sequence[Extent], sizes: Sizes | None = None) -> tuple[int, ...]:
    values = [bound(size, sizes or {}) for size in shape]
    for value in values:
        if not isinstance(value, int):
            raise ModelError(f"it needs a fixed size in place of {value}")
    return tuple(as_index(value).const for value in values)


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ModelError(f"a tensor of {rank} axes has no axis {axis}")
    return axis % rank


def typical(size: Extent) -> int:
    """A stand-in by which to order sizes."""
    return fixed([size], {var.name: 64 for var in as_index(size).vars})[0]


def alike(a: Extent, b: Extent) -> bool:
    """Whether they are equal at a few large sizes, so probably one size written in two ways."""
    names = sorted({var.name for size in (a, b) for var in as_index(size).vars})
    probes = ({name: base * (2 + n) for n, name in enumerate(names)} for base in _PROBES)
    return all(bound(a, sizes) == bound(b, sizes) for sizes in probes)


def is_sum(size: Extent) -> bool:
    return isinstance(size, Index) and len(size.terms) + bool(size.const) > 1


def least(a: Extent, b: Extent) -> Extent:
    low, high = bounds(a - b)
    return a if high <= 0 else b if low >= 0 else as_extent(index.minimum(a, b))


def greatest(a: Extent, b: Extent) -> Extent:
    low, high = bounds(a - b)
    return b if high <= 0 else a if low >= 0 else as_extent(index.maximum(a, b))


def truncated(a: Extent, b: Extent) -> Extent:
    """`a / b` rounded toward zero, for a positive `b`."""
    return a if b == 1 else as_extent(greatest(a, 0) // b - greatest(-a, 0) // b)


def quotient(a: Extent, b: Extent) -> Extent | None:
    """`a / b` if that is whole at every size, by long division of polynomials."""
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    rest, result = as_index(a), as_index(0)
    under, scale = _leading(as_index(b))
    while rest != as_index(0):
        over, coefficient = _leading(rest)
        if under - over or coefficient % scale:
            return None
        step = as_index(product((over - under).elements())) * (coefficient // scale)
        rest, result = rest - step * b, result + step
    return as_extent(result)


def _leading(size: Index) -> tuple[Counter[Index], int]:
    """The factors and the coefficient of the term of highest degree."""
    terms = [
        (term.args if isinstance(term, Atom) and term.op == "mul" else (Index({term: 1}),), n)
        for term, n in size.terms.items()
    ]
    factors, coefficient = max(
        terms, key=lambda term: (len(term[0]), sorted(map(str, term[0]))), default=((), size.const)
    )
    return Counter(factors), coefficient
