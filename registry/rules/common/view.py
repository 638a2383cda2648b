"""What a rule sees of a stage: its loops, and how each one moves through memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from registry.schedule import Loop, Stage
from registry.schedule.box import without_offsets
from registry.schedule.flow import Definition, Flow
from registry.schedule.instructions import INSTRUCTIONS
from registry.schedule.plan import Nest
from registry.workload import Tensor
from registry.workload.scalar.decide import decide
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import (
    BY_LANES,
    TRANSCENDENTAL,
    Expr,
    Load,
    Op,
    load,
    loads,
    walk,
)
from registry.workload.scalar.index import Extent, Index, Var, as_index
from registry.workload.scalar.ranges import simplify

# Below this many vector operations, waking another thread costs more than it saves.
PARALLEL_FROM = 4000
# Stages that a rule moves into one other. A longer chain is computed in several such groups.
MOST_GUESTS = 24

Boxes: TypeAlias = tuple[tuple[Tensor, tuple[Extent, ...]], ...]


class Access(NamedTuple):
    """`strides` has, for each loop, the step in elements: 0 if it stands still, None if uneven.

    `slot` is the operand that makes the read.
    """

    slot: int | None
    strides: tuple[int | None, ...]
    constant: bool
    item_bytes: int
    from_data: bool


class View(NamedTuple):
    loops: list[Loop]
    extents: tuple[int, ...]
    reads: tuple[Access, ...]
    write_back: tuple[Access, ...]  # The store, then what the epilogue reads.

    def size(self, access: Access) -> int:
        """Elements that these loops touch, counting overlapping windows apart."""
        return math.prod(e for e, s in zip(self.extents, access.strides, strict=True) if s != 0)

    def is_reused(self, access: Access) -> bool:
        return self.size(access) < math.prod(self.extents)

    @property
    def operands(self) -> tuple[Access, Access] | None:
        """If it is a product that reuses both: the one that fills the vectors, and the other."""
        reduces = any(loop.kind == "reduce" for loop in self.loops)
        if not reduces or len(self.reads) != 2 or not all(map(self.is_reused, self.reads)):
            return None
        wide, other = sorted(self.reads, key=lambda read: read.strides[-1] == 0)
        return wide, other

    def marked(self, *marks: str | None) -> list[int]:
        return [n for n, loop in enumerate(self.loops) if loop.mark in marks]


def view(stage: Stage, whole: bool = False) -> View:
    """Unless `whole`, it has only the loops inside any that are parallel or hold other stages."""
    plan, first = stage.steps.plan, 0 if whole else fixed_depth(stage)
    nest = plan.nest(stage.handle)
    accesses = _accesses(plan.flow, stage.handle, nest, first, _boxes(stage))
    return View(stage.loops[first:], tuple(map(extent, nest.loops.values()))[first:], *accesses)


@functools.lru_cache(maxsize=128)  # One rule after another looks at the same stages.
def _accesses(
    flow: Flow, key: str, nest: Nest, first: int, boxes: Boxes
) -> tuple[tuple[Access, ...], tuple[Access, ...]]:
    definition = flow.stages[key]

    @functools.cache  # The taps of a stencil all move alike.
    def moving(read: Load) -> tuple[tuple[int | None, ...], bool]:
        offset, from_data = _in_buffer(boxes, read)
        return _strides(offset, from_data, nest)[first:], bool(from_data)

    def access(read: Load, slot: int | None = None) -> Access:
        strides, from_data = moving(_centred(read))
        return Access(slot, strides, read.source.constant, ITEM_BYTES[read.dtype], from_data)

    reads = [
        access(read, slot)
        for slot, operand in enumerate(definition.operands)
        for read in loads(flow.expand(operand))
    ]
    written = (load(definition.writes, definition.store), *flow.epilogue_reads(definition))
    return tuple(dict.fromkeys(reads)), tuple(map(access, written))


def offsets(stage: Stage) -> list[Index]:
    """Where the stage reads and writes in each buffer, in terms of its loops."""
    plan, definition = stage.steps.plan, stage.definition
    accesses = (*plan.flow.reads(definition), load(definition.writes, definition.store))
    axes, boxes = plan.nest(stage.handle).axes, _boxes(stage)
    flat = dict.fromkeys(_in_buffer(boxes, _centred(access))[0] for access in accesses)
    return [simplify(offset.substitute(axes)) for offset in flat]


def _boxes(stage: Stage) -> Boxes:
    """Of the tensors that it touches, those of which only a box is held, with its shape."""
    plan, definition = stage.steps.plan, stage.definition
    touched = (definition.writes, *(read.source for read in plan.flow.reads(definition)))
    producers = filter(None, map(plan.flow.producers.get, dict.fromkeys(touched)))
    return tuple((p.writes, plan.box(p.key).shape) for p in producers if plan.loops[p.key].attach)


def _in_buffer(boxes: Boxes, read: Load) -> tuple[Index, frozenset[Var]]:
    return _flat(read, dict(boxes).get(read.source, read.source.shape))


def fixed_depth(stage: Stage) -> int:
    """How many loops are settled: they are parallel, hold other stages, or enclose such loops."""
    plan = stage.steps.plan
    own = plan.loops[stage.handle]
    fixed = [loop for loop, mark in own.marks.items() if mark == "parallel"]
    places = (plan.loops[guest].attach for guest in plan.guests.get(stage.handle, ()))
    fixed += [place[1] for place in places if place]
    return max(map(own.depth, fixed), default=0)


@functools.lru_cache(maxsize=256)
def _strides(offset: Index, from_data: frozenset[Var], nest: Nest) -> tuple[int | None, ...]:
    uneven = frozenset().union(*(nest.axes[var].vars for var in from_data if var in nest.axes))
    moved = simplify(offset.substitute(nest.axes))
    return tuple(None if var in uneven else moved.stride(var) for var in nest.loops.values())


@functools.lru_cache(maxsize=4096)
def _centred(read: Load) -> Load:
    return load(read.source, without_offsets(read.indices))


@functools.lru_cache(maxsize=4096)
def _flat(read: Load, shape: tuple[int, ...]) -> tuple[Index, frozenset[Var]]:
    offset, from_data = as_index(0), frozenset[Var]()
    for index, size in zip(read.indices, shape, strict=True):
        offset *= size
        if isinstance(index, Index):
            offset += index
        else:
            from_data |= index.vars
    return Index(simplify(offset).terms), from_data


def extent(of: Loop | Var) -> int:
    assert isinstance(of.extent, int), "rules visit only stages of static size"
    return of.extent


def left_alone(stage: Stage) -> bool:
    """Whether the stage has its plain loops, with nothing marked or placed in them."""
    loops = stage.steps.plan.loops[stage.handle]
    plain = loops.order == loops.axes and not (loops.marks or loops.packs or loops.prefetches)
    return plain and loops.tile_at is None and not stage.inlined and not fixed_depth(stage)


def is_placed(stage: Stage) -> bool:
    return stage.steps.plan.loops[stage.handle].attach is not None


def private_producers(flow: Flow, host: Definition, taken: Container[str]) -> Iterator[Definition]:
    """Nearest first, the stages that only the host and those `taken` read. The caller adds to
    `taken` as it goes."""
    waiting, reader = dict[int, Definition](), host
    while True:
        if reader is host or reader.key in taken:
            producers = filter(None, (flow.producers.get(r.source) for r in flow.reads(reader)))
            waiting |= {flow.positions[producer.key]: producer for producer in producers}
        if not waiting:
            return
        reader = waiting.pop(max(waiting))
        if all(c is host or c.key in taken for c in flow.consumers(reader)):
            yield reader


@functools.lru_cache(maxsize=1024)
def operations_in(expr: Expr) -> tuple[Op, ...]:
    return tuple(node for node in walk(expr) if isinstance(node, Op))


def body(stage: Stage) -> Expr:
    """What the innermost statement computes, without the conditions that always hold."""
    return decide(stage.steps.plan.flow.expand(stage.definition.body))


@functools.lru_cache(maxsize=1024)
def operations(expr: Expr) -> int:
    """Roughly how many instructions an expression takes."""
    weights = dict.fromkeys(TRANSCENDENTAL, 14) | {"div": 6, "sqrt": 6}
    weights |= dict.fromkeys(BY_LANES, 100)
    weights |= {each.name: 2 for each in INSTRUCTIONS if not each.accumulates}
    return sum(weights.get(node.op, 1) for node in operations_in(expr))


def iterations(stage: Definition) -> int:
    return math.prod(e for e in stage.tensor.extents if isinstance(e, int))


def lanes(stage: Stage) -> int:
    return stage.steps.plan.flow.lanes(stage.definition, stage.target)


def work(flow: Flow, stages: Sequence[Definition], width: int) -> float:
    """Roughly how many vector operations these stages take."""
    total = 0
    for stage in stages:
        total += iterations(stage) * (operations(flow.expand(stage.body)) + 1)
        if stage.epilogue is not None:
            total += math.prod(map(extent, stage.tensor.axes)) * operations(stage.epilogue)
    return total / width


def block_sizes(total: int, multiple_of: int = 1) -> list[int]:
    """Sizes that cut `total` into nearly equal parts, about three to each doubling."""
    units = -(-total // multiple_of)
    round_numbers = [n << shift for shift in range(units.bit_length()) for n in (1, 3)]
    sizes = {-(-units // parts) for parts in round_numbers}
    sizes |= {n for n in round_numbers if n * 8 <= units}
    sizes |= {n for n in range(1, min(units, 32)) if units % n == 0}
    return [min(size * multiple_of, total) for size in sorted(sizes)]
