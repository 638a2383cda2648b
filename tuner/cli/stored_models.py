"""How `list` and `show` find and print models and their plans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tuner.cli import options, output

if TYPE_CHECKING:
    from registry.store import Record, Registry
    from registry.store.frontier import StoredModel
    from registry.store.queries import Filters


def matching(db: Registry, filters: Filters) -> list[StoredModel]:
    from registry.store.frontier import by_model

    if filters.get("dialect") not in (None, "model"):
        return []
    of_models: Filters = {**filters, "dialect": "model"}
    return by_model(db.find(top=1, **of_models))


def named(db: Registry, text: str, target: str | None) -> list[StoredModel]:
    """The models that a `RECORD` argument stands for, unless it is a record's or a workload's."""
    if options.record_by_id(db, text):
        return []
    found = matching(db, filters := options.selection(db, text, target))
    return [] if found and any(db.find(top=1, **filters)) else found


def as_json(model: StoredModel) -> dict[str, Any]:
    return {
        **vars(model.key),
        "hash": model.key.hash,
        "target": model.target,
        "plans": list(map(output.record_json, model.plans)),
        "pinned": model.pinned and output.record_json(model.pinned),
    }


def print_models(models: Sequence[StoredModel]) -> None:
    """A table for each model and target: its frontier by rising error, and its pin."""
    for index, model in enumerate(models):
        if index:
            output.say()
        output.say(f"{model.key.name} ({model.key.hash[:12]}) on {model.target}")
        plans = dict.fromkeys([*model.plans, *filter(None, [model.pinned])])
        headers = "plan", "error", "time", "speed-up", "layers", "origin", "created (UTC)"
        output.print_table(headers, map(_row, plans), right=headers[1:4], wrap=("layers", "origin"))


def print_layers(record: Record) -> None:
    """Each layer's share of the time, the largest first, or else only its precision."""
    plan = record.plan
    if total := sum(layer.seconds for layer in plan.layers):
        rows = [
            (x.name, x.precision, output.duration(x.seconds), f"{x.seconds / total:.1%}")
            for x in sorted(plan.layers, key=lambda x: -x.seconds)
        ]
        headers = "layer", "precision", "time", "share"
        output.print_table(headers, rows, right=headers[2:], wrap=["layer"])
    elif plan.precisions:
        output.print_table(("layer", "precision"), plan.precisions.items(), wrap=["layer"])


def facts(record: Record) -> dict[str, str | None]:
    plan = record.plan
    return {
        "before": output.duration(plan.before) if plan.before else None,
        "sizes": ", ".join(f"{name}={size}" for name, size in plan.sizes.items()),
        "error": error_text(record),
        "layers": plan.summary(),
    }


def error_text(record: Record) -> str:
    error = record.plan.error
    return "unmeasured" if error is None else f"{error:.3g}"


def _row(record: Record) -> list[str]:
    before, seconds = record.plan.before, record.seconds
    return [
        record.id[:8],
        error_text(record),
        output.duration(seconds),
        f"{before / seconds:.2f}×" if before and seconds else "-",
        record.plan.summary(),
        record.origin + ", pinned" * record.pinned,
        f"{record.created:%Y-%m-%d %H:%M}",
    ]
