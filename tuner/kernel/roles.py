"""What each dimension does in a workload, and so which sizes are alike and which are typical."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

from registry.workload import Workload
from registry.workload.scalar.expr import loads
from registry.workload.scalar.index import Extent, Index, Var, as_index, dim, product
from registry.workload.scalar.reducers import REDUCERS
from registry.workload.validate import atoms
from tuner.kernel.sizes import evaluate
from tuner.runtime.program import Sizes
from tuner.runtime.selector import Selector

_LARGE, _LARGE_STEPS = 256, 1 << 22
_USUAL_SIDES, _USUAL_STEPS = (7, 56), 1 << 25
_SCAN_STEP = 1 << 14  # More of a scan's steps need no other schedule, and are slow to check.
_FEW_QUERIES = 5
_LARGE_MATRIX_BYTES, _ROWS_IN_ONE_PASS = 1 << 19, (4, 48)
_MINOR, _TIE_BREAK = 0.3, 0.05  # Beside the 1 of a product's side.


def selector_for(workload: Workload, samples: Iterable[Sizes] = ()) -> Selector:
    """A product's schedule suits the sides of that product: 4 × 8 rows are as 32 are.

    Depths and the whole amount of work matter less, unless there is nothing else.
    """
    sides = _sides(workload)
    tiled = tuple(dict.fromkeys(extent for side in sides for extent in side))
    rest = tiled, tuple(samples), _multiplies_by_argument(workload)
    if len(workload.dims) == 1:
        return Selector(((dim(workload.dims[0]).index, 1.0),), *rest)
    weights: dict[Extent, float] = {dim(name).index: _TIE_BREAK for name in workload.dims}
    weights |= dict.fromkeys(_depths(workload), _MINOR)
    weights[product(workload.anchor.extents)] = _MINOR if sides else 1.0
    weights |= dict.fromkeys(map(product, sides), 1.0)
    return Selector(tuple(weights.items()), *rest)


def typical_sizes(workload: Workload) -> list[Sizes]:
    """A small, a middle and a large size. Large is where there is work for every thread.

    A first dimension that is only a batch is no longer than that takes. In the small size a depth
    is long, as for one query and many keys.
    """
    if len(sides := _image_sides(workload)) > 1:
        return _image_sizes(workload, sides)
    first, *others = workload.dims
    written = {var.name for x in workload.outputs for var in _vars(x.shape)}
    alone = _vars(side[0] for side in _sides(workload) if len(side) == 1)
    rows = _vars(stage.shape[-1] for stage in workload.stages if len(stage.shape) > 2)
    is_batch = bool(others) and first in written and dim(first) not in alone | rows
    extents = [e for stage in workload.stages for e in stage.extents if not isinstance(e, int)]

    # An amount from data is one dimension less another. At equal sizes, a pad would be a copy.
    terms = [(x, n) for extent in extents for x, n in extent.terms.items()]
    added = {var for x, n in terms for var in Index({x: 1}).vars if n > 0 or not isinstance(x, Var)}
    subtracted = {str(x): 0 for x, _ in terms if isinstance(x, Var) and x not in added}

    def at(size: int) -> dict[str, int]:
        sizes = dict.fromkeys(workload.dims, size) | ({first: min(size, 2)} if is_batch else {})
        return sizes | (subtracted if len(subtracted) < len(sizes) else {})

    def is_filled(sizes: Sizes) -> bool:
        return all(evaluate(extent, sizes) > 0 for extent in extents)

    def steps(sizes: Sizes) -> int:
        weights = ((s, _SCAN_STEP if s.reducer == "scan" else 1) for s in workload.stages)
        return sum(n * math.prod(evaluate(e, sizes) for e in s.extents) for s, n in weights)

    is_batch = is_batch and is_filled(at(1 << 19))
    small = next((1 << n for n in range(20) if is_filled(at(1 << n))), 1)
    base = max(_LARGE, 16 * small)

    def grown(sizes: Callable[[int], dict[str, int]]) -> dict[str, int]:
        growing = (sizes(4**n) for n in range(8))
        return next((each for each in growing if steps(each) >= _LARGE_STEPS), at(base))

    long = grown(lambda times: at(base * times))
    large = grown(lambda times: at(base) | {first: 2 * times}) if is_batch else long
    deep = {var.name: long[var.name] for var in _vars(_depths(workload)) if var.name not in written}
    least = at(small) | deep if written and is_filled(at(small) | deep) else at(small)
    middle = {name: math.isqrt(small * size) for name, size in large.items()}
    middle |= {first: max(middle[first], 2)} if is_batch else {}
    # With two dynamic sides, either may be a single row.
    rows_of = [{var.name: small for var in _vars(side)} for side in _sides(workload)]
    are_two = len(rows_of) == 2 and not rows_of[0].keys() & rows_of[1].keys()
    thin = [large | side for side in rows_of if are_two]
    # Beams, or a short prompt, bring a few queries to many keys, which should then be read once.
    attends = bool(deep) and len(rows_of) == 1 and any(x.reducer == "max" for x in workload.stages)
    few = [least | {min(rows_of[0]): _FEW_QUERIES * small}] if attends else []
    is_read_in_place = len(rows_of) == 1 and not attends and _multiplies_by_argument(workload)
    last = [name for name in workload.dims if is_read_in_place and name in rows_of[0]][-1:]
    between = [least | {name: count * small} for name in last for count in _ROWS_IN_ONE_PASS]
    return [least, *few, middle, large, *thin, *between]


def _multiplies_by_argument(workload: Workload) -> bool:
    """Whether a sum reads a large matrix that comes with each call, as weights that may change do.
    A variant goes over that once for each multiple of the rows that it was made for."""
    matrices = (x for x in workload.inputs if not x.constant and not x.dims and len(x.shape) == 2)
    large = {x for x in matrices if x.static_bytes >= _LARGE_MATRIX_BYTES}
    return any(s.reducer == "sum" and large.intersection(s.producers) for s in workload.stages)


def _image_sides(workload: Workload) -> set[str]:
    """The dimensions that a window slides along, or that a stride has divided."""
    found: set[Var] = set()
    for stage in (stage for stage in workload.stages if not stage.is_sequential):
        assert stage.body is not None
        indices = (i for read in loads(stage.body) for i in read.indices)
        sliding = {
            var for i in indices if len({x.kind for x in i.vars} - {"dim"}) > 1 for var in i.vars
        }
        for axis, extent in zip(stage.axes, map(as_index, stage.shape), strict=True):
            if axis in sliding or any(atom.op == "div" for atom in atoms(extent)):
                found |= extent.vars
    return {var.name for var in found}


def _image_sizes(workload: Workload, sides: set[str]) -> list[Sizes]:
    """A square image at which the layer is as large as they usually are, and a much larger one."""

    def at(side: int, others: int) -> Sizes:
        return {name: side if name in sides else others for name in workload.dims}

    def is_usual(side: int) -> bool:
        extents = workload.anchor.extents
        shortest = min(
            (evaluate(n, at(side, 1 << 20)) for n in extents if isinstance(n, Index)), default=side
        )
        steps = math.prod(evaluate(n, at(side, 1)) for n in extents)
        return shortest >= _USUAL_SIDES[1] or (
            shortest >= _USUAL_SIDES[0] and steps >= _USUAL_STEPS
        )

    side = next(filter(is_usual, (7 << n for n in range(12))), 7 << 12)
    return [at(side, 1), at(side * 5 // 2, 2)]


def _sides(workload: Workload) -> list[tuple[Index, ...]]:
    """The dynamic extents along which some reduction reuses a read, by the reads that they reuse.

    One that is summed over later, as attention's keys are, is a depth.
    """
    kept = {size for x in workload.outputs for size in x.shape}
    passing = set(_depths(workload)) - kept
    found: list[tuple[Index, ...]] = []
    for stage in (stage for stage in workload.stages if stage.reducer in REDUCERS):
        assert stage.body is not None
        roles = defaultdict(list)
        for axis, extent in zip(stage.axes, stage.shape, strict=True):
            still = tuple(axis not in read.vars for read in loads(stage.body))
            if isinstance(extent, Index) and any(still) and extent not in passing:
                roles[still].append(extent)
        found += map(tuple, roles.values())
    return list(dict.fromkeys(found))


def _depths(workload: Workload) -> list[Extent]:
    extents = (axis.extent for stage in workload.stages for axis in stage.reduce_axes)
    return [extent for extent in extents if isinstance(extent, Index)]


def _vars(extents: Iterable[Extent]) -> set[Var]:
    return {var for extent in extents for var in as_index(extent).vars}
