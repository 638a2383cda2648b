"""Primitives that choose where a stage is computed."""

from __future__ import annotations

from dataclasses import replace

from registry.errors import ScheduleError
from registry.schedule.flow import Definition, Flow, is_regular
from registry.schedule.legality import check_placements, check_vector_loop, require_unplaced
from registry.schedule.plan import undecided
from registry.schedule.primitives.step import Outcome, Step
from registry.workload.scalar.expr import Expr, Load, loads, substitute, transform
from registry.workload.scalar.index import Atom, Index, Var, as_index
from registry.workload.scalar.ranges import bounds, simplify


def compute_at(step: Step, loop: str) -> Outcome:
    """for i: P[i]; for io, ii: C[..] = P[io * 8 + ii]  ->  for io: (for 8: P; for ii: C)"""
    plan, stage, *_ = step
    host = next(plan.flow.stages[key] for key, loops in plan.loops.items() if loop in loops.order)
    if plan.flow.positions[host.key] <= plan.flow.positions[stage.key]:
        raise ScheduleError(
            f"cannot compute stage {stage.name!r} at a loop of stage {host.name!r}: that stage "
            "does not read it.\nChoose a loop of one of its consumers."
        )
    plan = step.with_loops(attach=(host.key, loop))
    check_vector_loop(plan, host)
    # Only what was already around or inside the stage can have lost a reader.
    check_placements(plan, [stage.key, *step.plan.launch_of(stage.key)[1:]])
    return Outcome(plan)


def inline(step: Step, into: str | None) -> Outcome:
    """P[i] = f(i); C[i] = g(P[i])  ->  C[i] = g(f(i))

    An output, or a stage given its producer as `into`, moves into that producer's write-back.
    """
    plan, stage, *_ = step
    flow = plan.flow
    if stage.tensor.reducer is not None:
        raise ScheduleError(
            f"cannot inline stage {stage.name!r}: it is a reduction.\nUse compute_at."
        )
    if stage.epilogue is not None or stage.guards or not stage.stores_in_place:
        raise ScheduleError(f"cannot inline stage {stage.name!r}: it writes for another stage.")
    require_unplaced(plan, stage, "inline")

    if into is not None:
        flow = _merge(flow, stage, flow.stages[into])
    elif flow.is_output(stage):
        producers = [flow.producers.get(read.source) for read in flow.reads(stage)]
        hosts = [p for p in producers if p is not None and can_merge(flow, stage, p)]
        if not hosts:
            raise ScheduleError(
                f"cannot inline stage {stage.name!r}: it is an output, and it is not the one, "
                "elementwise reader of any stage."
            )
        flow = _merge(flow, stage, max(hosts, key=lambda p: p.tensor.reducer is not None))
    else:
        flow = flow.replaced({stage.key: [replace(stage, inlined=True)]})
    plan = plan.with_flow(flow)
    check_placements(plan)
    return Outcome(plan)


def can_merge(flow: Flow, stage: Definition, producer: Definition) -> bool:
    """Whether `stage` can become part of the write-back of `producer`."""
    return not isinstance(_placing(flow, stage, producer), str)


def _merge(flow: Flow, stage: Definition, producer: Definition) -> Flow:
    axes = _placing(flow, stage, producer)
    if isinstance(axes, str):
        raise ScheduleError(f"cannot inline stage {stage.name!r} into {producer.name!r}: {axes}.")

    value = producer.value if producer.epilogue is None else producer.epilogue

    def use_value(node: Expr) -> Expr | None:
        return value if isinstance(node, Load) and node.source is producer.writes else None

    body = transform(flow.expand(stage.body), lambda node: node, use_value)
    edges = [
        edge
        for axis, size in zip(stage.tensor.axes, stage.tensor.shape, strict=True)
        for edge in (axes[axis], size - 1 - axes[axis])
    ]
    merged = replace(
        producer,
        writes=stage.writes,
        store=tuple(axes[axis] for axis in stage.tensor.axes),
        guards=(*producer.guards, *undecided(edges)),
        epilogue=substitute(body, axes),
    )
    # The producer moves down, since the write-back may read stages that came after it.
    absorbed = replace(stage, merged_into=producer.key)
    return flow.replaced({producer.key: [], stage.key: [merged, absorbed]})


def _placing(flow: Flow, stage: Definition, producer: Definition) -> dict[Var, Index] | str:
    """The axes of `stage` in those of `producer`, or why there is no such map."""
    if not producer.live or flow.is_output(producer):
        return "that stage is inlined, or an output"
    if flow.scan_around(producer.writes) != flow.scan_around(stage.writes):
        return "a scan repeats only one of them"
    if flow.consumers(producer) != [stage]:
        return "it is not the only reader of that stage"
    reads = [read for read in loads(flow.expand(stage.body)) if read.source is producer.writes]
    if len(reads) != 1 or not is_regular(reads[0]):
        return "it reads that stage in several places, or at positions that come from data"

    axes = {axis: as_index(0) for axis in stage.tensor.axes if axis.extent == 1}
    digits: dict[tuple[Index, int], dict[str, Index]] = {}
    for index, size, place in zip(
        reads[0].indices, producer.writes.shape, producer.store, strict=True
    ):
        assert isinstance(index, Index)
        index = simplify(index)
        term = index.term
        if size == 1 and index == as_index(0):
            continue
        if isinstance(term, Var) and term not in axes and term.extent == size:
            axes[term] = place
        elif isinstance(term, Atom) and term.op in ("div", "mod") and term.args[1].is_const:
            parts = digits.setdefault((term.args[0], term.args[1].const), {})
            if term.op in parts or bounds(size - 1 - index)[0] < 0:
                return "it does not read each element of that stage once"
            if term.op == "mod" and size != term.args[1].const:
                return "it does not read each element of that stage once"
            parts[term.op] = place
        else:
            return "it does not read each element of that stage once"
    for (whole, base), parts in digits.items():
        if whole.var is None or whole.var in axes or len(parts) < 2:
            return "it does not read each element of that stage once"
        axes[whole.var] = parts["div"] * base + parts["mod"]
    return axes if len(axes) == len(stage.tensor.axes) else "it is larger than that stage"
