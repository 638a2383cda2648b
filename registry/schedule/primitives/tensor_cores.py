"""What `tensorize` does for a GPU's tensor cores.

A block of 2 × 2 warps, each with 64 × 32 results:

    bi, wi, rows = c.split(i, 2, 64)
    bj, wj, columns = c.split(j, 2, 32)
    ko, ki = c.split(k, 32)
    c.reorder(bi, bj, wi, wj, ko, ki, rows, columns)
    c.bind(bi, "blockIdx.y")
    c.bind(bj, "blockIdx.x")
    c.bind(wi, "threadIdx.y")
    c.bind(wj, "threadIdx.z")
    c.tensorize(ki, "mma")
    c.prefetch(c.operands[0], ko, 2)

For "wgmma", four warps take the place of each.
"""

from __future__ import annotations

from dataclasses import replace

from registry.errors import ScheduleError
from registry.schedule.flow import Definition
from registry.schedule.legality import check_placements, refusal
from registry.schedule.primitives.step import Outcome, Step
from registry.schedule.rewrites.stages import new_stage, read, zero_outside
from registry.schedule.warp_tile import matrix_factors
from registry.target.gpu import VECTOR_BYTES
from registry.target.instructions import TensorCore
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Load, Op, load, op, swapped
from registry.workload.scalar.index import Var, as_extent, ceil_div


def on_tensor_cores(step: Step, loop: str, core: TensorCore) -> Outcome:
    """for ko, ki, i, j: C += A[i, k] * B[k, j]  ->  for ko: (copy both; a warp's ki, i, j)

    A factor that is one read gets a stage that copies it into aligned rows along this loop, which
    then reach shared memory 16 bytes at a time. Inline that stage to read the factor where it lies.
    """
    plan, stage, handle, _ = step
    if not step.loops.reduces(loop):
        raise refusal(plan, stage, "tensorize", loop, "it is not a reduction loop.")
    factors = matrix_factors(plan.flow, stage)
    if factors is None or step.loops.core:
        raise ScheduleError(
            f"cannot tensorize stage {stage.name!r}: "
            + (
                "it is tensorized already."
                if factors
                else "tensor cores sum products of two values in float16, bfloat16, tf32 or 8 bits."
            )
        )
    axis, body = stage.axes[step.loops.sources(loop)[-1]], stage.body
    new: list[Definition] = []
    if isinstance(body, Op) and body.op == "mul":
        sides = list(body.args)
        for n, side in enumerate(sides):
            inner = side.args[0] if isinstance(side, Op) and side.op == "cast" else side
            if isinstance(inner, Load) and inner.dtype == factors[n].dtype and axis in inner.vars:
                copy = _in_rows(plan.flow.fresh_name(f"{stage.name}_rows{n}"), inner, axis)
                sides[n] = swapped(side, inner, copy)
                new.append(Definition.of(copy.source, f"{handle}.{n}"))
        body = op("mul", *sides)
    plan = step.with_loops(core=core)
    plan = plan.with_flow(plan.flow.replaced({stage.key: [*new, replace(stage, body=body)]}), new)
    check_placements(plan)
    return Outcome(plan, tuple(each.key for each in new))


def _in_rows(name: str, factor: Load, axis: Var) -> Load:
    """The same read of a copy, in which the axis moves the last dimension."""
    source, lanes = factor.source, VECTOR_BYTES // ITEM_BYTES[factor.dtype]
    last = max(d for d, index in enumerate(factor.indices) if axis in index.vars)
    own = [Var(f"i{d}", size) for d, size in enumerate(source.shape)]
    own[last] = Var(f"i{last}", as_extent(ceil_div(source.shape[last], lanes) * lanes))
    body = zero_outside(read(source, *own), (own[last].index, source.shape[last]))
    order = sorted(range(len(own)), key=lambda d: d == last)
    copy = new_stage(name, [own[d] for d in order], body)
    return load(copy, tuple(factor.indices[d] for d in order))
