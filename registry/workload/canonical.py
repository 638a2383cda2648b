"""The canonical form of a computation, and the three hashes that come from it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

from registry.errors import WorkloadError
from registry.workload.keys import digest, input_key, sort_stage
from registry.workload.scalar.expr import Expr, Load, load, loads, transform
from registry.workload.scalar.index import Extent, Index, Var
from registry.workload.scans import scans_by_state
from registry.workload.tensor import Tensor, copy_of, make_stage
from registry.workload.validate import MAX_NAME, MAX_TENSORS, valid_extent

CANONICAL_VERSION = 1


class Canonical:
    """A computation's tensors, renamed and in order, and its hashes."""

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        # Every output needs a stage of its own to write it.
        outputs = [
            copy_of(tensor, "copy")
            if tensor.body is None or tensor in outputs[:position]
            else tensor
            for position, tensor in enumerate(outputs)
        ]
        reachable = producers_first(inputs, outputs, lambda stage: stage.producers)
        _check_scans(reachable, outputs)
        dims = _ordered_dims(inputs, reachable)
        dim_names = {var: f"d{position}" for position, var in enumerate(dims)}

        keys = {tensor: input_key(tensor, n, dim_names) for n, tensor in enumerate(inputs)}
        bodies: dict[Tensor, Expr] = {}
        states = {x: n for n, x in enumerate(stage for stage in reachable if stage.is_state)}
        for stage in reachable:
            bodies[stage], keys[stage] = sort_stage(stage, keys, dim_names, states.get(stage))
        reads = {stage: [node.source for node in loads(body)] for stage, body in bodies.items()}
        stages = producers_first(inputs, outputs, reads.__getitem__)

        # Keys describe trees. Positions add which stages are shared, and which are returned.
        tensors = [*inputs, *stages]
        positions = {tensor: position for position, tensor in enumerate(tensors)}
        groups = (*(reads[stage] for stage in stages), outputs)
        wiring = str([[positions[tensor] for tensor in group] for group in groups])
        reductions = [stage for stage in stages if stage.reducer and not stage.is_sequential]
        anchor = max(reductions, key=lambda stage: len(stage.extents), default=outputs[0])

        renamed = _renamed(inputs, stages, bodies)
        self.inputs = tuple(renamed[tensor] for tensor in inputs)
        self.outputs = tuple(renamed[tensor] for tensor in outputs)
        self.stages = tuple(renamed[tensor] for tensor in stages)
        self.anchor = renamed[anchor]
        self.dims = tuple(var.name for var in dims)
        self.hash = _hash("exact", wiring, *(keys[tensor].exact for tensor in tensors))
        self.family_hash = _hash("family", wiring, *(keys[tensor].family for tensor in tensors))
        self.anchor_hash = _hash("anchor", keys[anchor].opaque)


def rebuilt(
    stage: Tensor, name: str, body: Expr, sources: Mapping[Tensor, Tensor], sizes: Mapping[Var, int]
) -> Tensor:
    """A stage like `stage` on axes of its own, reading other sources, with dimensions bound."""
    old = (*stage.axes, *stage.reduce_axes)
    names = _unique([axis.name for axis in old])
    new = tuple(
        Var(axis_name, bound_extent(extent, sizes), axis.kind)
        for axis, axis_name, extent in zip(old, names, stage.extents, strict=True)
    )
    values: dict[Var, Index | int] = {a: b.index for a, b in zip(old, new, strict=True)}
    values.update(sizes)

    def replace(node: Expr) -> Expr:
        if isinstance(node, Index):
            return node.substitute(values)
        if not isinstance(node, Load):
            return node
        # A `where` that the sizes decide hands back a load that is already replaced.
        return load(sources.get(node.source, node.source), node.indices)

    rank = len(stage.axes)
    return make_stage(name, new[:rank], transform(body, replace), stage.reducer, new[rank:])


def bound_extent(extent: Extent, sizes: Mapping[Var, int]) -> Extent:
    return extent if isinstance(extent, int) else valid_extent(extent.substitute(sizes))


def _check_scans(stages: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    scans_by_state(stages)
    for output in outputs:
        for state in output.states:
            raise WorkloadError(
                f"the output '{output!r}' reads '{state!r}' outside its scan; only what the scan "
                "returns has a value there"
            )


def _hash(*parts: str) -> str:
    return digest("\n".join((str(CANONICAL_VERSION), *parts)))


def producers_first(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    producers: Callable[[Tensor], Sequence[Tensor]],
) -> list[Tensor]:
    """The stages that the outputs need, depth first, each after those that it reads."""
    order: list[Tensor] = []
    seen = set(inputs)
    stack = [(tensor, False) for tensor in reversed(outputs)]
    while stack:
        tensor, is_ready = stack.pop()
        if is_ready:
            order.append(tensor)
        elif tensor not in seen:
            if tensor.body is None:
                raise WorkloadError(
                    f"the outputs read '{tensor!r}', which is not among the workload's inputs"
                )
            seen.add(tensor)
            stack.append((tensor, True))
            stack.extend((producer, False) for producer in reversed(producers(tensor)))
    if len(seen) > MAX_TENSORS:
        raise WorkloadError(f"a workload has at most {MAX_TENSORS} tensors, not {len(seen)}")
    return order


def _ordered_dims(inputs: Sequence[Tensor], stages: Sequence[Tensor]) -> list[Var]:
    """As they appear in the inputs' shapes; then any others, by name."""
    groups = [e.vars for tensor in inputs for e in tensor.shape if isinstance(e, Index)]
    groups.append(frozenset().union(*(stage.dims for stage in stages)))
    return list(dict.fromkeys(var for group in groups for var in sorted(group, key=str)))


def _renamed(
    inputs: Sequence[Tensor], stages: Sequence[Tensor], bodies: Mapping[Tensor, Expr]
) -> dict[Tensor, Tensor]:
    given = [tensor.name for tensor in inputs if tensor.name]
    for name in given:
        if given.count(name) > 1:
            raise WorkloadError(f"two inputs are named '{name}'; give each its own name")
    unnamed = {tensor: f"x{n}" for n, tensor in enumerate(inputs) if not tensor.name}
    names = iter(_unique([*unnamed.values(), *(stage.name for stage in stages)], given))
    result = {t: t if t.name else dataclasses.replace(t, name=next(names)) for t in inputs}
    for stage in stages:
        result[stage] = rebuilt(stage, next(names), bodies[stage], result, {})
    return result


def _unique(names: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """The first use of a name keeps it; later ones get a suffix that nothing else has."""
    used = set(taken)
    result = []
    for name in names:
        candidate, suffix = name, 0
        while candidate in used or (suffix and candidate in names):
            suffix += 1
            candidate = f"{name[: MAX_NAME - 5]}_{suffix}"
        used.add(candidate)
        result.append(candidate)
    return result
