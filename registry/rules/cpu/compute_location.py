"""Compute a stage's producers block by block inside it, so that what they make stays in cache."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from registry.analysis.footprint import extent
from registry.analysis.operations import (
    iterations,
    operations,
    operations_in,
    results,
    scalar_work,
    selectors,
)
from registry.analysis.view import lanes
from registry.rules.common.chooser import Chooser
from registry.rules.common.stages import (
    MOST_PLACED,
    block_sizes,
    is_unclaimed,
    private_producers,
)
from registry.rules.common.traits import Traits
from registry.rules.cpu.matrix_tiles import BLOCK_ROWS, prefers_tiles
from registry.rules.cpu.threads import may_fork, wants_threads
from registry.schedule import Loop, Stage
from registry.schedule.flow import Definition, Flow
from registry.schedule.launch import size_of
from registry.target.instructions import DOTS
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Expr
from registry.workload.scalar.index import Atom, Index, Var

_CHEAP = 24  # Operations for each element.
# What a halo may cost: the operations that staying in cache saves an element, and a share of all.
_SAVED, _TOLERATED = 8, 0.1

# For each axis of a producer, the positions of the consumer's axes that cut it into blocks.
Carried = dict[Var, frozenset[int]]


class PlacedProducer(NamedTuple):
    """`axes` are the consumer's axes that cut this producer and every one before it."""

    stage: Definition
    axes: tuple[int, ...]


