"""Primitives that replace one stage with several."""

from __future__ import annotations

from dataclasses import replace

from registry.errors import ScheduleError
from registry.schedule.flow import Definition
from registry.schedule.legality import check_placements, refusal, require_unplaced
from registry.schedule.primitives.step import Outcome, Step
from registry.schedule.rewrites import REWRITES
from registry.schedule.rewrites.stages import Replacement, new_stage
from registry.workload.scalar.expr import load, substitute
from registry.workload.scalar.index import Var


def rfactor(step: Step, loop: str) -> Outcome:
    """for ko, ki: S += x  ->  for ko, ki: P[ko] += x; for ko: S += P[ko]

    In the new stage the loop is spatial, and comes first. Both stages start with plain loops.
    """
    plan, stage, *_ = step
    if not step.loops.reduces(loop):
        raise refusal(plan, stage, "rfactor", loop, "it is not a reduction loop.")
    require_unplaced(plan, stage, "rfactor")
    tensor, nest = stage.tensor, plan.nest(stage.key)
    factored = nest.loops[loop]
    reduced = [var for var in nest.loops.values() if var.kind == "reduce"]
    lifted = Var(factored.name, factored.extent)
    values = {a: nest.axes[a].substitute({factored: lifted.index}) for a in tensor.reduce_axes}
    guards = [g for g in nest.term_guards if all(var.kind != "spatial" for var in g.vars)]
    guards += [g.substitute(values) for g in stage.term_guards]

    name = plan.flow.fresh_name(f"{stage.name}_partial")
    others = [var for var in reduced if var is not factored] or [Var("r", 1, "reduce")]
    partial = new_stage(
        name, [lifted, *tensor.axes], substitute(stage.body, values), others, tensor.reducer
    )
    across = Var(factored.name, factored.extent, "reduce")
    gathered = load(partial, tuple(axis.index for axis in (across, *tensor.axes)))
    final = new_stage(stage.name, tensor.axes, gathered, [across], tensor.reducer)

    first = replace(
        Definition.of(partial, f"{step.handle}.0"),
        term_guards=tuple(guard.substitute({factored: lifted.index}) for guard in guards),
        zero_guards=tuple(guard.substitute(values) for guard in stage.zero_guards),
    )
    return _replace(step, [first], Replacement([], final, {}))


def rewrite(step: Step, name: str, params: dict[str, int]) -> Outcome:
    """Replace the stage with equivalent ones. The last of them takes over this stage's handle."""
    plan, stage, handle, _ = step
    if not isinstance(name, str) or name not in REWRITES:
        raise ScheduleError(f"unknown rewrite {name!r}: use one of {', '.join(REWRITES)}.")
    known = REWRITES[name]
    if not isinstance(params, dict):
        raise ScheduleError(f"the parameters of rewrite {name!r} must be named.")
    for param, value in params.items():
        if type(value) is not int or value not in known.params.get(param, ()):
            offered = "; ".join(f"{p} in {values}" for p, values in known.params.items())
            raise ScheduleError(
                f"rewrite {name!r} takes {offered or 'no parameters'}, not {param}={value!r}."
            )
    require_unplaced(plan, stage, "rewrite")
    replacement = known.build(plan.flow, stage, **params)
    if replacement and replacement.sweep and step.target.is_gpu and replacement.sweep.parts:
        raise ScheduleError(f"cannot rewrite stage {stage.name!r} by {name}: parts are for CPUs.")
    if replacement and (replacement.sweep or replacement.repair) and plan.flow.sequential:
        why = "its workload has a scan or an update"
        raise ScheduleError(f"cannot rewrite stage {stage.name!r} by {name}: {why}.")
    if replacement is None:
        raise ScheduleError(
            f"cannot rewrite stage {stage.name!r} by {name}: it needs {known.needs}."
        )
    new = [Definition.of(t, f"{handle}.{n}") for n, t in enumerate(replacement.producers)]
    return _replace(step, new, replacement)


def _replace(step: Step, producers: list[Definition], replacement: Replacement) -> Outcome:
    plan, stage, handle, _ = step
    last, axes = replacement.last, replacement.axes
    assert last.body is not None
    final = replace(
        stage,
        root=handle,
        tensor=last,
        body=last.body,
        store=tuple(index.substitute(axes) for index in stage.store),
        guards=(*replacement.guards, *(guard.substitute(axes) for guard in stage.guards)),
        term_guards=(),
        zero_guards=replacement.zero_guards,
        skips=replacement.skips,
        sweep=replacement.sweep,
        repair=replacement.repair,
    )
    if stage.epilogue is not None:
        final = replace(final, epilogue=stage.epilogue_for(final.value, axes))
    changes = {stage.key: [*producers, final]}
    for other in replacement.absorbed:
        require_unplaced(plan, other, "rewrite")
        changes[other.key] = [replace(other, merged_into=stage.key)]
    plan = plan.with_flow(plan.flow.replaced(changes), [*producers, final])
    check_placements(plan)
    return Outcome(plan, tuple(producer.key for producer in producers))
