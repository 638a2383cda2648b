"""Prints a plan as the loop nest that it stands for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from registry.schedule.arrangement import Arrangement, Copy, Item, Repeat
from registry.schedule.flow import Definition
from registry.schedule.plan import Nest, Plan
from registry.workload.scalar.decide import decide
from registry.workload.scalar.expr import Expr, load, substitute
from registry.workload.scalar.index import Index, Var
from registry.workload.scalar.printing import format_expr
from registry.workload.scalar.ranges import simplify
from registry.workload.scalar.reducers import REDUCERS

_LONGEST = 160


def loop_nest(plan: Plan) -> str:
    return "\n".join(_items(plan, Arrangement(plan).items, 0))


def _items(plan: Plan, items: Sequence[Item], indent: int) -> Iterator[str]:
    for item in items:
        match item:
            case Repeat(step, body):
                yield f"{'  ' * indent}scan {step} in {step.extent}:"
                yield from _items(plan, body, indent + 1)
            case Copy(source, target):
                yield f"{'  ' * indent}{target.name} = copy of {source.name}"
            case _:
                yield from _stage(plan, item, indent, {})


def _stage(plan: Plan, stage: Definition, indent: int, around: dict[Var, Var]) -> Iterator[str]:
    """`around` has the enclosing loops, each with the variable that is printed for it."""
    loops, nest = plan.loops[stage.key], _told_apart(plan, stage, around)

    def text(expr: Expr) -> str:
        written = format_expr(substitute(decide(plan.flow.expand(expr)), nest.axes))
        return written if len(written) <= _LONGEST else written[:_LONGEST] + "…"

    def line(depth: int, content: str) -> str:
        return "  " * (indent + depth) + content

    yield line(0, f"# {stage.name}")
    for depth, loop in enumerate((None, *loops.order)):
        if loop is not None:
            mark = f"{loops.marks[loop]} " if loop in loops.marks else ""
            if loops.core and depth > len(loops.order) - 3:
                mark = f"{loops.core.name} "
            var = nest.loops[loop]
            yield line(depth - 1, f"{mark}for {var.name} in {var.extent}:")
            around = around | {plan.nest(stage.key).loops[loop]: var}
            for producer in plan.attached(stage.key, loop):
                yield from _stage(plan, producer, indent + depth, around)
        for slot in (slot for slot, at in loops.packs.items() if at == loop):
            yield line(depth, f"pack {stage.operands[slot].source.name}")
        for slot, _, distance in (p for p in loops.prefetches if p.loop == loop):
            yield line(depth, f"prefetch {stage.operands[slot].source.name}, {distance} ahead")
        if stage.tensor.reducer and depth == loops.tile_depth:
            held = [x for x in loops.order[depth:] if not (loops.reduces(x) or loops.is_bound(x))]
            inside = [str(nest.loops[x].extent) for x in held]
            yield line(depth, f"acc = tile[{', '.join(inside)}]")

    depth = len(loops.order)
    guards = (*nest.guards, *nest.term_guards)
    if guards:
        yield line(depth, f"if {' and '.join(map(_guard, guards))}:")
        depth += 1
    place = tuple(simplify(index.substitute(nest.axes)) for index in stage.store)
    target = format_expr(load(stage.writes, place))
    if sweep := stage.sweep:
        rows = f"{sweep.queries} of {sweep.row} from {text(sweep.first)}"
        yield line(depth, f"for {rows}, in one pass over {sweep.key} in blocks of {sweep.keys}:")
        score = text(sweep.score).replace(format_expr(sweep.product), "dot")
        yield line(depth + 1, f"dot = sum({' * '.join(map(text, sweep.factors))})")
        yield line(depth + 1, f"acc += softmax({score}) * {text(sweep.value)}")
    elif stage.is_update:
        yield line(depth, text(stage.body))
        return
    elif stage.tensor.reducer is None:
        yield line(depth, f"{target} = {text(stage.epilogue_for(stage.body, {}))}")
        return
    else:
        yield line(depth, f"acc {REDUCERS[stage.tensor.reducer].symbol}= {text(stage.body)}")
    written = text(stage.epilogue_for(stage.value, {})).replace(f"{stage.tensor.name}[]", "acc")
    yield line(loops.tile_depth, f"{target} = {written}")


def _told_apart(plan: Plan, stage: Definition, around: dict[Var, Var]) -> Nest:
    """A loop gets primes until no loop around it, and no dimension, has the same name."""
    nest = plan.nest(stage.key)
    taken = {*plan.flow.workload.dims, *(var.name for var in around.values())}
    loops = {}
    for loop, var in nest.loops.items():
        name = var.name
        while name in taken:
            name += "'"
        taken.add(name)
        loops[loop] = Var(name, var.extent, var.kind)
    values = {nest.loops[loop]: var.index for loop, var in loops.items()}
    values |= {old: var.index for old, var in around.items()}
    axes = {axis: index.substitute(values) for axis, index in nest.axes.items()}
    guards, term_guards = (
        tuple(guard.substitute(values) for guard in own) for own in (nest.guards, nest.term_guards)
    )
    return Nest(loops, axes, guards, term_guards)


def _guard(guard: Index) -> str:
    if guard.const >= 0 and all(coefficient < 0 for coefficient in guard.terms.values()):
        return f"{guard.const - guard} < {guard.const + 1}"
    return f"{guard} >= 0"
