"""Restricts a layer to a span of one sequence."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from registry.workload import Tensor, Workload
from registry.workload.scalar import index
from registry.workload.scalar.expr import (
    COMPARISONS,
    Expr,
    Load,
    Op,
    children,
    load,
    loads,
    transform,
)
from registry.workload.scalar.index import Extent, Index, Var, as_extent, as_index, dim
from registry.workload.tensor import make_stage
from tuner.graph.passes.padding.axes import Role, Roles
from tuner.graph.tensors import without_broadcasts

KEPT_BATCH, KEPT_LENGTH = dim("_kept_batch"), dim("_kept_length")


@dataclass
class Usage:
    """What a layer does with the tokens.

    `axes` has the roles of each tensor's axes, of which it sees only the span. `first` and `last`
    say that it reads those positions, `absolute` that it counts from the first, and `relative` that
    it goes by the distance between two.
    """

    axes: dict[Tensor, list[Role]] = field(default_factory=dict)
    first: bool = False
    last: bool = False
    absolute: bool = False
    relative: bool = False


def usage_of(workload: Workload, roles: Roles, sides: Collection[Tensor]) -> Usage | None:
    """None if it mixes sequences, or moves along one. Of `sides` it may also see whole axes."""
    if any(stage.is_sequential for stage in workload.stages):
        return None
    usage, last = Usage(), as_index(roles.tokens.length) - 1
    stages = [stage for stage in workload.stages if not stage.constant]
    bodies = [without_broadcasts(stage.body) for stage in stages if stage.body is not None]
    usage.axes = {x: roles.of_tensor(x) for x in (*workload.inputs, *workload.stages)}
    for read in loads(*bodies):
        for n, (role, at) in enumerate(zip(usage.axes[read.source], read.indices, strict=True)):
            if role == "position" and at in (as_index(0), last):
                usage.first, usage.last = usage.first or at != last, usage.last or at == last
            elif role and not (isinstance(at, Index) and at.var and roles.of_loop(at.var) == role):
                if read.source not in sides:
                    return None
                usage.axes[read.source][n] = None
    if any(roles.of_loop(var) == "batch" for stage in stages for var in stage.reduce_axes):
        return None
    for number in _numbers(bodies, usage.axes):
        used = {var: role for var in number.vars if (role := roles.of_loop(var))}
        if "batch" in used.values():
            return None
        steps = [number.stride(var) for var in used]
        if None in steps or sum(step or 0 for step in steps) != 0:
            usage.absolute = True
        usage.relative |= bool(used)
    return usage


def _numbers(roots: Sequence[Expr], axes: Mapping[Tensor, Sequence[Role]]) -> Iterator[Index]:
    """The indices in them that do more than pick a token. Of a comparison, the difference."""
    stack, seen = list(roots), set[Expr]()
    while stack:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        match node:
            case Index():
                yield node
            case Op(name, (Index() as a, Index() as b)) if name in COMPARISONS:
                yield a - b
            case Load(source, indices):
                stack += (i for i, role in zip(indices, axes[source], strict=True) if not role)
            case _:
                stack += children(node)


def restricted(workload: Workload, roles: Roles, usage: Usage) -> Workload:
    """Over `KEPT_BATCH` and `KEPT_LENGTH`. The limits that are put on the length always hold, and
    only let the reads be proved in range."""
    length, old = KEPT_LENGTH.index, as_index(roles.tokens.length)
    length = index.minimum(length, old) if usage.absolute else length
    length = index.maximum(length, 1) if usage.first or usage.last else length
    extents: dict[Role, Extent] = {"batch": KEPT_BATCH.index, "position": as_extent(length)}
    copies: dict[Tensor, Tensor] = {}
    for x in workload.inputs:
        pairs = zip(usage.axes[x], x.shape, strict=True)
        copies[x] = replace(x, shape=tuple(extents.get(role, size) for role, size in pairs))

    def rewritten(stage: Tensor) -> Tensor:
        own = {
            var: Var(var.name, extents.get(roles.of_loop(var), var.extent), var.kind)
            for var in (*stage.axes, *stage.reduce_axes)
        }

        def moved(node: Expr) -> Expr:
            if isinstance(node, Index):
                return node.substitute({a: b.index for a, b in own.items()})
            if not isinstance(node, Load):
                return node
            pairs = zip(usage.axes[node.source], node.indices, strict=True)
            at = (length - 1 if role == "position" and i == old - 1 else i for role, i in pairs)
            return load(copies[node.source], tuple(at))

        assert stage.body is not None
        axes, reduced = (tuple(map(own.__getitem__, x)) for x in (stage.axes, stage.reduce_axes))
        return make_stage(stage.name, axes, transform(stage.body, moved), stage.reducer, reduced)

    for stage in workload.stages:
        copies[stage] = rewritten(stage)
    return Workload(
        [copies[x] for x in workload.inputs], [copies[workload.outputs[0]]], workload.name
    )
