"""The checks that names, sizes and stages pass, whether they come from Python, a spec or JSON."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

from registry.errors import WorkloadError
from registry.workload.scalar.dtypes import DTYPES, LONG_NAMES
from registry.workload.scalar.expr import Expr, children, loads
from registry.workload.scalar.index import Atom, Extent, Index, as_extent
from registry.workload.scalar.ranges import bounds
from registry.workload.scalar.reducers import REDUCERS
from registry.workload.tensor_base import TensorBase

MAX_NAME = 300
MAX_RANK = 16
MAX_ELEMENTS = 2**40  # Of one tensor.
MAX_POINTS = 2**62  # Of one stage, reduction included, so that loop counters fit in 64 bits.
MAX_TENSORS = 512
MAX_NODES = 5000  # Of one stage.
MAX_DEPTH = 128
MAX_INDEX_DEPTH = 24
MAX_INDEX_TERMS = 1000


def valid_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise WorkloadError(
            f"the name of {what} must be 1 to {MAX_NAME} printable characters, not {name!r:.60}"
        )
    return name


def valid_dim_name(name: object) -> str:
    text = valid_name(name, "a dimension")
    if not text.isidentifier():
        raise WorkloadError(f"the name of a dimension must be an identifier, like n, not {text!r}")
    return text


def valid_dtype(dtype: object) -> str:
    """NumPy's name for a type given by that name, by a spec's name, or as a NumPy type."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    name = LONG_NAMES.get(name, name)
    if name not in DTYPES:
        raise WorkloadError(f"unknown element type {name!r:.60}; use {', '.join(DTYPES)}")
    return name


def valid_extent(size: object) -> Extent:
    if isinstance(size, Index) and not size.is_const:
        if any(var.kind != "dim" for var in size.vars):
            raise WorkloadError(f"the size {size} depends on an axis; only te.dim may vary")
        _check_magnitude(size, "a size")
        for atom in atoms(size):
            if atom.op in ("div", "mod") and bounds(atom.args[1])[0] < 1:
                raise WorkloadError(f"the size {size} may divide by zero")
        return size
    size = as_extent(size) if isinstance(size, Index) else size
    if isinstance(size, bool) or not isinstance(size, numbers.Integral):
        raise WorkloadError(f"a size must be a whole number or a te.dim, not {size!r:.60}")
    if int(size) < 0:
        raise WorkloadError("a size cannot be negative" + _shown(int(size)))
    if int(size) > MAX_ELEMENTS:
        raise WorkloadError("a size cannot be more than 2^40" + _shown(int(size)))
    return int(size)


def valid_shape(shape: Any) -> tuple[Extent, ...]:
    is_list = isinstance(shape, Iterable) and not isinstance(shape, str)
    sizes = tuple(map(valid_extent, shape if is_list else [shape]))
    if len(sizes) > MAX_RANK:
        raise WorkloadError(f"a tensor has at most {MAX_RANK} axes, not {len(sizes)}")
    if _static_count(sizes) > MAX_ELEMENTS:
        raise WorkloadError(f"the shape {sizes} has more than 2^40 elements, the most supported")
    return sizes


def check_size(body: Expr, name: str) -> None:
    """Refuse an expression that is too large for the recursive passes that follow."""
    seen: set[Expr] = set()
    level = {body}
    for _ in range(MAX_DEPTH):
        seen |= level
        level = {child for node in level for child in children(node)}
        if not level or len(seen) > MAX_NODES:
            break
    if level:
        raise WorkloadError(
            f"stage '{name}' is more than {MAX_DEPTH} operations deep or {MAX_NODES} long; "
            "use a reduction, or several stages"
        )
    for node in seen:
        if isinstance(node, Index) and node.var is None:
            _check_magnitude(node, f"an index expression of stage '{name}'")


def check_domain(stage: TensorBase) -> None:
    """Check a stage's axes, and that its body uses no others."""
    assert stage.body is not None
    valid_shape(stage.shape)
    if len(stage.reduce_axes) > MAX_RANK or _static_count(stage.extents) > MAX_POINTS:
        raise WorkloadError(
            f"stage '{stage.name}' has more than {MAX_RANK} reduction axes or 2^62 iterations"
        )
    for var in stage.body.vars.difference(stage.axes, stage.reduce_axes):
        if var.kind == "reduce":
            raise WorkloadError(
                f"stage '{stage.name}' uses the reduction axis '{var}' outside a reduction over "
                f"it; write te.sum(..., axis={var})"
            )
        if var.kind == "spatial":
            raise WorkloadError(f"stage '{stage.name}' uses '{var}', an axis of another stage")
    picks = stage.reducer in REDUCERS and REDUCERS[stage.reducer].picks
    if picks and 0 in stage.extents and 0 not in stage.shape:
        raise WorkloadError(
            f"stage '{stage.name}' takes the {stage.reducer} over an axis of extent 0, "
            "which has no value"
        )
    # A scan's step may never be taken.
    may_idle = 0 in stage.extents or stage.states or stage.reducer == "scan"
    for node in () if may_idle else loads(stage.body):
        for index, size in zip(node.indices, node.source.shape, strict=True):
            if size == 0 and not isinstance(index, Index):
                raise WorkloadError(f"stage '{stage.name}' picks elements from an empty axis")


def atoms(index: Index) -> Iterator[Atom]:
    """Every term of `index` that is not linear, at any depth, outermost first."""
    level, count = [index], 0
    for _ in range(MAX_INDEX_DEPTH):
        found = [term for part in level for term in part.terms if isinstance(term, Atom)]
        count += sum(len(part.terms) for part in level)
        if count > MAX_INDEX_TERMS:
            break
        if not found:
            return
        yield from found
        level = [arg for atom in found for arg in atom.args]
    raise WorkloadError(
        f"an index is nested more than {MAX_INDEX_DEPTH} deep or has over {MAX_INDEX_TERMS} terms"
    )


def _check_magnitude(index: Index, what: str) -> None:
    # Proofs about indices use exact integers, so they hold only where nothing wraps.
    for part in reversed((index, *(arg for atom in atoms(index) for arg in atom.args))):
        finite = (n for n in bounds(part) if abs(n) != math.inf)
        if any(not -(2**63) <= n < 2**63 for n in (part.const, *part.terms.values(), *finite)):
            raise WorkloadError(f"{what} overflows 64 bits")


def _static_count(extents: Iterable[Extent]) -> int:
    return math.prod(max(extent, 1) for extent in extents if isinstance(extent, int))


def _shown(number: int) -> str:
    return f", but one is {number}" if abs(number) < 10**30 else ""
