"""Each stored model as the report shows it: its plans, and each plan's layers."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from registry.durations import duration
from registry.store import Record, Registry
from registry.store.frontier import StoredModel, allows, by_model
from registry.store.queries import Filters, is_hash
from registry.store.record import MODEL, NATIVE
from tuner.report.history import History, histories
from tuner.report.log import Log
from tuner.report.text import clipped, rounded

Task = tuple[str, str]  # A workload's hash and a target's name


def matching(db: Registry, filters: Filters) -> list[tuple[StoredModel, History]]:
    """The models that have a plan to show, with the histories by which the log finds them."""
    if filters.get("dialect") not in (None, MODEL):
        return []
    own: Filters = {**filters, "dialect": MODEL}
    models = [x for x in by_model(db.find(top=1, **own)) if plans_of(x)]
    # The filters may leave out a pin that applies here, but was made for another thread count.
    records = itertools.chain(db.find(retired=True, **own), *map(plans_of, models))
    found = {x.task: x for x in histories(records, ())}
    return [(x, found[x.key.hash, x.target]) for x in models]


def plans_of(model: StoredModel) -> list[Record]:
    """Its frontier, and then its pin if that is not on it."""
    return list(dict.fromkeys([*model.plans, *filter(None, [model.pinned])]))


def layers_records(
    db: Registry, models: Sequence[StoredModel], known: Container[Task]
) -> Iterator[Record]:
    """The records of the layers' workloads on their models' targets, but for the `known` ones."""
    layers = ((x, model) for model in models for own in plans_of(model) for x in own.plan.layers)
    tasks = ((layer.workload, model.target) for layer, model in layers)
    wanted = dict.fromkeys(task for task in tasks if task not in known)
    for digest in filter(is_hash, dict.fromkeys(digest for digest, _ in wanted)):
        found = db.find(retired=True, workload=digest, dialect=NATIVE)
        yield from (x for x in found if (x.workload_hash, x.target_name) in wanted)


def described(model: StoredModel, log: Log, places: Mapping[Task, int]) -> dict[str, Any]:
    """`places` are the rows of the workloads. `usual` is the plan that needs no `max_error`."""
    plans = plans_of(model)
    allowed = (x for x in (model.pinned, *plans) if x and allows(None, x))
    return {
        "name": clipped(model.key.name),
        "hash": model.key.hash,
        "dialect": MODEL,
        "usual": next(map(plans.index, allowed), None),
        "plans": [_plan(x, x in model.plans, log, places) for x in plans],
    }


def _plan(record: Record, leads: bool, log: Log, places: Mapping[Task, int]) -> dict[str, Any]:
    plan, seconds, target = record.plan, record.seconds, record.target_name
    return {
        **log.provenance(record),
        "leads": leads,
        "lossy": plan.is_lossy,
        "error": plan.error,
        "seconds": seconds,
        "time": duration(seconds),
        "before": plan.before or None,
        "speedup": rounded(plan.before / seconds) if plan.before and seconds else None,
        "sizes": clipped(", ".join(f"{name}={size}" for name, size in plan.sizes.items())),
        "choices": clipped(", ".join(f"{name}={x}" for name, x in plan.choices.items())),
        "layers": [
            [clipped(name), rounded(own), clipped(precision), places.get((digest, target))]
            for name, own, precision, digest in plan.layers
        ],
    }
