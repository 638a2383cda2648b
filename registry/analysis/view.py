"""A stage while it is being scheduled: its loops, and how each one moves through memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from registry.analysis.footprint import extent
from registry.schedule import Loop, Stage
from registry.schedule.box import without_offsets
from registry.schedule.flow import Flow
from registry.schedule.plan import Nest
from registry.target.instructions import AMX
from registry.workload import Tensor
from registry.workload.scalar.decide import decide
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Expr, Load, load, loads
from registry.workload.scalar.index import Extent, Index, Var, as_index
from registry.workload.scalar.ranges import simplify

Boxes: TypeAlias = tuple[tuple[Tensor, tuple[Extent, ...]], ...]


class AccessPattern(NamedTuple):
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
    reads: tuple[AccessPattern, ...]
    write_back: tuple[AccessPattern, ...]  # The store, then what the epilogue reads.

    def size(self, access: AccessPattern, loops: Iterable[int] | None = None) -> int:
        """Elements that `loops`, or else all, touch. Overlapping windows are counted apart."""
        loops = range(len(self.loops)) if loops is None else loops
        return math.prod(self.extents[n] for n in loops if access.strides[n] != 0)

    def bytes(self, access: AccessPattern, loops: Iterable[int] | None = None) -> int:
        return self.size(access, loops) * access.item_bytes

    def is_reused(self, access: AccessPattern) -> bool:
        return self.size(access) < math.prod(self.extents)

    @property
    def operands(self) -> tuple[AccessPattern, AccessPattern] | None:
        """If it is a product that reuses all its reads: the operand that fills the vectors, and
        the one across it. They are the largest read, and the largest that moves where that one
        stands still. Others, such as scales, go along with them."""
        reduces = any(loop.kind == "reduce" for loop in self.loops)
        if not reduces or not self.reads or not all(map(self.is_reused, self.reads)):
            return None
        largest = max(self.reads, key=self.bytes)
        still = [n for n, stride in enumerate(largest.strides) if stride == 0]
        rest = (read for read in self.reads if read is not largest)
        across = max(rest, key=lambda r: (self.size(r, still) > 1, self.bytes(r)), default=None)
        if across is None:
            return None
        pair = (read for read in self.reads if read is largest or read is across)
        wide, other = sorted(pair, key=lambda read: read.strides[-1] == 0)
        return wide, other

    def marked(self, *marks: str | None) -> list[int]:
        return [n for n, loop in enumerate(self.loops) if loop.mark in marks]


def view(stage: Stage, whole: bool = False) -> View:
    """Unless `whole`, it has only the loops inside any that are parallel or hold other stages."""
    plan, first = stage.steps.plan, 0 if whole else fixed_depth(stage)
    nest = plan.nest(stage.handle)
    # AMX reads whole words, so what is inlined into its operands is only read to pack them.
    opened = AMX not in plan.loops[stage.handle].marks.values()
    accesses = _accesses(plan.flow, stage.handle, nest, first, _boxes(stage), opened)
    extents = tuple(map(extent, nest.loops.values()))
    return View(stage.loops[first:], extents[first:], *accesses)


@functools.lru_cache(maxsize=128)  # One rule after another looks at the same stages.
def _accesses(
    flow: Flow, key: str, nest: Nest, first: int, boxes: Boxes, opened: bool
) -> tuple[tuple[AccessPattern, ...], tuple[AccessPattern, ...]]:
    definition = flow.stages[key]

    @functools.cache  # The taps of a stencil all move alike.
    def moving(read: Load) -> tuple[tuple[int | None, ...], bool]:
        offset, from_data = _in_buffer(boxes, read)
        return _strides(offset, from_data, nest)[first:], bool(from_data)

    def access(read: Load, slot: int | None = None) -> AccessPattern:
        strides, from_data = moving(_centred(read))
        return AccessPattern(slot, strides, read.source.constant, ITEM_BYTES[read.dtype], from_data)

    reads = [
        access(read, slot)
        for slot, operand in enumerate(definition.operands)
        for read in loads(flow.expand(operand) if opened else operand)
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
    places = (plan.loops[guest].attach for guest in plan.placed_in.get(stage.handle, ()))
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


def body(stage: Stage) -> Expr:
    """What the innermost statement computes, without the conditions that always hold."""
    return decide(stage.steps.plan.flow.expand(stage.definition.body))


def lanes(stage: Stage) -> int:
    return stage.steps.plan.flow.lanes(stage.definition, stage.target)
