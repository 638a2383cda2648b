"""A key for the program that a schedule gives, so that none is tried twice.

Many traces mean one program: factors are clamped to their extents, a loop of one iteration is no
loop, and independent steps can come in any order. So the key is read from the plan.
"""

from __future__ import annotations

import hashlib

from registry.schedule import Schedule
from registry.schedule.flow import Definition
from registry.schedule.launch import roots
from registry.schedule.plan import Plan
from registry.workload.scalar.expr import Expr
from registry.workload.scalar.index import Index, Var


def fingerprint(schedule: Schedule) -> bytes:
    """Equal for schedules of one workload that differ in nothing that runs."""
    plan = schedule.plan
    rewrites = [(s["name"], s["params"]) for s in schedule.steps.trace if s["op"] == "rewrite"]
    stages = [_stage(plan, stage, schedule.target.threads > 1) for stage in plan.flow.live]
    if schedule.target.is_gpu:
        # Even at a loop of one iteration, a placed stage is no launch of its own.
        stages.append([root.name for root in roots(plan)])
    return hashlib.blake2b(repr((rewrites, stages)).encode(), digest_size=16).digest()


def _stage(plan: Plan, stage: Definition, threaded: bool) -> object:
    loops, nest, outer = plan.loops[stage.key], plan.nest(stage.key), plan.enclosing(stage.key)
    variables = [*outer, *nest.loops.values()]
    numbers = {var: n for n, var in enumerate(v for v in variables if v.extent != 1)}
    axes = {axis: n for n, axis in enumerate(stage.axes)}

    def depth(own_loops: int) -> int:
        return sum(var in numbers for var in variables[: len(outer) + own_loops])

    def mark(loop: str) -> str | None:
        found = loops.marks.get(loop)
        return None if found == "parallel" and not threaded else found

    hosts = [plan.flow.stages[host].name for host, _ in plan.hosts(stage.key)]
    return (
        stage.name,
        stage.writes.name,
        (loops.core, loops.grain),
        [(r.source.name, [_index(i, axes) for i in r.indices]) for r in plan.flow.reads(stage)],
        (hosts, depth(0)) if depth(0) else None,
        [(var.extent, mark(loop)) for loop, var in nest.loops.items() if var in numbers],
        [_index(index, numbers) for index in nest.axes.values()],
        depth(loops.tile_depth) if stage.tensor.reducer or loops.tile_at else None,
        # A constant that is packed outside every loop is packed once, not in each call.
        sorted((slot, depth(loops.depth(at)), at is None) for slot, at in loops.packs.items()),
        sorted((p.slot, depth(loops.depth(p.loop)), p.distance) for p in loops.prefetches),
    )


def _index(index: Expr, numbers: dict[Var, int]) -> object:
    """The index over numbered variables. The others are always 0."""
    if not isinstance(index, Index):
        return "data"
    terms = []
    for term, coefficient in index.terms.items():
        if not isinstance(term, Var):
            terms.append(f"{coefficient} {term.op}{[_index(a, numbers) for a in term.args]}")
        elif term in numbers:
            terms.append(f"{coefficient} {numbers[term]}")
    return index.const, sorted(terms)
