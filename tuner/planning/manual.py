"""The plan that a user spells out for `Registry.commit_plan`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from registry.errors import ArgumentError
from registry.store.model_plan import PRECISIONS, Calibration, ModelPlan
from registry.target import Target
from registry.workload.model_key import ModelKey
from tuner.build import plans
from tuner.build.compile import compile
from tuner.build.compiled import CompiledModel
from tuner.build.plans import OWN, Assignment
from tuner.graph.assemble import remade
from tuner.graph.model import Model
from tuner.graph.phases import phases_of
from tuner.graph.sites import Site, sites_of
from tuner.planning import probes
from tuner.planning.arithmetics import CALIBRATED, bytes_on
from tuner.planning.errors import Judge
from tuner.planning.samples import LEAST, Samples, samples_by_phase
from tuner.planning.times import timed, total

_MOST_SHOWN = 5


def plannable(model: Model) -> Model:
    return replace(model, planner=_manual_plans)


def _manual_plans(
    model: Model, precisions: Mapping[str, str], given: object, target: Target
) -> list[tuple[ModelKey, ModelPlan, float | None]]:
    """One for each phase. One that has no samples gets a plan without."""
    if any(phase.source is None for phase in phases_of(model)):
        raise ArgumentError("a plan needs the model that load_onnx or from_torch returned")
    samples = {} if given is None else samples_by_phase(model, given, LEAST)
    return [_manual_plan(x, precisions, samples.get(x), target) for x in phases_of(model)]


def _manual_plan(
    model: Model, precisions: Mapping[str, str], samples: Samples | None, target: Target
) -> tuple[ModelKey, ModelPlan, float | None]:
    """Without samples it is neither calibrated nor measured."""
    graph = model.graph
    assert graph is not None
    if graph.precision:
        raise ArgumentError(
            f"the model was loaded with precision={graph.precision!r}: leave that out"
        )
    sites, key = sites_of(graph), plans.key_of(model)
    assignment = _matched(sites, precisions)
    if samples is None:
        plan = plans.plan_of(sites, assignment, None)
        return key, plan if plan.is_lossy else replace(plan, error=0.0), None
    assignment = tuple(bytes_on(target) if x == "int8" else x for x in assignment)

    def compiled(each: Model) -> CompiledModel:
        return compile(replace(each, source=None), target)

    own = compiled(model)
    judge = Judge(own, samples.held_out, samples.seen)
    narrow = [site for site, x in zip(sites, assignment, strict=True) if x in CALIBRATED]
    statistics = probes.observed(
        graph, narrow, samples.seen, lambda x: compiled(remade(model, x)), "int4" in assignment
    )
    plan = plans.plan_of(sites, assignment, Calibration(statistics, {}) if statistics else None)
    error, is_finite = judge.verdict(run := compiled(plans.planned(model, plan)))
    if not is_finite:
        raise ArgumentError(
            "with these precisions, the model's results on the samples are not finite"
        )
    before, after = timed([own, run], samples.usual)
    named = {
        node.name: x
        for site, x in zip(sites, plan.precisions.values(), strict=True)
        for node in site.nodes
    }
    layers = tuple(x._replace(precision=named.get(x.name, OWN)) for x in after)
    sizes = samples.usual[0].sizes
    return (
        key,
        replace(plan, error=error, sizes=sizes, before=total(before), layers=layers),
        total(after),
    )


def _matched(sites: Sequence[Site], precisions: Mapping[str, str]) -> Assignment:
    """The first pattern that matches decides. A site that cannot take it keeps its own."""
    if not isinstance(precisions, Mapping) or not all(isinstance(x, str) for x in precisions):
        raise ArgumentError(
            f"precisions maps layers' names or patterns to precisions, as in {{'*': 'int16'}}; "
            f"it is not {precisions!r}"
        )

    def matches(site: Site, pattern: str) -> bool:
        return site.name == pattern or fnmatchcase(site.name, pattern)

    for pattern, precision in precisions.items():
        if precision not in PRECISIONS:
            raise ArgumentError(
                f"the precision of {pattern!r} is one of {', '.join(PRECISIONS)}, not {precision!r}"
            )
        if not any(matches(site, pattern) for site in sites):
            names = ", ".join(repr(site.name) for site in sites[:_MOST_SHOWN]) or "none"
            raise ArgumentError(
                f"{pattern!r} matches no layer that has a precision. Those are {names}"
                + ", and the others in run.plan.precisions" * (len(sites) > _MOST_SHOWN)
            )
    wanted = (next((x for p, x in precisions.items() if matches(site, p)), OWN) for site in sites)
    return tuple(x if x in site.arithmetics else OWN for site, x in zip(sites, wanted, strict=True))