@Traits(kind="cpu")
def compute_location(stage: Stage, choose: Chooser) -> None:
    """for i: P[i]; for i: C[i]  ->  parallel for block: (for i: P[i]; for i: C[i])

    Only axes that index every producer are cut, so nothing but a window's halo is computed twice.
    Halos grow along a chain, which ends where they cost more than the cache saves.
    """
    if not is_unclaimed(stage):
        return
    flow, definition = stage.steps.plan.flow, stage.definition
    group = movable_producers(stage)
    if not group:
        return
    everyone = [definition, *(member.stage for member in group)]
    l2 = stage.target.caches.l2
    undivided = _undivided_bytes(flow, definition, group)
    streams = undivided > l2 * 3 // 4  # Each block then fetches it again.
    between = sum(_bytes(member.stage) for member in group)
    heavy = streams and between < max(undivided, stage.target.caches.l3 // 4)
    # Blocks are cut along the first axis, so each reads all of a constant that lacks that.
    first = definition.tensor.axes[group[-1].axes[0]]
    constants = (x for x in flow.reads(definition) if x.source.constant and first not in x.vars)
    if (shared := sum(x.source.static_bytes for x in constants)) > max(undivided, l2 * 3 // 4):
        streams, heavy = True, between < shared
    reuses = any(_is_product(flow, member) for member in everyone)
    # Small blocks under a window are mostly halo, which is copied again for each.
    slides = not reuses and _slides(flow, definition, group)
    heavy = heavy or (slides and between <= l2 * stage.target.threads * 3 // 4)
    # AMX waits for its weights, so threads do better to share those out than a few rows.
    on_tiles = any(prefers_tiles(Stage(stage.steps, member.key)) for member in everyone)
    heavy = heavy or (on_tiles and between < undivided)
    heavy = heavy or _starves_threads(stage, group[-1].axes)
    counts = [len(group), 0] if not heavy else [0, len(group)]
    count = choose.one_of("producers", [*counts, *range(len(group) - 1, 0, -1)])
    if not count:
        return
    axes, members = group[count - 1].axes, [member.stage for member in group[:count]]

    threaded = wants_threads(stage, [definition, *members], choose)
    room = l2 // 4 if reuses else l2 // 2 if slides else stage.target.caches.l1 // 2
    if any(selectors(x.body) for x in members) and any(_slides(flow, x, group) for x in members):
        # Winograd's tiles overlap. Weights that stream through the cache empty it in any case.
        room = l2 * 3 // 2 if streams else l2 * 3 // 4
    held = sum(map(_bytes, members)) + (0 if reuses else _bytes(definition))
    loops = stage.loops
    blocks = max(held / room, 2 * stage.target.threads if threaded else 1)
    halos = _halos(flow, definition) if slides else {}
    if halos:
        blocks = min(blocks, max(_blocks_beyond_halo(definition, halos), stage.target.threads))
    if streams and reuses:
        # The arithmetic hides that fetch only if each element serves enough positions.
        positions = math.prod(extent(loops[a]) for a in axes)
        blocks = max(min(blocks, positions / (3 * lanes(stage))), stage.target.threads)
    before = stage.steps.mark()
    outer, made = _cut(stage, axes, blocks, BLOCK_ROWS if on_tiles else 1, choose)
    across = next((n for n in list(halos)[1:] if n in axes and loops[n] in stage.loops), None)
    if across is not None and loops[across] not in outer and held / made > room:
        # The rows are so long that even the fewest overflow the cache.
        total = extent(loops[across])
        wanted = max(total * room * made / (2 * held), 4 * halos[across])
        size = choose.size("cut_across", block_sizes(total, _unit(stage, across)), wanted)
        outer.append(stage.split(loops[across], size)[0])
        made *= total / size
    stage.reorder(*outer, *(loop for loop in stage.loops if loop not in outer))
    for loop in outer if threaded else ():
        stage.parallel(loop)
    total = scalar_work(flow, definition)
    for member in members:
        Stage(stage.steps, member.key).compute_at(outer[-1])
        computed = made * math.prod(map(size_of, stage.steps.plan.box(member.key).shape))
        total += scalar_work(flow, member)
        wasted = scalar_work(flow, member) * (computed / max(results(member), 1) - 1)
        if wasted > _SAVED * results(member) + _TOLERATED * total:
            return stage.steps.undo(before)
        before = stage.steps.mark()


def _starves_threads(stage: Stage, axes: tuple[int, ...]) -> bool:
    """Whether even the finest cut along these axes would leave a quarter of the threads idle."""
    own, threads = stage.definition.tensor.axes, stage.target.threads
    blocks = math.prod(-(-extent(own[n]) // _unit(stage, n)) for n in axes)
    return threads > 2 and may_fork(stage) and blocks / (blocks + -blocks % threads) < 0.75


def _unit(stage: Stage, axis: int) -> int:
    """Rows are cut into whole vectors."""
    own = stage.definition.tensor.axes
    return lanes(stage) * (4 if extent(own[axis]) > 64 else 1) if axis == len(own) - 1 else 1


def _slides(flow: Flow, host: Definition, group: list[PlacedProducer]) -> bool:
    """Whether the host reduces over a window of some producer."""
    made = {member.stage.writes for member in group}
    indices = (i for read in flow.reads(host) if read.source in made for i in read.indices)
    return any({v.kind for v in i.vars if extent(v) > 1} == {"spatial", "reduce"} for i in indices)


def _halos(flow: Flow, host: Definition) -> dict[int, int]:
    """How many positions a window adds, by the number of each axis that it slides along."""
    indices = [i for read in flow.reads(host) for i in read.indices if isinstance(i, Index)]
    halos = {}
    for n, axis in enumerate(host.tensor.axes):
        taps = (v for i in indices if axis in i.vars for v in i.vars if v.kind == "reduce")
        if (halo := max(map(extent, taps), default=1) - 1) and extent(axis) > 1:
            halos[n] = halo
    return halos


def _blocks_beyond_halo(host: Definition, halos: dict[int, int]) -> float:
    """The most blocks that are each twice as tall as the rows which a window adds to them."""
    first = min(halos)
    *before, rows = map(extent, host.tensor.axes[: first + 1])
    return math.prod(before) * max(rows / (2 * halos[first]), 1)


def _cut(
    stage: Stage, axes: tuple[int, ...], blocks: float, rows: int, choose: Chooser
) -> tuple[list[Loop], float]:
    """The loops over about this many blocks: some whole axes, and a part of the next. With them
    the number of blocks, of which a short last one counts as a fraction. A matrix is cut into
    multiples of so many `rows`."""
    loops, own = stage.loops, stage.definition.tensor.axes
    reads = stage.steps.plan.flow.reads(stage.definition)
    groups = dict(pair for read in reads for i in read.indices for pair in _grouped(i).items())
    # Blocks that held part of a group would each compute all that the group reads.
    axes = axes[: next((n + 1 for n, a in enumerate(axes) if own[a] in groups), len(axes))]
    before = {a: math.prod(extent(loops[b]) for b in axes if b < a) for a in axes}
    fitting = next((a for a in axes if before[a] * extent(loops[a]) >= blocks), axes[-1])
    axis = choose.one_of("cut_axis", (fitting, *axes))

    total, unit = extent(loops[axis]), math.lcm(groups.get(own[axis], 1), _unit(stage, axis))
    if axis == len(own) - 2:
        unit = math.lcm(unit, rows)
    wanted = total * before[axis] / blocks
    if axis < len(own) - 2:
        # Even blocks need no guard, so their rows can be joined into one loop that fills its tiles.
        threads = stage.target.threads
        even = (
            n
            for n in block_sizes(total, unit)
            if before[axis] * total % (n * threads) == 0 == total % n
        )
        wanted = min(
            (n for n in even if wanted / 2 <= n <= 2 * wanted),
            key=lambda n: abs(math.log(n / wanted)),
            default=wanted,
        )
    size = choose.size("cut", block_sizes(total, unit), wanted)
    outer = [*(loops[a] for a in axes if a < axis), stage.split(loops[axis], size)[0]]
    return outer, before[axis] * total / size


def movable_producers(stage: Stage) -> list[PlacedProducer]:
    """The producers that can move in, nearest first."""
    flow, host = stage.steps.plan.flow, stage.definition
    # A block must hold all of a selector, or its picking would not fold away.
    axes = {
        n
        for n, axis in enumerate(host.tensor.axes)
        if extent(axis) > 1 and axis not in selectors(host.body)
    }
    carried: dict[str, Carried] = {host.key: {host.tensor.axes[n]: frozenset((n,)) for n in axes}}
    group: list[PlacedProducer] = []
    for producer in private_producers(flow, host, carried):
        if len(group) == MOST_PLACED:
            break
        consumers, handle = flow.consumers(producer), Stage(stage.steps, producer.key)
        if not is_unclaimed(handle) or flow.is_output(producer):
            continue
        if producer.writes.constant or not producer.stores_in_place or producer.term_guards:
            continue
        if flow.scan_around(producer.writes) != flow.scan_around(host.writes):
            continue  # Every step would compute it again.
        reads = [(c, r) for c in consumers for r in flow.reads(c) if r.source is producer.writes]
        cases = math.prod(map(extent, selectors(producer.body)))
        if operations(flow.expand(producer.body)) > _CHEAP * cases and any(
            var.kind == "reduce" and len(index.vars) > 1
            for _, read in reads
            for index in read.indices
            for var in index.vars
        ):
            continue  # Every block would compute the windows' overlap again.
        own = {
            axis: functools.reduce(
                frozenset.intersection, (_cut_by(r.indices[d], carried[c.key]) for c, r in reads)
            )
            for d, axis in enumerate(producer.tensor.axes)
            if axis not in selectors(producer.body)
        }
        common = axes & frozenset().union(*own.values())
        if common:
            axes, carried[producer.key] = common, own
            group.append(PlacedProducer(producer, tuple(sorted(common))))
    return group


def _cut_by(index: Expr, carried: Carried) -> frozenset[int]:
    terms = (*index.terms, *_grouped(index)) if isinstance(index, Index) else ()
    return frozenset().union(*(carried.get(term, ()) for term in terms if isinstance(term, Var)))


def _grouped(index: Expr) -> dict[Var, int]:
    """The axes whose groups of this many results each reduce their own stretch of the index."""
    if not isinstance(index, Index) or all(var.kind != "reduce" for var in index.vars):
        return {}
    quotients = (t.args for t in index.terms if isinstance(t, Atom) and t.op == "div")
    return {a.var: b.const for a, b in quotients if a.var and b.is_const and b.const > 0}


def _bytes(stage: Definition) -> int:
    return results(stage) * ITEM_BYTES[stage.writes.dtype]


def _is_product(flow: Flow, stage: Definition) -> bool:
    """Whether it is a long reduction in which each operand serves several results."""
    wide = {axis for axis in stage.tensor.axes if extent(axis) > 1}
    terms = 2 if any(node.op in DOTS for node in operations_in(stage.body)) else 1  # At least
    long = iterations(stage) * terms > 16 * results(stage)
    return long and all(wide - read.vars for read in stage.operands)


def _undivided_bytes(flow: Flow, host: Definition, group: list[PlacedProducer]) -> int:
    """The size of the operands that every block reads whole, such as weights."""
    cut = {host.tensor.axes[n] for n in group[-1].axes}
    whole = [read for read in flow.reads(host) if cut.isdisjoint(read.vars)]
    whole += [r for member in group for r in flow.reads(member.stage) if r.source.constant]
    return sum(read.source.static_bytes for read in whole)
