"""What rules ask about a stage's place among the others, and the sizes of its blocks."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from registry.analysis.view import fixed_depth
from registry.schedule import Loop, Stage
from registry.schedule.flow import Definition, Flow
from registry.schedule.loops import ravel
from registry.workload.scalar.expr import Load
from registry.workload.scalar.index import Index
from registry.workload.scalar.ranges import simplify

# Below this many vector operations, waking another thread costs more than it saves.
PARALLEL_FROM = 4000
# The most stages that a rule places in one host. A longer chain is cut into several groups.
MOST_PLACED = 24


def is_unscheduled(stage: Stage) -> bool:
    """Whether the stage has its plain loops, with nothing marked or placed in them."""
    loops = stage.steps.plan.loops[stage.handle]
    plain = loops.order == loops.axes and not (loops.marks or loops.packs or loops.prefetches)
    return plain and loops.tile_at is None and not stage.inlined and not fixed_depth(stage)


def is_placed(stage: Stage) -> bool:
    return stage.steps.plan.loops[stage.handle].attach is not None


def is_unclaimed(stage: Stage) -> bool:
    """Whether it is a nest of its own that no rule has scheduled yet."""
    return is_unscheduled(stage) and not is_placed(stage)


def fused(stage: Stage, loops: Sequence[Loop]) -> Loop:
    """As `stage.fuse`, but one loop takes no step."""
    return stage.fuse(*loops) if len(loops) > 1 else loops[0]


def feeds_tensor_cores(stage: Stage) -> bool:
    plan = stage.steps.plan
    return any(plan.loops[reader.key].core for reader in plan.flow.consumers(stage.definition))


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


def flat_offset(read: Load) -> Index | None:
    """The read's offset in elements, or None if it comes from data."""
    indices = [index for index in read.indices if isinstance(index, Index)]
    if len(indices) < len(read.indices):
        return None
    return simplify(ravel(zip(indices, read.source.shape, strict=True)))


def block_sizes(total: int, multiple_of: int = 1) -> list[int]:
    """Sizes that cut `total` into nearly equal parts, about three to each doubling."""
    units = -(-total // multiple_of)
    round_numbers = [n << shift for shift in range(units.bit_length()) for n in (1, 3)]
    sizes = {-(-units // parts) for parts in round_numbers}
    sizes |= {n for n in round_numbers if n * 8 <= units}
    sizes |= {n for n in range(1, min(units, 32)) if units % n == 0}
    return [min(size * multiple_of, total) for size in sorted(sizes)]
