"""The checks that primitives share. Any plan that passes them lowers to a correct kernel.

They look at the order and placement of loops, and never at sizes.
`tests/tuner/test_random_schedules.py` tries them with random steps between guard pages.
"""

from __future__ import annotations

from collections.abc import Iterable

from registry.errors import ScheduleError
from registry.schedule.flow import Definition
from registry.schedule.plan import Plan
from registry.workload.scalar.expr import loads

MAX_FACTOR = 1 << 40
_NESTING, _MARKING = ("split", "fuse", "reorder", "grain"), ("parallel", "vectorize", "unroll")
_IN_ORDER = "two of its turns may change one element, so they keep their order."


def refusal(plan: Plan, stage: Definition, verb: str, loop: str, why: str) -> ScheduleError:
    name = plan.loops[stage.key].name(loop)
    return ScheduleError(f"cannot {verb} loop {name!r} of stage {stage.name!r}: {why}")


def require_count(what: str, value: object) -> None:
    if type(value) is not int or not 1 <= value <= MAX_FACTOR:
        raise ScheduleError(f"{what} must be a positive integer up to 2**40, not {value!r}.")


def require_bare(plan: Plan, stage: Definition, verb: str, loop: str) -> None:
    """A loop that is about to be replaced must carry nothing."""
    loops = plan.loops[stage.key]
    if loop in loops.marks:
        carried = f"it is marked {loops.marks[loop]}"
    elif loop == loops.tile_at:
        carried = "the stage accumulates at it"
    elif loop in loops.packs.values() or any(p.loop == loop for p in loops.prefetches):
        carried = "an operand is packed or prefetched at it"
    elif plan.attached(stage.key, loop):
        carried = "another stage is computed at it"
    else:
        return
    raise refusal(plan, stage, verb, loop, f"{carried}.\nSplit and fuse loops first.")


def require_unplaced(plan: Plan, stage: Definition, action: str) -> None:
    """A stage whose loops are about to go must have nothing that hangs on them."""
    loops = plan.loops[stage.key]
    hosts = plan.placed_in.get(stage.key)
    if hosts or loops.marks or loops.attach or loops.tile_at or loops.packs or loops.prefetches:
        raise ScheduleError(
            f"cannot {action} stage {stage.name!r}: its loops are already marked or placed.\n"
            "Take this step before the others."
        )


def require_update_step(plan: Plan, stage: Definition, op: str, loop: str | None) -> None:
    if op not in (*_NESTING, *_MARKING):
        raise ScheduleError(
            f"cannot {op} in stage {stage.name!r}: it is an update.\n"
            f"Use {', '.join((*_NESTING, *_MARKING))}."
        )
    if op in _MARKING and loop and plan.loops[stage.key].reduces(loop):
        raise refusal(plan, stage, f"apply {op} to", loop, _IN_ORDER)


def check_update_order(plan: Plan, stage: Definition) -> None:
    loops = plan.loops[stage.key]
    given, written = (filter(loops.reduces, x) for x in (loops.order, loops.by_significance()))
    for loop, expected in zip(given, written, strict=True):
        if loop != expected:
            raise refusal(plan, stage, "reorder", loop, _IN_ORDER)


def check_vector_loop(plan: Plan, stage: Definition) -> None:
    """A vector loop is innermost, and nothing is placed inside it."""
    loops = plan.loops[stage.key]
    for loop, mark in loops.marks.items():
        if mark != "vectorize":
            continue
        if loop != loops.order[-1]:
            inner = ", ".join(map(loops.name, loops.order[loops.depth(loop) :]))
            why = f"it must be innermost, but it encloses {inner}.\nUse reorder to put it last."
            raise refusal(plan, stage, "vectorize", loop, why)
        if loop in (loops.tile_at, *loops.packs.values()) or plan.attached(stage.key, loop):
            why = "a buffer is placed at it.\nPlace buffers at a loop further out."
            raise refusal(plan, stage, "vectorize", loop, why)


def check_placements(plan: Plan, keys: Iterable[str] | None = None) -> None:
    """Each of these stages, or of all, is read only inside the loop that it is computed at."""
    keys = frozenset[str]().union(*plan.placed_in.values()) if keys is None else keys
    for key in sorted(keys, key=plan.flow.positions.__getitem__):
        loops = plan.loops[key]
        if loops.attach is None:
            continue
        stage, (host, loop) = plan.flow.stages[key], loops.attach
        why = _misplacement(plan, stage, host, plan.loops[host].depth(loop))
        if why:
            raise ScheduleError(
                f"cannot compute stage {stage.name!r} at loop {plan.loops[host].name(loop)!r} "
                f"of stage {plan.flow.stages[host].name!r}: {why}"
            )


def _misplacement(plan: Plan, stage: Definition, host: str, depth: int) -> str | None:
    flow, host_loops = plan.flow, plan.loops[host]
    if flow.is_output(stage):
        return "it is an output, or a scan or an update has it, so all of it is needed."
    if flow.stages[host].sweep:
        return "that stage's rewrite has fixed all that is inside its loops."
    if not stage.stores_in_place:
        return "its loops do not run over the axes of the tensor that it writes."
    for consumer in flow.consumers(stage):
        if consumer.key != host:
            at = dict(plan.hosts(consumer.key)).get(host)
            if host_loops.depth(at) < depth:
                return (
                    f"stage {consumer.name!r} reads it outside that loop.\n"
                    f"Compute {consumer.name!r} there first."
                )
            continue
        in_epilogue = any(read.source is stage.writes for read in flow.epilogue_reads(consumer))
        if in_epilogue and host_loops.tile_depth < depth:
            return "the write-back reads it outside that loop.\nChoose a loop further out."
        for slot, at in host_loops.packs.items():
            packed = loads(flow.expand(consumer.operands[slot]))
            if host_loops.depth(at) < depth and any(r.source is stage.writes for r in packed):
                return "it is packed outside that loop.\nPack it at that loop or further in."
    return None
