"""The primitive that sums products of bytes with a dot-product instruction."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from registry.errors import ScheduleError
from registry.schedule.flow import Definition
from registry.schedule.legality import check_placements, refusal
from registry.schedule.loops import Loops, Split
from registry.schedule.primitives.step import Outcome, Step
from registry.schedule.rewrites.stages import new_stage, read, zero_outside
from registry.target import Target
from registry.target.instructions import SWAPPED, Instruction, available
from registry.workload import Tensor
from registry.workload.scalar.expr import Expr, Load, Op, const, load, op, substitute
from registry.workload.scalar.index import Index, Var, as_extent, as_index, ceil_div

_BYTES = ("uint8", "int8")


class _Use(NamedTuple):
    """`fields` are the instruction's, in the order of the stage's operands."""

    instruction: Instruction
    fields: tuple[str, ...]
    operation: str


def tensorize(step: Step, loop: str, instruction: str | None) -> Outcome:
    """for k in 768: C += A[i, k] * W[j, k]  ->  for k in 192: C += dot(A4[i, k], W4[j, k])

    New stages gather each operand's bytes into 32-bit words, so every other step treats the product
    as one of `int32`. The loops stay, and those of this axis now count words.
    """
    plan, stage, handle, target = step
    operands, axis = byte_operands(stage), _axis_of(stage, step.loops, loop)
    if operands is None:
        raise ScheduleError(
            f"cannot tensorize stage {stage.name!r}: it does not sum products of two 8-bit reads."
        )
    if axis is None or axis.kind != "reduce":
        raise refusal(plan, stage, "tensorize", loop, "it must come from one reduction axis.")
    use = _best_use(stage, operands, target, instruction)
    terms = use.instruction.terms
    if not all(can_group(operand, axis, terms) for operand in operands):
        why = f"both operands must move along it by one element, in groups of {terms}."
        raise refusal(plan, stage, "tensorize", loop, why)

    words = Var(axis.name, as_extent(ceil_div(axis.extent or 0, terms)), "reduce")
    reads: list[Load] = []
    corrections: list[Load] = []
    for n, (operand, field) in enumerate(zip(operands, use.fields, strict=True)):
        name = plan.flow.fresh_name(f"{stage.name}_words{n}")
        reads.append(_words(name, operand, field, axis, words, terms))
        if _is_shifted(operand, field):
            name = plan.flow.fresh_name(f"{stage.name}_shift")
            corrections.append(_correction(name, stage, operand, operands[1 - n]))
    made = [node.source for node in (*reads, *corrections)]

    old = stage.tensor
    reduced = [words if each is axis else each for each in old.reduce_axes]
    body = op(use.operation, *reads)
    final = replace(stage, tensor=new_stage(old.name, old.axes, body, reduced, "sum"), body=body)
    if corrections or stage.epilogue is not None:
        value = op("add", final.value, *corrections) if corrections else final.value
        final = replace(final, epilogue=stage.epilogue_for(value, {}))
    new = [Definition.of(tensor, f"{handle}.{n}") for n, tensor in enumerate(made)]
    plan = plan.with_flow(plan.flow.replaced({stage.key: [*new, final]}), new)
    check_placements(plan)
    return Outcome(plan, tuple(each.key for each in new))


def byte_operands(stage: Definition) -> tuple[Load, Load] | None:
    """The two reads, if the stage is an `int32` sum of products of 8-bit values."""
    match stage.body:
        case Op("mul", (Op("cast", (Load() as a,)), Op("cast", (Load() as b,))), "int32"):
            regular = all(isinstance(index, Index) for index in (*a.indices, *b.indices))
            summed = stage.tensor.reducer == "sum" and not stage.term_guards
            if regular and summed and a.dtype in _BYTES and b.dtype in _BYTES:
                return a, b
    return None


def can_group(operand: Load, axis: Var, terms: int) -> bool:
    """Whether one index is `start + axis`, where words that begin at `start` hold nothing else."""
    moving = [i for i in operand.indices if axis in i.vars and isinstance(i, Index)]
    if len(moving) != 1 or moving[0].stride(axis) != 1:
        return False
    start, extent = moving[0] - axis.index, axis.extent
    if start == as_index(0):
        return True
    steps = (*start.terms.values(), start.const)
    return isinstance(extent, int) and all(n % terms == 0 for n in (*steps, extent))


def _axis_of(stage: Definition, loops: Loops, loop: str) -> Var | None:
    for relation in reversed(loops.relations):
        if isinstance(relation, Split) and loop in relation.children:
            loop = relation.parent
    return stage.axes[loops.axes.index(loop)] if loop in loops.axes else None


def _best_use(stage: Definition, operands: tuple[Load, Load], target: Target, name: object) -> _Use:
    """The most products a lane; then operands as they are; then a correction of constants."""

    def shifted(use: _Use) -> list[int]:
        return [n for n in range(2) if _is_shifted(operands[n], use.fields[n])]

    def rank(use: _Use) -> tuple[int, int, bool]:
        varying = any(not operands[1 - n].source.constant for n in shifted(use))
        return -use.instruction.terms, len(shifted(use)), varying

    offered = available(target)
    uses = [
        _Use(each, each.fields[::order], each.name + SWAPPED * (order < 0))
        for each in offered
        for order in (1, -1)
        if name in (None, each.name)
    ]
    if fitting := [use for use in uses if len(shifted(use)) < 2]:
        return min(fitting, key=rank)
    wanted = "dot-product instruction" if name is None else f"instruction {name!r:.40}"
    raise ScheduleError(
        f"cannot tensorize stage {stage.name!r}: '{target}' has no {wanted} for "
        f"{operands[0].dtype} × {operands[1].dtype}.\n"
        f"It has: {', '.join(each.name for each in offered) or 'none'}."
    )


def _is_shifted(operand: Load, field: str) -> bool:
    """A byte of the wrong sign is moved by 128 into the field's range."""
    return field in _BYTES and field != operand.dtype


