"""Primitives that put a stage's operands or its result in buffers of their own."""

from __future__ import annotations

from dataclasses import replace

from registry.errors import ScheduleError
from registry.schedule.flow import Definition, is_regular
from registry.schedule.legality import check_placements, check_vector_loop, require_count
from registry.schedule.loops import Prefetch
from registry.schedule.plan import Plan
from registry.schedule.primitives.step import Outcome, Step
from registry.workload import Tensor
from registry.workload.scalar.expr import Expr, Load, load, transform
from registry.workload.scalar.index import Var
from registry.workload.tensor import make_stage


def cache_write(step: Step, at: str) -> Outcome:
    """for io, k, ii: C[..] += x  ->  for io: (tile = 0; for k, ii: tile[ii] += x; C[..] = tile)

    The tile must outlive the reduction, so it moves out past any reduction loop around `at`.
    """
    if step.stage.tensor.reducer is None:
        raise ScheduleError(
            f"cannot use cache_write on stage {step.stage.name!r}: it has no reduction, so it "
            "writes each element once."
        )
    return _checked(step, step.with_loops(tile_at=at))


def pack(step: Step, operand: int, at: str | None) -> Outcome:
    """for jo, k, ji: .. W[jo * 64 + ji, k]  ->  P = copy of W; for jo, k, ji: .. P[jo, k, ji]

    The copy is made inside `at`, or before the stage. A constant's is then made only once.
    """
    name = _require_regular(step, "pack", operand)
    if operand in step.loops.packs:
        raise ScheduleError(f"cannot pack {name!r} in stage {step.stage.name!r} twice.")
    return _checked(step, step.with_loops(packs={**step.loops.packs, operand: at}))


def prefetch(step: Step, operand: int, loop: str, distance: int) -> Outcome:
    """for k: .. W[k]  ->  for k: (prefetch W[k + distance]; .. W[k])"""
    _require_regular(step, "prefetch", operand)
    require_count("a prefetch distance", distance)
    prefetches = (*step.loops.prefetches, Prefetch(operand, loop, distance))
    return Outcome(step.with_loops(prefetches=prefetches))


def cache_read(step: Step, operand: int, at: str | None) -> Outcome:
    """for io, ii: .. A[io * 8 + ii]  ->  for io: (copy 8 of A; for ii: .. copy[ii])

    The copy is a new stage in the tensor's own layout, and serves this stage alone.
    """
    plan, stage, handle, _ = step
    source: Tensor = stage.operands[operand].source
    axes = tuple(Var(f"i{d}", size) for d, size in enumerate(source.shape))
    name = plan.flow.fresh_name(f"{source.name}_for_{stage.name}")
    copy = make_stage(name, axes, load(source, tuple(axis.index for axis in axes)))

    def redirect(node: Expr) -> Expr:
        return (
            load(copy, node.indices) if isinstance(node, Load) and node.source is source else node
        )

    key = f"{handle}.0"
    reader = replace(stage, body=transform(stage.body, redirect))
    copier = Definition.of(copy, key)
    plan = plan.with_flow(plan.flow.replaced({stage.key: [copier, reader]}), [copier])
    if at is not None:
        plan = plan.with_loops(key, plan.loops[key].but(attach=(stage.key, at)))
    return _checked(step, plan)._replace(made=(key,))


def _require_regular(step: Step, verb: str, operand: int) -> str:
    read = step.stage.operands[operand]
    if not is_regular(read):
        raise ScheduleError(
            f"cannot {verb} {read.source.name!r} in stage {step.stage.name!r}: it is read at "
            "positions that come from data."
        )
    return str(read.source.name)


def _checked(step: Step, plan: Plan) -> Outcome:
    check_vector_loop(plan, step.stage)
    check_placements(plan, plan.launch_of(step.stage.key))
    return Outcome(plan)
