"""From a stored plan to the model that it describes, and back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from registry.dispatch.context import is_strict_here
from registry.dispatch.plans import PlanRequest, PlanResolution, resolve_plan
from registry.store.model_plan import Calibration, ModelPlan
from registry.target import Target
from registry.workload.model_key import ModelKey
from tuner.build.served import ServedPlan
from tuner.graph.assemble import printable, remade
from tuner.graph.channels import Channels
from tuner.graph.hashes import structural_hash, weights_digest
from tuner.graph.model import Model
from tuner.graph.passes.chains import fused
from tuner.graph.passes.precision import Narrowing, narrowed
from tuner.graph.sites import Site, precisions_in, sites_of
from tuner.graph.split import SplitModel
from tuner.runtime.memory import Array

OWN = "float32"  # Stands for a site's own precision.

# An arithmetic for each site. Plans go by position, since the hash ignores the names of nodes.
Assignment: TypeAlias = tuple[str, ...]


def key_of(model: Model) -> ModelKey:
    assert model.source is not None
    name = printable(model.name).strip() or "model"
    return ModelKey(name, structural_hash(model.source), weights_digest(model.source))


def served(
    model: Model, target: Target
) -> tuple[Model, Callable[[], ServedPlan], Mapping[str, int]]:
    """The model as the open dispatch blocks have it planned, a description of that plan, and the
    sizes that it was made at."""
    if model.source is None:
        return model, unplanned(model), {}
    answer = resolved(model, target)
    describe = functools.partial(_described, model, answer.without_calibration())
    return planned(model, answer.plan, is_strict_here()), describe, answer.plan.sizes


def resolved(
    model: Model, target: Target, digest: Callable[[], str] | None = None
) -> PlanResolution:
    """A caller that asks often gives the `digest` of the weights, which takes long to work out."""
    source, graph = model.source, model.graph
    assert source is not None and graph is not None
    structure, weights = (functools.partial(x, source) for x in (structural_hash, weights_digest))
    request = PlanRequest(model.name, structure, digest or weights, target, source.max_error, model)
    return resolve_plan(request, lambda x: fault_in(x, sites_of(graph)) if x.is_lossy else None)


def unplanned(model: Model) -> Callable[[], ServedPlan]:
    return functools.partial(_described, model, None)


def planned(model: Model, plan: ModelPlan, strict: bool = False) -> Model:
    if model.graph is not None and plan.is_lossy:
        by_site = narrowings(sites_of(model.graph), plan, strict).items()
        chosen = {node: how for site, how in by_site for node in site.narrow_nodes(how.arithmetic)}
        model = remade(model, narrowed(replace(model.graph, memo=dict(model.graph.memo)), chosen))
    return model if isinstance(model, SplitModel) else fused(model, chains_in(plan))


def chains_in(plan: ModelPlan) -> list[str]:
    return str(plan.choices.get("chains", "")).split()


def narrowings(
    sites: Sequence[Site], plan: ModelPlan, strict: bool = False
) -> dict[Site, Narrowing]:
    statistics = plan.calibration.statistics if plan.calibration else {}
    return {
        site: Narrowing(
            arithmetic,
            Channels(**statistics[name]) if name in statistics else None,
            is_planned=True,
            may_tile=not strict,
        )
        for site, arithmetic, name in zip(sites, assignment_of(plan), plan.precisions, strict=True)
        if arithmetic != OWN
    }


def plan_of(
    sites: Sequence[Site], assignment: Assignment, calibration: Calibration | None
) -> ModelPlan:
    """Not yet measured."""
    pairs = zip(sites, assignment, strict=True)
    precisions = {site.name: precision_of(arithmetic) for site, arithmetic in pairs}
    return ModelPlan(precisions, {"arithmetics": " ".join(assignment)}, None, calibration)


def precision_of(arithmetic: str) -> str:
    return arithmetic.partition("x")[0]


def assignment_of(plan: ModelPlan) -> Assignment:
    return tuple(str(plan.choices.get("arithmetics", " ".join(plan.precisions.values()))).split())


def fault_in(plan: ModelPlan, sites: Sequence[Site]) -> str | None:
    """Why the plan does not fit a model with these sites, as one from another release may not."""
    assignment = assignment_of(plan)
    if not len(assignment) == len(plan.precisions) == len(sites):
        return f"it is for {len(assignment):,} layers, and the model has {len(sites):,}"
    statistics = plan.calibration.statistics if plan.calibration else {}
    for site, arithmetic, (name, precision) in zip(
        sites, assignment, plan.precisions.items(), strict=True
    ):
        if arithmetic not in (OWN, *site.arithmetics) or precision_of(arithmetic) != precision:
            return f"its layer {name!r} cannot be computed in {arithmetic}"
        if name in statistics and not _fit(statistics[name], site.channels):
            return f"its statistics do not fit the layer {name!r}"
    return None


def _fit(statistics: Mapping[str, Array], channels: int) -> bool:
    shapes = {name: x.shape[name == "directions" :] for name, x in statistics.items()}
    wanted = {"mean": (channels,), "deviation": (channels,)}
    return shapes in (wanted, wanted | {"directions": (channels,)})


def _described(model: Model, answer: PlanResolution | None) -> ServedPlan:
    graph = model.graph
    precisions = precisions_in(graph) if graph else {}
    if answer is None:
        reason = f"{model.name} was compiled as it is, and no registry was asked for a plan."
        return ServedPlan("default", None, precisions, reason)
    if graph and answer.plan.is_lossy:
        names = (site.name for site in sites_of(graph))
        precisions |= zip(names, answer.precisions.values(), strict=True)
    return ServedPlan(answer.kind, answer.error, precisions, answer.explain(), answer.record)