def _words(name: str, operand: Load, field: str, axis: Var, words: Var, terms: int) -> Load:
    """The read of a new stage that holds `terms` of the operand's elements in each of its own."""
    source: Tensor = operand.source
    indices = [index for index in operand.indices if isinstance(index, Index)]
    along = next(d for d, index in enumerate(indices) if axis in index.vars)
    start = indices[along] - axis.index
    size = (axis.extent or 0) if start == as_index(0) else source.shape[along]
    own = [
        Var(f"i{d}", as_extent(ceil_div(size, terms)) if d == along else extent)
        for d, extent in enumerate(source.shape)
    ]

    def element(term: int) -> Expr:
        at = [var.index * terms + term if d == along else var.index for d, var in enumerate(own)]
        value: Expr = read(source, *at)
        if _is_shifted(operand, field):
            value = op("cast", op("add", value, const(128, value.dtype)), dtype=field)
        return zero_outside(value, (at[along], size))

    body = op("word", *map(element, range(terms)), dtype="int32")
    first = Index({t: c // terms for t, c in start.terms.items()}, start.const // terms)
    indices[along] = first + words.index
    return load(new_stage(name, own, body), tuple(indices))


def _correction(name: str, stage: Definition, shifted: Load, other: Load) -> Load:
    """Σ x·w = Σ (x ∓ 128)·w ± 128 Σ w. This is the last term."""
    spatial = [axis for axis in stage.tensor.axes if axis in other.vars]
    own = {a: Var(a.name, a.extent, a.kind) for a in (*spatial, *stage.tensor.reduce_axes)}
    value = op("cast", substitute(other, {a: var.index for a, var in own.items()}), dtype="int32")
    body = op("mul", value, const(128 if shifted.dtype == "uint8" else -128, "int32"))
    axes = list(own.values())
    return read(new_stage(name, axes[: len(spatial)], body, axes[len(spatial) :], "sum"), *spatial)
