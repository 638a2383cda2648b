"""The primitive that sums narrow products with a dot-product instruction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from registry.errors import ScheduleError
from registry.schedule.flow import Definition
from registry.schedule.legality import check_placements, refusal
from registry.schedule.loops import Loops
from registry.schedule.matrix_tile import matrix_tile
from registry.schedule.primitives.factors import Factor, can_group, factors_of
from registry.schedule.primitives.step import Outcome, Step
from registry.schedule.primitives.tensor_cores import on_tensor_cores
from registry.schedule.rewrites.stages import fold, new_stage, read, zero_outside
from registry.target import Target
from registry.target.instructions import AMX, SWAPPED, Instruction, available, tensor_cores
from registry.workload import Tensor
from registry.workload.scalar.dtypes import ITEM_BYTES
from registry.workload.scalar.expr import Expr, Load, const, load, op, substitute
from registry.workload.scalar.index import Index, Var, as_extent, as_index, ceil_div

_BYTES = ("uint8", "int8")


class DotUse(NamedTuple):
    """`fields` are the instruction's, in the order of the stage's factors, each of which is
    lowered by its shift to fit. One step of the loop takes `words` of them."""

    instruction: Instruction
    fields: tuple[str, ...]
    operation: str
    shifts: tuple[int, ...]
    words: int

    @property
    def step(self) -> int:
        """The terms that one step of the loop sums."""
        return self.instruction.terms * self.words


def tensorize(step: Step, loop: str, instruction: str | None) -> Outcome:
    """for k in 768: C += A[i, k] * W[j, k]  ->  for k in 192: C += dot(A4[i, k], W4[j, k])

    New stages gather each factor's elements into 32-bit words, so every other step treats the
    product as one of `int32`. The loops stay, and those of this axis now count words. A constant of
    four bits or two has several words in one, which a shift and a mask take apart.

    A GPU uses its tensor cores instead, unless a dot product is named.
    """
    plan, stage, handle, target = step
    if instruction == AMX:
        return _on_matrix_tiles(step, loop)
    cores = tensor_cores(target)
    if core := next((each for each in cores if instruction in (None, each.name)), None):
        return on_tensor_cores(step, loop, core)
    factors, axis = factors_of(stage), _axis_of(stage, step.loops, loop)
    if factors is None:
        raise ScheduleError(
            f"cannot tensorize stage {stage.name!r}: it does not sum products of two 8-bit reads, "
            "or of two in int16 or in bfloat16."
        )
    if axis is None or axis.kind != "reduce":
        raise refusal(plan, stage, "tensorize", loop, "it must come from one reduction axis.")
    if (use := best_use(factors, target, instruction)) is None:
        names = [each.name for each in cores] + [each.name for each in available(target)]
        wanted = (
            "dot-product instruction" if instruction is None else f"instruction {instruction!r:.40}"
        )
        raise ScheduleError(
            f"cannot tensorize stage {stage.name!r}: '{target}' has no {wanted} for "
            f"{factors[0].dtype} × {factors[1].dtype}.\n"
            f"It has: {', '.join(names) or 'none'}."
        )
    if not all(can_group(factor, axis, use.step) for factor in factors):
        why = f"both operands must move along it by one element, in groups of {use.step}."
        raise refusal(plan, stage, "tensorize", loop, why)

    steps = Var(axis.name, as_extent(ceil_div(axis.extent or 0, use.step)), "reduce")
    made: list[Tensor] = []
    words: list[list[Expr]] = []
    corrections: list[Load] = []
    for n, factor in enumerate(factors):
        name, gather = f"{stage.name}_words{n}", _read_words if factor.read else _constant_words
        tensor, own = gather(plan.flow.fresh_name(name), stage, factor, use, n, axis, steps)
        made.append(tensor)
        words.append(own)
        if shift := use.shifts[n]:
            name = plan.flow.fresh_name(f"{stage.name}_shift")
            corrections.append(_correction(name, stage, shift, factors[1 - n].value))
    made += [node.source for node in corrections]

    old = stage.tensor
    reduced = [steps if each is axis else each for each in old.reduce_axes]
    dots = (op(use.operation, *pair, dtype=old.dtype) for pair in zip(*words, strict=True))
    body = fold("add", dots)
    final = replace(stage, tensor=new_stage(old.name, old.axes, body, reduced, "sum"), body=body)
    if corrections or stage.epilogue is not None:
        value = op("add", final.value, *corrections) if corrections else final.value
        final = replace(final, epilogue=stage.epilogue_for(value, {}))
    new = [Definition.of(tensor, f"{handle}.{n}") for n, tensor in enumerate(made)]
    plan = plan.with_flow(plan.flow.replaced({stage.key: [*new, final]}), new)
    check_placements(plan)
    return Outcome(plan, tuple(each.key for each in new))


def _on_matrix_tiles(step: Step, loop: str) -> Outcome:
    """for ko, unroll ii, ki, vectorize ji: C += dot(..)  ->  for ko: tile += tile × tile"""
    if marked := step.loops.marks.get(loop):
        raise refusal(step.plan, step.stage, "tensorize", loop, f"it is already marked {marked}.")
    plan = step.with_loops(marks={**step.loops.marks, loop: AMX})
    if isinstance(why := matrix_tile(plan, step.stage, step.target), str):
        raise refusal(plan, step.stage, "tensorize", loop, why)
    return Outcome(plan)


def best_use(factors: Sequence[Factor], target: Target, name: object = None) -> DotUse | None:
    """Prefers the most products a lane, then one instruction to several, then unshifted factors,
    then a constant correction."""

    def use(each: Instruction, order: int) -> DotUse:
        fields = each.fields[::order]
        bits = min(factor.bits for factor in factors)
        words = 32 // each.terms // bits if bits < 8 else 1
        shifts = tuple(map(_shift, factors, fields))
        return DotUse(each, fields, each.name + SWAPPED * (order < 0), shifts, words)

    def rank(use: DotUse) -> tuple[int, ...]:
        varying = any(shift and not factors[1 - n].constant for n, shift in enumerate(use.shifts))
        own = use.instruction
        return -own.terms, not own.accumulates, sum(map(bool, use.shifts)), varying, -own.run

    def is_exact(use: DotUse) -> bool:
        most = (use.instruction.most or (math.inf,) * 2)[:: -1 if SWAPPED in use.operation else 1]
        for factor, field, shift, limit in zip(factors, use.fields, use.shifts, most, strict=True):
            if ITEM_BYTES[factor.dtype] > ITEM_BYTES[field]:
                return False
            if limit < math.inf and max(abs(n - shift) for n in factor.range) > limit:
                return False
        return not all(use.shifts)

    dtype = factors[0].value.dtype
    offered = (x for x in available(target) if x.result == dtype and name in (None, x.name))
    uses = (use(each, order) for each in offered for order in (1, -1))
    return min(filter(is_exact, uses), key=rank, default=None)


def _axis_of(stage: Definition, loops: Loops, loop: str) -> Var | None:
    return None if loops.is_fused(loop) else stage.axes[loops.sources(loop)[0]]


def _shift(factor: Factor, field: str) -> int:
    """A byte of the wrong sign is moved by 128 into the field's range."""
    if factor.bits < 8:
        return factor.least
    return 0 if field not in _BYTES or field == factor.dtype else 128 if field == "int8" else -128


def _read_words(
    name: str, stage: Definition, factor: Factor, use: DotUse, n: int, axis: Var, steps: Var
) -> tuple[Tensor, list[Expr]]:
    """A stage like the one that is read, with words along the axis, and a step's reads of it."""
    assert factor.read is not None
    source, terms = factor.read.source, use.instruction.terms
    indices = [index for index in factor.read.indices if isinstance(index, Index)]
    along = next(d for d, index in enumerate(indices) if axis in index.vars)
    start = indices[along] - axis.index
    size = (axis.extent or 0) if start == as_index(0) else source.shape[along]
    own = [
        Var(f"i{d}", as_extent(ceil_div(size, use.step) * use.words) if d == along else extent)
        for d, extent in enumerate(source.shape)
    ]

    def element(term: int) -> Expr:
        at = [var.index * terms + term if d == along else var.index for d, var in enumerate(own)]
        value: Expr = read(source, *at)
        if use.shifts[n]:
            value = op("cast", op("add", value, const(128, value.dtype)), dtype=use.fields[n])
        return zero_outside(value, (at[along], size))

    tensor = new_stage(name, own, op("word", *map(element, range(terms)), dtype="int32"))
    first = Index({t: c // terms for t, c in start.terms.items()}, start.const // terms)
    places = (first + steps.index * use.words + word for word in range(use.words))
    return tensor, [load(tensor, (*indices[:along], at, *indices[along + 1 :])) for at in places]


def _constant_words(
    name: str, stage: Definition, factor: Factor, use: DotUse, n: int, axis: Var, steps: Var
) -> tuple[Tensor, list[Expr]]:
    """The same for a factor that is worked out from constants, with one element for each step."""
    used = [var for var in stage.axes if var in factor.value.vars]
    own = {var: Var(var.name, steps.extent if var is axis else var.extent) for var in used}
    terms = use.instruction.terms
    field = use.fields[n] if use.fields[n] in _BYTES else factor.dtype

    def element(term: int) -> Expr:
        at = {old: new.index for old, new in own.items()} | {
            axis: own[axis].index * use.step + term
        }
        value = op("sub", substitute(factor.value, at), const(use.shifts[n], "int32"))
        return zero_outside(op("cast", value, dtype=field), (at[axis], axis.extent or 0))

    def moved(name: str, value: Expr, word: int) -> Expr:
        return op(name, value, const(word * factor.bits, "int32")) if word else value

    groups = (range(word * terms, (word + 1) * terms) for word in range(use.words))
    words = (op("word", *map(element, group), dtype="int32") for group in groups)
    placed = (moved("shl", value, word) for word, value in enumerate(words))
    tensor = new_stage(name, list(own.values()), fold("bitor", placed))
    held = read(tensor, *(steps if var is axis else var for var in used))
    if use.words == 1:
        return tensor, [held]
    mask = sum((1 << factor.bits) - 1 << 32 // terms * term for term in range(terms))
    return tensor, [
        op("bitand", moved("shr", held, word), const(mask, "int32")) for word in range(use.words)
    ]


def _correction(name: str, stage: Definition, shift: int, other: Expr) -> Load:
    """Σ x·w = Σ (x - shift)·w + shift Σ w. This is the last term."""
    spatial = [axis for axis in stage.tensor.axes if axis in other.vars]
    own = {a: Var(a.name, a.extent, a.kind) for a in (*spatial, *stage.tensor.reduce_axes)}
    body = op("mul", substitute(other, {a: v.index for a, v in own.items()}), const(shift, "int32"))
    axes = list(own.values())
    return read(new_stage(name, axes[: len(spatial)], body, axes[len(spatial) :], "sum"), *spatial)
